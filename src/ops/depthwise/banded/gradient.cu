// weight[c, r, s] = sum over n, i, j of gradient[n, c, i, j] * input[n, c, row(i, r), column(j, s)], summed in float.
// For one filter row, gradient^T * input over 16 pieces is a product for the tensor cores, and tap s is the sum of one
// of its diagonals. Products that lie equally far from the main diagonal share their registers.
//
// Tiles:  block = a few channels of a run of tiles, whose totals it keeps in shared memory;
//         warp  = a job: JOB_TAPS filter rows of one channel, over some of the tile's groups.
//         Each input row that is loaded serves all JOB_TAPS rows. A total has one owner, so the order is fixed.
// Limits: 16-bit elements, two spatial axes, no multiplier.
#include "ops/depthwise/banded/gradient_parameters.h"
#include "ops/depthwise/banded/tiling.cuh"
#include "ops/depthwise/partial_sums.cuh"

namespace chanwise::depthwise {

// For each filter row, 16 columns of the gradient by two blocks of the input.
using Products = float[JOB_TAPS][2][4];

// The inner loop: `steps` rows of one chunk of the gradient against one chunk of the input.
__device__ inline void multiply_chunks(Products& products, RowCursor<output_step> gradient, RowCursor<input_step> input,
                                       int steps) {
  u32 window[JOB_TAPS][4];  // the input rows that this gradient row meets, as a ring
  u32 next[4];
  gradient.load_next<true>(next);
#pragma unroll
  for (auto& row : window) input.load_next<true>(row);
#pragma unroll 1
  while (true) {
#pragma unroll
    for (int turn = 0; turn < JOB_TAPS; ++turn) {
      const u32 gradients[4] = {next[0], next[1], next[2], next[3]};
      gradient.load_next<true>(next);
#pragma unroll
      for (int tap = 0; tap < JOB_TAPS; ++tap) {
        auto& inputs = window[(turn + tap) % JOB_TAPS];
        multiply_16<Element>(products[tap][0], gradients, inputs[0], inputs[1]);
        multiply_16<Element>(products[tap][1], gradients, inputs[2], inputs[3]);
        if (tap == 0) input.load_next<true>(inputs);  // the top row is spent; its successor is needed last
      }
      if (--steps == 0) return;
    }
  }
}

struct alignas(8) FloatPair {
  float low;
  float high;
};

// The diagonals of a product are numbered by input column - COLUMN_STRIDE * gradient column, from the lowest.
inline constexpr int lowest_diagonal = -COLUMN_STRIDE * (chunk_columns - 1);
inline constexpr int diagonals_per_lane = ceil_div(chunk_columns - lowest_diagonal, 32);

// Gives lane l the sums of diagonals l, l + 32 and so on.
__device__ inline void sum_diagonals(const float (&product)[2][4], int scratch, float (&sums)[diagonals_per_lane]) {
  // Rows 8 to 15 hold the same diagonals as rows 0 to 7, COLUMN_STRIDE blocks further on, so fold them together.
  constexpr int pitch = 4 * folded_pitch(COLUMN_STRIDE);
#pragma unroll
  for (int block = 0; block < 2 + COLUMN_STRIDE; ++block) {
    FloatPair pair = block < 2 ? FloatPair{product[block % 2][2], product[block % 2][3]} : FloatPair{};
    if (block >= COLUMN_STRIDE) {
      pair.low += product[(block + COLUMN_STRIDE) % 2][0];
      pair.high += product[(block + COLUMN_STRIDE) % 2][1];
    }
    store_shared(scratch + lane_index() / 4 * pitch + 4 * (block * block_columns + lane_index() % 4 * 2), pair);
  }
  sync_warp();
#pragma unroll
  for (int turn = 0; turn < diagonals_per_lane; ++turn) {
    sums[turn] = 0;
#pragma unroll
    for (int row = 0; row < 8; ++row) {
      const int column = 32 * turn + lane_index() + COLUMN_STRIDE * (row - 7);
      if (column >= 0 && column < folded_columns(COLUMN_STRIDE))
        sums[turn] += load_shared<float>(scratch + row * pitch + 4 * column);
    }
  }
  sync_warp();
}

__device__ inline void add_to_total(int offset, float sum) { store_shared(offset, load_shared<float>(offset) + sum); }

__device__ inline int total_offset(const BandedGradient& p, int channel, int split, int slot) {
  return p.totals + 4 * ((channel * p.splits.value + split) * p.slots + slot);
}

// One warp's share of one channel of a tile.
class Job {
 public:
  __device__ Job(const BandedGradient& p, const Tile& tile, int stage, int index)
      : p_(p),
        tile_(tile),
        stage_(stage),
        tap_group_(p.tap_groups.take_from(index)),
        split_(p.splits.take_from(index)),
        channel_(index) {}

