// Adds up the diagonals of blocks of input^T * gradient, which are the taps of a filter's row.
#pragma once

#include "device/pipeline.cuh"
#include "device/tile.h"
#include "device/warp.cuh"

namespace chanwise::depthwise::gradient::gram {

constexpr bool is_below(int index, int end) { return static_cast<u32>(index) < static_cast<u32>(end); }

__device__ inline float total_if(bool wanted, int offset) {
  return float_of_bits(load_shared_if<2>(wanted, offset).words[0]);
}

/// Adds blocks of 8 taps to their totals at `offset_of(block)`, or starts those. A lane holds one column of the input
/// with two of the gradient, which on diagonal d are the taps 8 * d + input column - gradient column.
/// `sum_on(block, further, i)` is the lane's sum i on the diagonal that lies so much further than the block.
template <int Blocks, class SumOn, class OffsetOf>
__device__ __forceinline__ void add_diagonals(const SumOn& sum_on, const OffsetOf& offset_of, bool has_totals) {
  // Four lanes gather each tap, and each of them gets every fourth block.
  const int place = lane_index() / 4, own = lane_index() % 4;
  const auto gathered = [&](int index, int i) {
    const int distance = 2 * own + i;
    const float near = sum_on(index, 0, i), next = sum_on(index, 1, i);
    const float term = distance <= place ? near : next;
    return float_of_bits(read_lane(bits_of_float(term), (place + distance) % block_columns * 4 + own));
  };
  // Two lanes each give away their share of one sum, and get the other's share of another.
  const auto traded = [&](float low, float high, int mask) {
    const bool is_high = (own & mask) != 0;
    return (is_high ? high : low) + exchange_lanes(is_high ? low : high, mask);
  };
  // Stores would keep the compiler from overlapping the exchanges, so they come last.
  float sums[ceil_div(Blocks, 4)];
#pragma unroll
  for (int first = 0; first < Blocks; first += 4) {
    float shares[4] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (first + i < Blocks) shares[i] = gathered(first + i, 0) + gathered(first + i, 1);
    }
    const float low = traded(shares[0], shares[1], 1), high = traded(shares[2], shares[3], 1);
    sums[first / 4] = traded(low, high, 2);
  }
  const auto has = [&](int first) { return first + 4 <= Blocks || first + own < Blocks; };
#pragma unroll
  for (int first = 0; first < Blocks; first += 4)
    sums[first / 4] += total_if(has_totals && has(first), offset_of(first + own) + 4 * place);
#pragma unroll
  for (int first = 0; first < Blocks; first += 4) {
    if (has(first)) store_shared(offset_of(first + own) + 4 * place, sums[first / 4]);
  }
}

}  // namespace chanwise::depthwise::gradient::gram
