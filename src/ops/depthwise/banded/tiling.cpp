#include "ops/depthwise/banded/tiling.h"

#include <bit>
#include <utility>

namespace chanwise::depthwise {
namespace {

// An upper bound that is exact for one or two tiles, where the image's edges cut every halo.
int largest_read(const Axis& axis, Pace pace, int tile, int unit) {
  const auto outputs = static_cast<int>(axis.output);
  const auto read = [&](const Axis& window, int first) {
    return inputs_read(window, pace, {first, std::min(tile, outputs - first)}, unit).size;
  };
  if (outputs <= 2 * tile) return std::max({read(axis, 0), outputs > tile ? read(axis, tile) : 0, 1});
  // Tiles start at whole periods, so all that the edges leave alone read the same.
  Axis endless = axis;
  endless.pad -= round_up(std::max<i64>(axis.pad, 0), i64{unit} * pace.spread);
  endless.input = i64{1} << 30;
  return std::clamp(read(endless, 0), 1, static_cast<int>(axis.input));
}

}  // namespace

double Oriented::bytes() const {
  return 2.0 * static_cast<double>(element_count(problem.input.sizes) + element_count(problem.output.sizes));
}

TileSizes Oriented::input_tile(const TileSizes& output_tile) const {
  TileSizes size = output_tile;
  size[column_axis] = largest_read(width(), columns, output_tile[column_axis], block_columns);
  size[row_axis] = largest_read(height(), rows, output_tile[row_axis], 1);
  return size;
}

std::vector<int> Oriented::channel_counts() const {
  std::vector<int> counts = has_channels_innermost() ? std::vector{4, 8, 16} : std::vector{1, 2, 4, 8};
  for (int& count : counts) count = std::min(count, input.extent[channel_axis]);
  counts.erase(std::unique(counts.begin(), counts.end()), counts.end());
  return counts;
}

std::vector<int> Oriented::image_bit_counts() const {
  std::vector<int> counts;
  const auto most =
      static_cast<int>(std::bit_width(static_cast<unsigned>(std::min(input.extent[image_axis], pieces) - 1)));
  for (int bits = 0; bits <= most; ++bits) counts.push_back(bits);
  return counts;
}

Tiling Oriented::tiling_of(const TileSizes& size) const {
  Tiling tiling{.tiles = 1};
  for (int axis = 0; axis < tile_axes; ++axis) {
    tiling.size[axis] = size[axis];
    tiling.count[axis] = Divisor::of(ceil_div(output.extent[axis], size[axis]));
    if (axis != channel_axis) tiling.tiles *= tiling.count[axis].value;
  }
  return tiling;
}

std::vector<Constant> Oriented::constants(const TileCopy& input_copy, const TileCopy& output_copy,
                                          int resident_threads) const {
  return {{"Element", problem.input.dtype},    {"ROW_STRIDE", rows.stride},
          {"ROW_DILATION", rows.dilation},     {"ROW_SPREAD", rows.spread},
          {"COLUMN_STRIDE", columns.stride},   {"COLUMN_DILATION", columns.dilation},
          {"COLUMN_SPREAD", columns.spread},   {"INPUT_INNERMOST", input_copy.innermost},
          {"INPUT_GRAIN", input_copy.grain},   {"OUTPUT_INNERMOST", output_copy.innermost},
          {"OUTPUT_GRAIN", output_copy.grain}, {"RESIDENT_THREADS", resident_threads}};
}

std::string Oriented::label(const Tiling& tiling, int warps) const {
  const int* size = tiling.size;
  return std::string(transposed ? "band=height" : "band=width") +
         " tile=" + join({size[image_axis], size[channel_axis], size[row_axis], size[column_axis]}) +
         " strips=" + std::to_string(pieces >> tiling.image_bits) + " run=" + std::to_string(tiling.run) +
         " stages=" + std::to_string(tiling.stages) + " warps=" + std::to_string(warps);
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