  __device__ void add_taps(int scratch) const {
#pragma unroll 1
    for (int diagonal = 0; diagonal < p_.diagonals; ++diagonal) {
      const int distance = p_.first_diagonal + diagonal * chunk_columns;
      Products products = {};
      if (multiply(products, distance)) keep(products, distance, scratch);
    }
  }

  // The sum of the gradient is its product with ones. The tap groups take turns at its rows.
  __device__ void add_bias() const {
    const u32 ones = narrow_pair<Element>(1, 1);
    float sums[4] = {};
    for_each_chunk([&](const Group& group, int column) {
#pragma unroll 1
      for (int step = tap_group_; step < p_.strip_rows; step += p_.tap_groups.value) {
        u32 gradients[4];
        gradient_cursor(group, step, column).load_next<true>(gradients);
        multiply_16<Element>(sums, gradients, ones, ones);
      }
    });
    float sum = sums[0] + sums[2];
    for (int mask = 4; mask < 32; mask *= 2) sum += exchange_lanes(sum, mask);
    if (lane_index() == 0)
      add_to_total(total_offset(p_, channel_, split_, static_cast<int>(p_.sums.taps) + tap_group_), sum);
  }

 private:
  [[nodiscard]] __device__ int first_tap() const {
    return tap_group_ % tap_step + tap_group_ / tap_step * JOB_TAPS * tap_step;
  }

  template <class Visit>
  __device__ void for_each_chunk(Visit visit) const {
    const Box& box = tile_.output;
#pragma unroll 1
    for (int index = split_; index < p_.groups; index += p_.splits.value) {
      const Group group(p_.tiling, index, p_.strip_rows);
      if (group.rows_in(box) <= 0) continue;
#pragma unroll 1
      for (int column = 0; column < box.size[column_axis]; column += chunk_columns)
        visit(group, box.first[column_axis] + column);
    }
  }

  [[nodiscard]] __device__ RowCursor<output_step> gradient_cursor(const Group& group, int step, int column) const {
    const int piece = lane_index() % 8 + lane_index() / 16 * 8;
    const int row = tile_.output.first[row_axis] + group.first_row + (group.steps_to(piece) + step) * output_step;
    return {p_.gradient,
            tile_.output,
            stage_,
            channel_,
            group.image_of(piece),
            row,
            column + lane_index() / 8 % 2 * block_columns};
  }

  // Multiplies each chunk of the gradient by the chunk of the input `distance` columns on. Returns whether any met.
  __device__ bool multiply(Products& products, int distance) const {
    const int piece = lane_index() % pieces;
    bool met = false;
    for_each_chunk([&](const Group& group, int gradient_column) {
      const int column = gradient_column * COLUMN_STRIDE + distance;
      const int row = (tile_.output.first[row_axis] + group.first_row) * ROW_STRIDE + first_tap() * ROW_DILATION -
                      static_cast<int>(p_.sums.geometry.axes[1].pad);
      const Interval steps = steps_inside(tile_.input, row, group.steps_to(pieces - 1) + JOB_TAPS,
                                          lesser(group.rows_in(tile_.output), p_.strip_rows));
      if (steps.size <= 0 || !chunk_meets(tile_.input, column)) return;
      const RowCursor<input_step> input(p_.input, tile_.input, stage_, channel_, group.image_of(piece),
                                        row + (steps.first + group.steps_to(piece)) * input_step,
                                        column + lane_index() / pieces * block_columns);
      multiply_chunks(products, gradient_cursor(group, steps.first, gradient_column), input, steps.size);
      met = true;
    });
    return met;
  }

