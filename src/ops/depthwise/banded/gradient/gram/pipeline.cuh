// The weight gradient of a batch of small images. input^T * gradient, whose depth is the images, has a sum for each
// pair of pixels, and a tap is the sum of those that lie so far apart. Pairs of rows at the same distance share their
// registers, but pairs of columns do not. So padding is in no sum, and a NaN or Inf needs no care.
//
//   loaders -> a ring of tiles of both operands -> multipliers, whose sums stay in registers while the tiles go by
//
// rows.cu and row_pairs.cu are two ways to multiply.
//
// Tiles:  tile = whole planes of CHANNELS channels and of 16 images, or of 8 in float32;
//         team = the warps of one job, or of several in turn, which then go over the same tiles again.
// Limits: sm_90, two axes, no stride, dilation or multiplier, and dense planes of which two tiles fit.
#pragma once

#include "ops/depthwise/banded/gradient/gram/loaders.cuh"
#include "ops/shared/partial_sums.cuh"

namespace chanwise::depthwise::gradient::gram {

inline constexpr Reach rows{INPUT_ROWS, OUTPUT_ROWS, TAP_ROWS, ROW_PAD};
inline constexpr Reach columns{INPUT_COLUMNS, OUTPUT_COLUMNS, TAP_COLUMNS, COLUMN_PAD};
inline constexpr Job job{rows, columns, ROW_SETS, PAIRED};
inline constexpr int distances = job.distances(), blocks = job.blocks(), diagonals = job.diagonals();
inline constexpr int jobs = CHANNELS * ROW_SETS, teams = MULTIPLIERS / job.warps();

/// Of a span of the input with a line of the gradient.
using LineSums = float[blocks][4];

/// A lane's sum i of the blocks of 8 by 8 columns whose first ones lie so far apart, in one row of the line. What lies
/// beyond the rows' ends is left out.
__device__ __forceinline__ float sum_on(const LineSums& sums, int span, int row, int distance, int i) {
  float sum = -0.0F;  // which costs no addition
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int input = span * span_columns + half * block_columns, output = input - distance;
    if (input >= INPUT_COLUMNS || output <= -block_columns || output >= OUTPUT_COLUMNS) continue;
    const bool has_input = input + block_columns <= INPUT_COLUMNS || input + lane_index() / 4 < INPUT_COLUMNS;
    const bool has_output = (output >= 0 && output + block_columns <= OUTPUT_COLUMNS) ||
                            is_below(output + lane_index() % 4 * 2 + i, OUTPUT_COLUMNS);
    if (has_input && has_output) sum += sums[(row * OUTPUT_COLUMNS + output) / block_columns][2 * half + i];
  }
  return sum;
}

__device__ inline int totals_of(int job_index, int rank) {
  return totals_offset + (job_index * job.warps() + rank) * job.total_bytes();
}

/// A warp's share of one of an item's jobs.
struct Share {
  int channel;  // in the item
  int set;
  int rank;  // in the team
  int totals;
  int filter;
  bool exists;
  bool is_last;    // of the team
  bool sums_bias;  // The last set has the fewest distances.

  __device__ Share(const Parameters& p, const Item& item, u32 index, int rank)
      : channel(index % CHANNELS),
        set(index / CHANNELS),
        rank(rank),
        totals(totals_of(index, rank)),
        filter(item.first_channel + channel),
        exists(CHANNELS == 1 || filter < p.sums.filters),
        is_last(index + teams >= jobs),
        sums_bias(set == ROW_SETS - 1 && p.sums.results > p.sums.taps) {}
};

/// Adds a warp's diagonals to its totals, unless there are none yet.
__device__ __forceinline__ void keep_lines(const LineSums (&sums)[distances], int span, int totals, bool has_totals) {
  constexpr int line_rows = PAIRED ? 2 : 1, count = distances * line_rows * diagonals;
  add_diagonals<count>(
      [&](int index, int further, int i) {
        const int row = index / diagonals % line_rows;
        const int distance = job.first_total(row) + (index % diagonals + further) * block_columns;
        return sum_on(sums[index / diagonals / line_rows], span, row, distance, i);
      },
      [&](int index) { return totals + 4 * block_columns * index; }, has_totals);
}

/// The sum of a plane of the gradient is its product with ones.
__device__ inline float sum_of_plane(const Parameters& p, int gradient, int rank) {
  constexpr int pixels = OUTPUT_ROWS * OUTPUT_COLUMNS;
  const u32 one = narrow_pair<Part>(1, 1);
  const u32 ones[4] = {one, one, one, one};
  float sums[4] = {};
#pragma unroll 2
  for (int first = 16 * rank; first < pixels; first += 16 * job.warps()) {
    const int pixel = first + lane_index() % 16;
    const Block block = load_shared_if<block_columns>(
        pixel < pixels, gradient + lane_index() / 16 * p.gradient.half_pitch + pixel * block_bytes);
    multiply_16<Part>(sums, ones, block.words[0], block.words[1]);
    multiply_16<Part>(sums, ones, block.words[2], block.words[3]);
  }
  float sum = sums[0] + sums[1];
  sum += exchange_lanes(sum, 1);
  return sum + exchange_lanes(sum, 2);
}

