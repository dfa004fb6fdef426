// weight[c, r, s] = sum over n, i, j of gradient[n, c, i, j] * input[n, c, row(i, r), column(j, s)], summed in float.
// For one filter row, input^T * gradient over 16 pieces is a product for the tensor cores, and tap s is the sum of one
// of its diagonals. One product takes a block of two input rows, and so serves two filter rows; blocks on the same
// diagonal of the band share their registers.
//
// Tiles:  block = a few channels of a run of tiles, whose totals it keeps in shared memory;
//         warp  = a job: 2 * JOB_PAIRS filter rows of one channel over some of the tile's groups, JOB_DIAGONALS at a
//         time. Each row that is loaded serves all the pairs. A total has one owner, so the order of its sum is fixed.
// Limits: 16-bit elements, or floats split in two. With a multiplier, a tile has one channel.
#include "ops/depthwise/banded/gradient_parameters.h"
#include "ops/depthwise/banded/tiling.cuh"
#include "ops/shared/partial_sums.cuh"

namespace chanwise::depthwise {

static_assert(bank_bytes + JOB_DIAGONALS * block_bytes <= zero_bytes, "a cursor's zeros must cover all its blocks");

// Pair p is filter rows p and p + JOB_PAIRS of the job.
using Products = float[JOB_PAIRS][JOB_DIAGONALS][4];

// The inner loop: `steps` rows of one block of the input against those of the gradient's blocks First to End that
// `wanted` has a bit for.
template <int First, int End>
__device__ inline void multiply_blocks(Products& products, RowCursor<input_step> input, RowCursor<output_step> gradient,
                                       u32 wanted, int steps) {
  u32 window[JOB_PAIRS + 1][4];  // the pairs of input rows that this gradient row meets, and the next
  u32 gradients[JOB_DIAGONALS][2] = {};
  const int first_row = gradient.next();
#pragma unroll
  for (int block = First; block < End; ++block) {
    if ((wanted >> block & 1) != 0) load_matrices<true>(gradients[block], first_row + block * block_bytes);
  }
#pragma unroll
  for (int pair = 0; pair < JOB_PAIRS; ++pair) load_matrices<true>(window[pair], input.next());
#pragma unroll 1
  do {
    load_matrices<true>(window[JOB_PAIRS], input.next());
    const int next_row = gradient.next();
#pragma unroll
    for (int block = First; block < End; ++block) {
      if ((wanted >> block & 1) == 0) continue;
#pragma unroll
      for (int pair = 0; pair < JOB_PAIRS; ++pair) {
        multiply_16<Part>(products[pair][block], window[pair], gradients[block][0], gradients[block][1]);
      }
      load_matrices<true>(gradients[block], next_row + block * block_bytes);
    }
    // Moving the window fits in the products' shadow, and spares unrolling each of these loops into a ring.
#pragma unroll
    for (int i = 0; i < 4 * JOB_PAIRS; ++i) window[i / 4][i % 4] = window[i / 4 + 1][i % 4];
  } while (--steps > 0);
}

// A product that is switched off takes as long on the tensor core as any other, and branching around it is no faster.
// So the blocks near an image's edge, which want only the first or the last few diagonals, have loops of their own.
template <int Cut = JOB_DIAGONALS / 2>
__device__ inline void multiply_wanted(Products& products, RowCursor<input_step> input, RowCursor<output_step> gradient,
                                       u32 wanted, int steps) {
  if constexpr (Cut == 0) {
    multiply_blocks<0, JOB_DIAGONALS>(products, input, gradient, wanted, steps);
  } else if (wanted % (1U << Cut) == 0) {
    multiply_blocks<Cut, JOB_DIAGONALS>(products, input, gradient, wanted, steps);
  } else if (wanted < 1U << (JOB_DIAGONALS - Cut)) {
    multiply_blocks<0, JOB_DIAGONALS - Cut>(products, input, gradient, wanted, steps);
  } else {
    multiply_wanted<Cut - 1>(products, input, gradient, wanted, steps);
  }
}

inline constexpr int diagonals = scratch_columns(JOB_DIAGONALS, COLUMN_STRIDE);
inline constexpr int diagonals_per_lane = ceil_div(diagonals, 32);

// Gives lane l the sums of one filter row's diagonals l, l + 32 and so on, counted from the lowest. The cells of the
// scratch matrix that this never writes stay zero.
__device__ inline void sum_diagonals(const float (&blocks)[JOB_DIAGONALS][4], int half, int scratch,
                                     float (&sums)[diagonals_per_lane]) {
#pragma unroll
  for (int block = 0; block < JOB_DIAGONALS; ++block) {
#pragma unroll
    for (int neighbour = 0; neighbour < 2; ++neighbour) {
      const int row = lane_index() % 4 * 2 + neighbour;
      const int diagonal = lane_index() / 4 + COLUMN_STRIDE * ((JOB_DIAGONALS - block) * block_columns - 1 - row);
      store_shared(scratch + 4 * (row * diagonals + diagonal), blocks[block][2 * half + neighbour]);
    }
  }
  sync_warp();
#pragma unroll
  for (int turn = 0; turn < diagonals_per_lane; ++turn) {
    const int offset = scratch + 4 * lesser(32 * turn + lane_index(), diagonals - 1);
    sums[turn] = load_shared<float>(offset);
#pragma unroll
    for (int row = 1; row < 8; ++row) sums[turn] += load_shared<float>(offset + 4 * row * diagonals);
  }
  sync_warp();
}

__device__ inline int total_offset(const BandedGradient& p, int channel, int split, int slot) {
  return p.totals + 4 * ((channel * p.splits.value + split) * p.slots + slot);
}

// One warp's share of one channel of a tile.
class WarpTile {
 public:
  // Rows near a filter's edge meet more padding. Each round of jobs therefore turns the tap groups by half, so that a
  // warp takes long and short ones by turns.
  __device__ WarpTile(const BandedGradient& p, const Tile& tile, int index) : p_(p), tile_(tile) {
    const int groups = p.tap_groups.value;
    int turned = p.tap_groups.take_from(index);
    turned += p.warps.quotient(index * groups) * (groups / 2);
    tap_group_ = p.tap_groups.take_from(turned);
    split_ = p.splits.take_from(index);
    slice_tap_ = index % SLICE_TAPS;
    channel_ = index / SLICE_TAPS;
  }

