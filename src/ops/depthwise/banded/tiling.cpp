#include "ops/depthwise/banded/tiling.h"

#include <array>
#include <bit>
#include <utility>

namespace chanwise::depthwise {

int largest_read(const Axis& axis, Pace pace, int tile, int unit) {
  const auto outputs = static_cast<int>(axis.output);
  const auto read = [&](const Axis& window, int first) {
    return inputs_read(window, pace, {first, std::min(tile, outputs - first)}, unit).size;
  };
  if (outputs <= 2 * tile) return std::max({read(axis, 0), outputs > tile ? read(axis, tile) : 0, 1});
  // Tiles that the edges leave alone all read alike, but for where they start within a spread.
  Axis endless = axis;
  endless.pad -= round_up(std::max<i64>(axis.pad, 0), i64{unit} * pace.spread);
  endless.input = i64{1} << 30;
  return std::clamp(read(endless, 0) + (tile % pace.spread == 0 ? 0 : 1), 1, static_cast<int>(axis.input));
}

TiledTensor Oriented::tensor(i64 Axis::* size, const Strides& strides, const View& view) const {
  const auto extent = [&](int axis) { return static_cast<int>(geometry.axes[axis].*size); };
  const i64 row_ends = strides.spatial[2] == 1 ? unfolded.axes[2].*size : 0;
  const i64 offsets = view.alignment / size_of(view.dtype) | strides.image | row_ends;
  return {.stride = {strides.spatial[2], strides.spatial[1], strides.channel, strides.spatial[0]},
          .extent = {extent(2), extent(1), static_cast<int>(view.sizes[1]), extent(0)},
          .parts = ceil_div(size_of(view.dtype), 2),
          .unit_bytes = std::min(size_of(view.dtype), 2),
          .grain = static_cast<int>(offsets & -offsets)};
}

std::vector<int> Oriented::channel_counts() const {
  if (geometry.multiplier > 1) return {1};
  std::vector<int> counts = has_channels_innermost() ? std::vector{4, 8, 16, 32} : std::vector{1, 2, 4, 8};
  if (input.unit_bytes == 1) counts.push_back(2 * counts.back());
  for (int& count : counts) count = std::min(count, output.extent[channel_axis]);
  counts.erase(std::unique(counts.begin(), counts.end()), counts.end());
  return counts;
}

int Oriented::most_slice_bits() const {
  return static_cast<int>(std::bit_width(static_cast<unsigned>(std::min(output.extent[slice_axis], pieces) - 1)));
}

std::vector<Constant> Oriented::constants(const TileCopy& input_copy, const TileCopy& output_copy,
                                          int resident_threads) const {
  return {{"Element", problem.weight.dtype},
          {"VOLUMES", volumes},
          {"FOLDED", orientation == Orientation::folded},
          {"MULTIPLIER", static_cast<int>(geometry.multiplier)},
          {"SUMMANDS", summands()},
          {"SLICE_TAPS", slice_taps()},
          {"SLICE_STRIDE", slices.stride},
          {"SLICE_DILATION", slices.dilation},
          {"SLICE_SPREAD", slices.spread},
          {"ROW_STRIDE", rows.stride},
          {"ROW_DILATION", rows.dilation},
          {"ROW_SPREAD", rows.spread},
          {"COLUMN_STRIDE", band.pace.stride},
          {"COLUMN_DILATION", band.pace.dilation},
          {"COLUMN_SPREAD", band.pace.spread},
          {"MARGIN", margin},
          {"INPUT_INNERMOST", input_copy.innermost},
          {"INPUT_GRAIN", input_copy.compiled_grain()},
          {"OUTPUT_INNERMOST", output_copy.innermost},
          {"OUTPUT_GRAIN", output_copy.compiled_grain()},
          {"RESIDENT_THREADS", resident_threads}};
}

std::string Oriented::label(const Tiling& tiling, int warps) const {
  const int* size = tiling.size;
  constexpr std::array bands{"band=width", "band=height", "band=folded"};
  return std::string(bands[static_cast<int>(orientation)]) + (margin > 0 ? number_word("margin", margin) : "") +
         " tile=" + join({size[slice_axis], size[channel_axis], size[row_axis], size[column_axis]}) +
         " strips=" + std::to_string(pieces >> tiling.slice_bits) + " warps=" + std::to_string(warps);
}

TilePair::TilePair(const Oriented& problem, const TileSizes& size, int slice_bits, int strip_rows, int row_groups)
    : tiling{.tiles = static_cast<int>(problem.geometry.images),
             .slice_bits = slice_bits,
             .row_groups = Divisor::of(row_groups)},
      source(problem.input) {
  for (int axis = 0; axis < tile_axes; ++axis) {
    tiling.extent[axis] = problem.output.extent[axis];
    tiling.size[axis] = output[axis] = std::min(size[axis], tiling.extent[axis]);
    tiling.count[axis] = Divisor::of(ceil_div(tiling.extent[axis], output[axis]));
    if (axis != channel_axis) tiling.tiles *= tiling.count[axis].value;
  }
  if (source.innermost() == row_axis && tiling.count[row_axis].value > 1) source.grain = 1;
  input = {largest_read(problem.width(), problem.band.pace, output[column_axis], problem.band.width),
           largest_read(problem.height(), problem.rows, output[row_axis], 1), problem.summands(),
           largest_read(problem.geometry.axes[0], problem.slices, output[slice_axis], 1)};
  input_pitches =
      pitches_of(problem.input, input, {slice_bits, problem.slices.stride, strip_rows * problem.rows.input_step()});
  output_pitches = pitches_of(problem.output, output, {slice_bits, 1, strip_rows * problem.rows.output_step()});
}

void TilePair::set_channels(int channels) {
  input[channel_axis] = input[channel_axis] / output[channel_axis] * channels;
  tiling.size[channel_axis] = output[channel_axis] = channels;
  tiling.count[channel_axis] = Divisor::of(ceil_div(tiling.extent[channel_axis], channels));
  // Lanes that copy neighbouring packets of channels then share the banks evenly. With several summands, gaps would
  // shift the results off the inputs that they overwrite.
  const auto packets = static_cast<int>(std::bit_ceil(static_cast<unsigned>(ceil_div(channels, 8))));
  input_pitches.channel_gap = output_pitches.channel_gap = input[channel_axis] == channels ? bank_bytes / packets : 0;
}

std::vector<int> even_cuts(int total, int most) {
  std::vector<int> sizes;
  for (int limit = 1; limit < 2 * most; limit *= 2) {
    const int size = ceil_div(total, ceil_div(total, std::min(limit, most)));
    if (sizes.empty() || size != sizes.back()) sizes.push_back(size);
  }
  return sizes;
}

double edge_mean(int count, const std::function<double(int)>& value) {
  constexpr int edge = 8;
  double sum = count > 2 * edge ? value(count / 2) * (count - 2 * edge) : 0;
  for (int i = 0; i < std::min(count, 2 * edge); ++i) sum += value(i < edge ? i : count - 1 - (i - edge));
  return sum / count;
}

void Shortlist::add(Schedule schedule) {
  best_.push_back(std::move(schedule));
  std::ranges::push_heap(best_, {}, &Schedule::estimate_us);
  if (best_.size() > request_.schedules) {
    std::ranges::pop_heap(best_, {}, &Schedule::estimate_us);
    best_.pop_back();
  }
}

std::vector<Schedule> Shortlist::take() {
  std::ranges::sort_heap(best_, {}, &Schedule::estimate_us);
  return std::move(best_);
}

}  // namespace chanwise::depthwise