/// Where a filter's results go.
class Results {
 public:
  __device__ Results(const Parameters& p, const Gradients& to, int part, int filter)
      : sums_(p.sums),
        weight_(to.weight + sums_.first_tap + filter * sums_.filter_stride),
        bias_(to.bias + filter * sums_.bias_stride),
        partial_(to.partial + (part * sums_.filters + filter) * sums_.results) {}

  /// Calls `use(store)`, where `store(row, column, total)` stores a tap.
  template <class Use>
  __device__ __forceinline__ void store_taps(const Use& use) const {
    if (sums_.parts > 1) {
      use([&](int row, int column, float total) { store_global(partial_ + (row * TAP_COLUMNS + column), total); });
    } else {
      use([&](int row, int column, float total) {
        store_global(weight_ + (row * sums_.tap_strides[1] + column * sums_.tap_strides[2]), narrow<Element>(total));
      });
    }
  }

  __device__ void store_bias(float total) const {
    sums_.parts > 1 ? store_global(partial_ + sums_.taps, total) : store_global(bias_, narrow<Element>(total));
  }

 private:
  const FilterSums& sums_;
  Element* weight_;
  Element* bias_;
  float* partial_;
};

// Sums a job over the tiles from `number` on, and returns its share of the bias. The last job of a warp frees them.
template <class Products, int Set>
__device__ __forceinline__ float sum_tiles(LineSums (&results)[distances], const Parameters& p, const Item& item,
                                           const Share& share, int number, int end) {
  const int input = p.input.offset + (Input::lead(item) + share.channel * INPUT_ROWS * INPUT_COLUMNS) * block_bytes;
  const int gradient =
      p.gradient.offset + (Gradient::lead(item) + share.channel * OUTPUT_ROWS * OUTPUT_COLUMNS) * block_bytes;
  LineSums sums[distances] = {};
  float bias = 0;
#pragma unroll 1
  for (; number < end; ++number) {
    const Ring::Place slot = p.ring[number];
    wait_barrier(slot.full, slot.phase);
    if (share.exists) {
      Products::template add<Set>(sums, p, share.rank, slot.offset + input, slot.offset + gradient);
      if (Set + 1 == ROW_SETS && share.sums_bias) bias += sum_of_plane(p, slot.offset + gradient, share.rank);
    }
    sync_warp();
    if (lane_index() == 0 && share.is_last) arrive(slot.empty);
  }
  // Unless an instruction takes a warpgroup's sums out of this branch, the assembler serialises all its products.
#pragma unroll
  for (int i = 0; i < 4 * distances * blocks; ++i) {
    const float sum = sums[i / 4 / blocks][i / 4 % blocks][i % 4];
    results[i / 4 / blocks][i / 4 % blocks][i % 4] = PAIRED ? sum + 0 : sum;
  }
  return bias;
}

// Each set has code of its own, in which no line needs a test.
template <class Products, int Set = 0>
__device__ __forceinline__ float sum_set(LineSums (&sums)[distances], const Parameters& p, const Item& item,
                                         const Share& share, int number, int end) {
  if constexpr (Set + 1 < ROW_SETS) {
    if (share.set != Set) return sum_set<Products, Set + 1>(sums, p, item, share, number, end);
  }
  return sum_tiles<Products, Set>(sums, p, item, share, number, end);
}

template <class Products>
__device__ __forceinline__ void multiply_tiles(const Parameters& p, const Gradients& to, u32 warp) {
  int number = 0;
#pragma unroll 1
  for (auto index = static_cast<int>(block_index()); index < p.items; index += block_count()) {
    const Item item(p, index);
    const int first = number, last = first + ceil_div(item.end_image - item.first_image, tile_images);
#pragma unroll 1
    while (number < last) {
      const int end = lesser(number + p.kept_run, last);
#pragma unroll 1
      for (int own = warp / job.warps(); own < jobs; own += teams) {
        const Share share(p, item, own, warp % job.warps());
        LineSums sums[distances];
        const float bias = sum_set<Products>(sums, p, item, share, number, end);
        if (share.rank % 2 == 0) {
          keep_lines(sums, 0, share.totals, number > first);
        } else {
          keep_lines(sums, 1, share.totals, number > first);
        }
        const int total = share.totals + job.bias_offset();
        if (share.sums_bias && lane_index() == 0) store_shared(total, total_if(number > first, total) + bias);
        sync_warp();
        if (share.exists && end == last) Products::store(p, {p, to, item.part, share.filter}, share);
      }
      number = end;
    }
  }
}

template <class Products>
__device__ __forceinline__ void run_pipeline(const Parameters& p, const Element* input, const Element* gradient,
                                             const Gradients& to) {
  const int warp = first_lane(thread_index() >> 5);
  if (thread_index() < p.ring.slots.value) {
    init_barrier(p.ring[thread_index()].full, p.crew_warps);
    init_barrier(p.ring[thread_index()].empty, MULTIPLIERS);
  }
  if (thread_index() == 0) store_shared(0, Block{});
  sync_block();
  if (warp < MULTIPLIERS) {
    borrow_registers<multiplier_registers(CHANNELS_LAST, MULTIPLIERS)>();
    multiply_tiles<Products>(p, to, warp);
  } else {
    lend_registers<loader_registers(CHANNELS_LAST)>();
    load_tiles(p, input, gradient, warp - MULTIPLIERS);
  }
}

}  // namespace chanwise::depthwise::gradient::gram