  __device__ void add_taps(int scratch) const {
#pragma unroll 1
    for (int set = 0; set < p_.diagonal_sets; ++set) {
      // One block of the input meets the gradient's on every COLUMN_STRIDE-th diagonal.
      const int highest = p_.last_diagonal - set % COLUMN_STRIDE - set / COLUMN_STRIDE * COLUMN_STRIDE * JOB_DIAGONALS;
      Products products = {};
      bool met = false;
#pragma unroll 1
      for (int term = 0; term < terms; ++term) met = multiply(products, highest, term);
      if (met) keep(products, highest, scratch);
    }
  }

  // The sum of the gradient is its product with ones. The tap groups take turns at its rows.
  __device__ void add_bias() const {
    if (slice_tap_ != 0) return;
    const u32 one = narrow_pair<Part>(1, 1);
    const u32 ones[4] = {one, one, one, one};
    float sums[4] = {};
#pragma unroll 1
    for (int index = split_; index < p_.groups; index += p_.splits.value) {
      const Group group(p_.tiling, index, p_.strip_rows);
#pragma unroll 1
      for (int step = tap_group_; step < p_.strip_rows; step += p_.tap_groups.value) {
#pragma unroll 1
        for (int block = 0; has_block(tile_.output, block / parts); ++block) {
          u32 gradients[2];
          load_matrices<true>(gradients, gradient_cursor(block % parts, group, step).moved(block / parts, true).next());
          multiply_16<Part>(sums, ones, gradients[0], gradients[1]);
        }
      }
    }
    float sum = sums[0] + sums[1];
    sum += exchange_lanes(sum, 1);
    sum += exchange_lanes(sum, 2);
    const int total = total_offset(p_, channel_, split_, p_.slots - p_.tap_groups.value + tap_group_);
    if (lane_index() == 0) store_shared(total, load_shared<float>(total) + sum);
  }

 private:
  [[nodiscard]] __device__ int first_tap() const {
    return tap_group_ % tap_step + tap_group_ / tap_step * 2 * JOB_PAIRS * tap_step;
  }

  [[nodiscard]] __device__ RowCursor<output_step> gradient_cursor(int part, const Group& group, int step) const {
    const int piece = lane_index() % pieces;
    return {p_.gradient, tile_.output,          part,
            channel_,    group.slice_of(piece), group.first_row + (group.steps_to(piece) + step) * output_step};
  }