  // Adds the products' diagonals to the taps' totals. That also keeps short the sums that tensor cores truncate.
  __device__ void keep(const Products& products, int distance, int scratch) const {
    const Geometry& geometry = p_.sums.geometry;
    const auto tap_rows = static_cast<int>(geometry.axes[1].taps);
    const auto tap_columns = static_cast<int>(geometry.axes[2].taps);
    float sums[JOB_TAPS][diagonals_per_lane];
#pragma unroll
    for (int tap = 0; tap < JOB_TAPS; ++tap) sum_diagonals(products[tap], scratch, sums[tap]);
#pragma unroll
    for (int turn = 0; turn < diagonals_per_lane; ++turn) {
      const int position =
          distance + static_cast<int>(geometry.axes[2].pad) + lowest_diagonal + 32 * turn + lane_index();
      const int column = position / COLUMN_DILATION;
      if (position < 0 || position % COLUMN_DILATION != 0 || column >= tap_columns) continue;
#pragma unroll
      for (int tap = 0; tap < JOB_TAPS; ++tap) {
        const int row = first_tap() + tap * tap_step;
        if (row < tap_rows)
          add_to_total(total_offset(p_, channel_, split_, row * tap_columns + column), sums[tap][turn]);
      }
    }
  }

  const BandedGradient& p_;
  const Tile& tile_;
  int stage_;
  int tap_group_;
  int split_;
  int channel_;
};

// The zeros around a tile turn a NaN or Inf into NaNs in taps that it never meets, so such a total is made again.
__device__ __noinline__ float repaired(const BandedGradient& p, const Element* input, const Element* gradient,
                                       int filter, int result) {
  const Geometry& geometry = p.sums.geometry;
  const Share share(p.tiling);
  int tap[3];
  tap_of(geometry, result, tap);
  float total = 0;
#pragma unroll 1
  for (int index = share.first_tile; index < share.end_tile; ++index) {
    const Box box = Tile(geometry, p.tiling, share, index).output;
#pragma unroll 1
    for (int line = 0; line < box.size[image_axis] * box.size[row_axis] && total == total; ++line) {
      Position<int> at{box.first[image_axis] + line / box.size[row_axis],
                       filter,
                       {0, box.first[row_axis] + line % box.size[row_axis]}};
      float sum = 0;
#pragma unroll 1
      for (int column = 0; column < box.size[column_axis]; ++column) {
        at.spatial[2] = box.first[column_axis] + column;
        sum += tap_gradient_at(geometry, input, gradient, tap, at);
      }
      total += sum;
    }
  }
  return total;
}

extern "C" __global__ void __launch_bounds__(RESIDENT_THREADS, 1)
    banded_weight_gradient(const __grid_constant__ BandedGradient p, const Element* input, const Element* gradient,
                           Element* weight, Element* bias, float* partial) {
  const Geometry& geometry = p.sums.geometry;
  const Share share(p.tiling);
  const int warp = warp_index();
  const auto taps = static_cast<int>(p.sums.taps);
  const auto results = static_cast<int>(p.sums.results);

  const auto prepare = [&] { store_zeros(0, p.tiling.first_stage); };
  const auto load = [&](const Tile& tile, int stage) {
    load_tile<INPUT_INNERMOST, INPUT_GRAIN>(p.input, tile.input, input, stage);
    load_tile<OUTPUT_INNERMOST, OUTPUT_GRAIN>(p.gradient, tile.output, gradient, stage);
  };
  const auto use = [&](const Tile& tile, int stage) {
    const int jobs = tile.output.size[channel_axis] * p.splits.value * p.tap_groups.value;
#pragma unroll 1
    for (int index = warp; index < jobs; index += thread_count() / 32) {
      const Job job(p, tile, stage, index);
      job.add_taps(zero_bytes + warp * scratch_bytes(COLUMN_STRIDE));
      if (results > taps) job.add_bias();
    }
  };
  for_each_tile(geometry, p.tiling, share, prepare, load, use);

  const int first_channel = share.channel_group * p.tiling.size[channel_axis];
  const int channels = lesser(p.tiling.size[channel_axis], static_cast<int>(geometry.channels) - first_channel);
#pragma unroll 1
  for (int index = thread_index(); index < channels * results; index += thread_count()) {
    const int channel = index / results;
    const int result = index % results;
    float total = 0;
#pragma unroll 1
    for (int slot = result; slot < (result < taps ? result + 1 : p.slots); ++slot) {
#pragma unroll 1
      for (int split = 0; split < p.splits.value; ++split)
        total += load_shared<float>(total_offset(p, channel, split, slot));
    }
    if (result < taps && !is_finite(total)) total = repaired(p, input, gradient, first_channel + channel, result);
    store_part(p.sums, {weight, bias, partial}, share.part, first_channel + channel, result, total);
  }
}

}  // namespace chanwise::depthwise
