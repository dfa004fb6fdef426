// The weight gradient's tiles, and how they lie in shared memory.
#include <algorithm>
#include <bit>
#include <limits>

#include "ops/depthwise/banded/gradient/planning.h"

namespace chanwise::depthwise::gradient {
namespace {

constexpr int longest_strip = 32;      // in steps
constexpr double tile_elements = 512;  // that take as long as starting a tile, at least

// In blocks. The slices' pitch leaves `remainder` when it is divided by `period`.
struct Spacing {
  bool odd_rows;
  int remainder;
  int period;

  [[nodiscard]] int row(int columns) const { return ceil_div(columns, block_columns) | (odd_rows ? 1 : 0); }
};

// A matrix's 8 rows, slices and then strips an odd number of rows apart, lie in different banks.
Spacing band_spacing(int slice_bits) {
  const int strips = std::max(8 >> slice_bits, 1);
  return {strips > 1, strips % 8, std::min(2 * strips, 8)};
}

Placed placed(const TiledTensor& tensor, const TileSizes& size, Spacing spacing) {
  const bool across_channels = tensor.innermost() == channel_axis;
  const int row = spacing.row(size[column_axis]);
  const int slice = size[row_axis] * row + ((spacing.remainder - size[row_axis] * row) & (spacing.period - 1));
  const auto packets = static_cast<int>(std::bit_ceil(static_cast<unsigned>(ceil_div(size[channel_axis], 8))));
  return {size,
          {.row = row * block_bytes,
           .slice = slice * block_bytes,
           .part = size[slice_axis] * slice * block_bytes,
           .channel = (tensor.parts * size[slice_axis] * slice | (across_channels ? 1 : 0)) * block_bytes,
           .channel_gap = across_channels ? bank_bytes / packets : 0}};
}

class Tiler {
 public:
  Tiler(const Oriented& problem, const Job& job, int channels, int bytes, int slice_bits)
      : problem_(problem),
        job_(job),
        channels_(channels),
        slice_bits_(slice_bits),
        gradients_(problem.stages.norm_gradient ? 2 : 1),
        blocks_(bytes / (block_bytes * problem.input.parts * channels)),
        output_rows_(ceil_div(job.rows.output, problem.rows.output_step())),
        output_slices_(ceil_div(job.slices.output, problem.slices.output_step())) {}

  /// Tries tiles of so many columns and slices, with as many rows as fit.
  void offer(int columns, int slices) {
    const int input_row = spacing(columns, 1).row(input_columns(columns));
    const int gradient_row = spacing(columns, 1).row(columns);
    const int depth = gradients_ * gradient_slices(slices);
    const int room = blocks_ - (spacing(columns, 1).period - 1) * (slices + depth) - 16;
    const int rows_step = job_.step_rows();
    int rows = job_.input_rows;
    if (i64{rows} * input_row * slices + i64{gradient_rows(rows)} * gradient_row * depth > room) {
      const int halo = std::min(job_.rows.group_taps - 1, output_rows_) * gradient_row * depth;
      const int fitting =
          std::max((room - halo) / (input_row * slices + gradient_row * depth),
                   static_cast<int>((room - i64{output_rows_} * gradient_row * depth) / (input_row * slices)));
      if (fitting < rows_step) return;
      rows = even_part(ceil_div(rows, rows_step), fitting / rows_step) * rows_step;
    }
    // Rows shorter than a line of the cache cost more than their bytes.
    const bool is_cut = columns < job_.columns.output && problem_.input.innermost() == column_axis;
    const double loaded = (1.0 * (input_columns(columns) + (is_cut ? 32 : 0)) * rows * slices +
                           1.0 * columns * gradient_rows(rows) * depth + tile_elements / channels_) *
                          ceil_div(job_.columns.output, columns) * ceil_div(job_.input_rows, rows) *
                          ceil_div(job_.input_slices, slices);
    if (best_ && loaded >= least_loaded_) return;
    least_loaded_ = loaded;
    best_ = {columns, std::min(rows, job_.input_rows), channels_, slices};
  }

  [[nodiscard]] std::optional<Tiles> best() const {
    if (!best_) return std::nullopt;
    TileSizes step = *best_;
    if (!problem_.volumes) {
      const i64 one = tiles_of(step).input.pitches.slice + gradients_ * tiles_of(step).gradient.pitches.slice;
      const int groups = ceil_div(job_.input_slices, 1 << slice_bits_);
      const int fitting = std::max(static_cast<int>((blocks_ - 16) * block_bytes / one) >> slice_bits_, 1);
      step[slice_axis] = std::min(even_part(groups, fitting) << slice_bits_, job_.input_slices);
    }
    return tiles_of(step);
  }