  // Multiplies the blocks that meet on the diagonals from `highest` down. Returns whether there were any.
  __device__ bool multiply(Products& products, int highest, int term) const {
    const Geometry& geometry = p_.geometry;
    const int piece = lane_index() % 8 + lane_index() / 16 * 8;
    const int blocks = ceil_div(tile_.output.size[column_axis], block_columns);
    const int in_band = lesser(floor_div(highest - p_.first_diagonal, COLUMN_STRIDE) + 1, JOB_DIAGONALS);
    // The input's block `origin + COLUMN_STRIDE * b` meets the gradient's from b on.
    const int origin = tile_.input_block(0) + highest;
    const int begin = greater(1 - in_band, ceil_div(-origin, COLUMN_STRIDE));
    const int end =
        lesser(blocks, ceil_div(ceil_div(tile_.input.size[column_axis], block_columns) - origin, COLUMN_STRIDE));
    if (in_band <= 0 || begin >= end) return false;
    bool met = false;
#pragma unroll 1
    for (int index = split_; index < p_.groups; index += p_.splits.value) {
      const Group group(p_.tiling, index, p_.strip_rows);
      const int row = (tile_.output.first[row_axis] + group.first_row) * ROW_STRIDE + first_tap() * ROW_DILATION -
                      static_cast<int>(geometry.axes[1].pad) - tile_.input.first[row_axis];
      const Interval steps = tile_.steps_inside(row, group.steps_to(pieces - 1) + 2 * JOB_PAIRS,
                                                lesser(group.rows_in(tile_.output), p_.strip_rows));
      if (steps.size <= 0) continue;
      met = true;
      const RowCursor<input_step> input(
          p_.input, tile_.input, left_part<Element>(term), channel_,
          tile_.input_slice(geometry, group.slice_of(piece), slice_tap_),
          row + (steps.first + group.steps_to(piece) + lane_index() / 8 % 2 * JOB_PAIRS) * input_step);
      const RowCursor<output_step> gradient = gradient_cursor(right_part<Element>(term), group, steps.first);
#pragma unroll 1
      for (int block = begin; block < end; ++block) {
        const u32 wanted = (1U << lesser(blocks - block, in_band)) - (1U << greater(-block, 0));
        multiply_wanted(products, input.moved(origin + COLUMN_STRIDE * block, true), gradient.moved(block, true),
                        wanted, steps.size);
      }
    }
    return met;
  }

  // Adds the products' diagonals to the taps' totals. That also keeps short the sums that tensor cores truncate.
  __device__ void keep(const Products& products, int highest, int scratch) const {
    const Geometry& geometry = p_.geometry;
    const auto tap_rows = static_cast<int>(geometry.axes[1].taps);
    const auto tap_columns = static_cast<int>(geometry.axes[2].taps);
    float sums[2 * JOB_PAIRS][diagonals_per_lane];
#pragma unroll
    for (int row = 0; row < 2 * JOB_PAIRS; ++row)
      sum_diagonals(products[row % JOB_PAIRS], row / JOB_PAIRS, scratch, sums[row]);
#pragma unroll
    for (int turn = 0; turn < diagonals_per_lane; ++turn) {
      const int diagonal = 32 * turn + lane_index();
      const u32 position =
          (highest + 1) * block_columns - diagonals + diagonal + static_cast<int>(geometry.axes[2].pad);
      const u32 column = position / COLUMN_DILATION;
      if (diagonal >= diagonals || position % COLUMN_DILATION != 0 || column >= static_cast<u32>(tap_columns)) continue;
      const int total =
          total_offset(p_, channel_, split_, (slice_tap_ * tap_rows + first_tap()) * tap_columns + column);
      const int rows_left = tap_rows - first_tap();
      const int pitch = 4 * tap_step * tap_columns;
#pragma unroll
      for (int row = 0; row < 2 * JOB_PAIRS; ++row) {
        if (row * tap_step < rows_left) sums[row][turn] += load_shared<float>(total + row * pitch);
      }
#pragma unroll
      for (int row = 0; row < 2 * JOB_PAIRS; ++row) {
        if (row * tap_step < rows_left) store_shared(total + row * pitch, sums[row][turn]);
      }
    }
  }

  const BandedGradient& p_;
  const Tile& tile_;
  int tap_group_;
  int split_;
  int slice_tap_;
  int channel_;
};

// Adds up the slots of a tap or the bias.
__device__ inline float total_of(const BandedGradient& p, int channel, int result) {
  int first = result;
  int end = result + 1;
  int step = 1;
  if (result >= p.sums.taps) {
    first = p.slots - p.tap_groups.value;
    end = p.slots;
  } else if (FOLDED) {
    const Axis& height = p.geometry.axes[1];
    const int place = result - fold_origin(p.sums.geometry.axes[2], height);
    step = fold_columns - 1;  // from a tap to its copy in the next row
    first = place + step * greater(ceil_div(place - 2 * step, fold_columns), 0);
    end = place + step * lesser(place / fold_columns, static_cast<int>(height.taps) - 1) + 1;
  }
  float total = 0;
#pragma unroll 1
  for (int slot = first; slot < end; slot += step) {
#pragma unroll 1
    for (int split = 0; split < p.splits.value; ++split)
      total += load_shared<float>(total_offset(p, channel, split, slot));
  }
  return total;
}

// This block's channels and tiles.
struct WorkRange {
  int part;
  int channel_group;
  int first_tile;
  int end_tile;

  __device__ explicit WorkRange(const BandedGradient& p)
      : part(static_cast<int>(block_index())),
        channel_group(p.tiling.count[channel_axis].take_from(part)),
        first_tile(part * p.run),
        end_tile(lesser(first_tile + p.run, p.tiling.tiles)) {}
};

// The zeros around a tile turn a NaN or Inf into NaNs in taps that it never meets, so such a total is made again.
__device__ __noinline__ float repaired(const BandedGradient& p, const Element* input, const Element* gradient,
                                       int channel, int result) {
  const WorkRange share(p);
  int tap[3];
  tap_of(p.sums.geometry, result, tap);
  float total = 0;
#pragma unroll 1
  for (int index = share.first_tile; index < share.end_tile; ++index) {
    const Tile tile(p.geometry, p.sums.geometry, p.tiling, share.channel_group, index);
    const int* size = tile.output.size;
#pragma unroll 1
    for (int line = 0; line < size[slice_axis] * size[row_axis] && total == total; ++line) {
      float sum = 0;
#pragma unroll 1
      for (int column = 0; column < tile.columns_in(line % size[row_axis]); ++column) {
        const Position<int> at = tile.position(channel, line / size[row_axis], line % size[row_axis], column);
        sum += term_at(p.sums, input, gradient, result, tap, at);
      }
      total += sum;
    }
  }
  return total;
}

extern "C" __global__ void __launch_bounds__(RESIDENT_THREADS, 1)
    banded_weight_gradient(const __grid_constant__ BandedGradient p, const Element* input, const Element* gradient,
                           Element* weight, Element* bias, float* partial) {
  const Geometry& geometry = p.geometry;
  const WorkRange share(p);
  const int first_channel = share.channel_group * p.tiling.size[channel_axis];
  const int channels = lesser(p.tiling.size[channel_axis], p.tiling.extent[channel_axis] - first_channel);
  const auto taps = static_cast<int>(p.sums.taps);
  const auto results = static_cast<int>(p.sums.results);
  int turned = warp_index() + job_rotation();
  const int warp = p.warps.take_from(turned);

  store_zeros(p.input.offset);
#pragma unroll 1
  for (int index = share.first_tile; index < share.end_tile; ++index) {
    const Tile tile(p.geometry, p.sums.geometry, p.tiling, share.channel_group, index);
    load_tile<INPUT_INNERMOST, INPUT_GRAIN, MARGIN>(p.input, tile.input, input + tile.volume * geometry.input.image);
    load_tile<OUTPUT_INNERMOST, OUTPUT_GRAIN, 0>(p.gradient, tile.output,
                                                 gradient + tile.volume * geometry.output.image);
    wait_for_tiles();
#pragma unroll 1
    for (int number = warp; number < channels * SLICE_TAPS * p.splits.value * p.tap_groups.value;
         number += p.warps.value) {
      const WarpTile job(p, tile, number);
      job.add_taps(zero_bytes + warp * scratch_bytes(JOB_DIAGONALS, COLUMN_STRIDE));
      if (results > taps) job.add_bias();
    }
    sync_block();
  }

#pragma unroll 1
  for (int index = thread_index(); index < channels * results; index += thread_count()) {
    int channel = index;
    const int result = p.results.take_from(channel);
    float total = total_of(p, channel, result);
    if (!is_finite(total)) total = repaired(p, input, gradient, channel, result);
    store_part(p.sums, {weight, bias, partial}, share.part, first_channel + channel, result, total);
  }
}

}  // namespace chanwise::depthwise