 private:
  // A quad's pieces follow each other in the banks, also from one slice to the next.
  [[nodiscard]] Spacing spacing(int columns, int stride) const {
    return job_.band ? band_spacing(slice_bits_) : Spacing{true, stride * ceil_div(columns, block_columns), 8};
  }

  [[nodiscard]] int input_columns(int columns) const {
    const auto stride = static_cast<int>(problem_.width().stride),
               dilation = static_cast<int>(problem_.width().dilation);
    const Across& across = job_.columns;
    if (job_.band) return across.input;
    const int before = across.groups.value > 1 ? block_columns - 1 : (-across.pad - across.lead * dilation) & 7;
    const int span = before + (columns - 1) * stride + (job_.taps.columns - 1) * dilation + 1;
    return std::min(round_up(span, block_columns), across.input);
  }
  [[nodiscard]] int gradient_rows(int rows) const { return std::min(rows + job_.rows.group_taps - 1, output_rows_); }
  [[nodiscard]] int gradient_slices(int slices) const {
    return std::min(slices + job_.slices.group_taps - 1, output_slices_);
  }

  [[nodiscard]] Tiles tiles_of(const TileSizes& step) const {
    const auto [columns, rows, channels, slices] = step;
    const auto input_channels = static_cast<int>(channels / problem_.geometry.multiplier);
    return {.input = placed(problem_.input, {input_columns(columns), rows, input_channels, slices},
                            spacing(columns, static_cast<int>(problem_.width().stride))),
            .gradient = placed(problem_.output, {columns, gradient_rows(rows), channels, gradient_slices(slices)},
                               spacing(columns, 1)),
            .step = step,
            .count = {ceil_div(job_.columns.output, columns), ceil_div(job_.input_rows, rows),
                      ceil_div(problem_.output.extent[channel_axis], channels), ceil_div(job_.input_slices, slices)},
            .slice_bits = slice_bits_,
            .gradients = gradients_};
  }

  const Oriented& problem_;
  const Job& job_;
  int channels_;
  int slice_bits_;
  int gradients_;
  int blocks_;  // that a channel has room for
  int output_rows_;
  int output_slices_;
  std::optional<TileSizes> best_;
  double least_loaded_ = 0;
};

// Strips fill the quads, and give each member of a team one. Starting a quad takes about as long as a step.
void cut_into_strips(Tiles& tiles, const Job& job, int team) {
  const int pieces = tiles.step[slice_axis] * ceil_div(tiles.step[column_axis], block_columns);
  const int steps = ceil_div(tiles.step[row_axis], job.shape.rows);
  const int fewest = ceil_div(steps, longest_strip);
  int least = std::numeric_limits<int>::max();
  for (int most = fewest; most <= 16 * fewest; most *= 2) {
    const int strip_steps = ceil_div(steps, most), strips = ceil_div(steps, strip_steps);
    const int cost = std::max(ceil_div(pieces * strips, 4), team) * (strip_steps + 1);
    if (cost >= least) continue;
    least = cost;
    tiles.strips = strips;
    tiles.strip_rows = strip_steps * job.shape.rows;
  }
}

}  // namespace

std::optional<Tiles> tiles_for(const Oriented& problem, const Job& job, const Warps& warps, int bytes, int slice_bits) {
  Tiler tiler(problem, job, warps.channels(), bytes, slice_bits);
  if (job.band) {
    tiler.offer(job.columns.output, std::min(1 << slice_bits, job.input_slices));
    std::optional<Tiles> tiles = tiler.best();
    if (!tiles) return std::nullopt;
    tiles->strips = pieces >> slice_bits;
    tiles->strip_rows = ceil_div(tiles->step[row_axis] + 1, tiles->strips) | (tiles->strips > 2 ? 1 : 0);
    return tiles;
  }
  const int blocks = ceil_div(job.columns.output, block_columns);
  for (int most = 64; most >= 2; most /= 2) {
    if (most >= 2 * blocks && most > 2) continue;
    const int columns = std::min(even_part(blocks, most) * block_columns, job.columns.output);
    for (int slices = 1; slices < (problem.volumes ? 2 * std::min(job.input_slices, 16) : 2); slices *= 2)
      tiler.offer(columns, even_part(job.input_slices, slices));
  }
  std::optional<Tiles> tiles = tiler.best();
  if (tiles) cut_into_strips(*tiles, job, warps.splits);
  return tiles;
}

}  // namespace chanwise::depthwise::gradient
