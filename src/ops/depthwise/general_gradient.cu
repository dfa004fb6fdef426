// The weight gradient from the definition, for any valid problem.
// Tiles:  block = one part of the sum of one tap or bias.
// Limits: none.
#include "device/index.cuh"
#include "ops/depthwise/definition.cuh"
#include "ops/depthwise/general_parameters.h"
#include "ops/depthwise/regions.cuh"
#include "ops/shared/partial_sums.cuh"

namespace chanwise::depthwise {

__device__ inline void take_spatial(const Geometry& geometry, Index& index, Position<Index>& at) {
#pragma unroll
  for (int axis = 2; axis >= 0; --axis) at.spatial[axis] = take_from(index, geometry.axes[axis].output);
}

// The sum of all threads' values, in thread 0.
__device__ inline Sum block_sum(Sum value) {
  for (int mask = 16; mask > 0; mask /= 2) value += exchange_lanes(value, mask);
  sync_block();
  if (thread_index() % 32 == 0) store_shared(thread_index() / 32 * sizeof(Sum), value);
  sync_block();
  if (thread_index() == 0) {
    for (int warp = 1; warp < general_threads / 32; ++warp) value += load_shared<Sum>(warp * sizeof(Sum));
  }
  return value;
}

extern "C" __global__ void general_weight_gradient(const __grid_constant__ GeneralGradient p, const Element* input,
                                                   const Element* gradient, Element* weight, Element* bias,
                                                   Sum* partial, const Label* input_labels,
                                                   const Label* output_labels) {
  follow_earlier_kernels();
  const PartialSums& sums = p.sums;
  const Geometry& geometry = sums.geometry;
  for (i64 job = block_index(); job < sums.parts * sums.filters * sums.results; job += block_count()) {
    auto rest = static_cast<Index>(job);
    const Index result = take_from(rest, sums.results);
    const Index filter = take_from(rest, sums.filters);
    const auto part = static_cast<int>(rest);
    Index tap[3];
    tap_of(geometry, result, tap);

    // Sums of short runs keep the rounding error small however many terms a thread has.
    constexpr int run = 256;
    const i64 step = i64{sums.parts} * general_threads;
    Sum total = 0;
    for (i64 next = i64{part} * general_threads + thread_index(); next < p.positions;) {
      Sum sum = 0;
      for (int term = 0; term < run && next < p.positions; ++term, next += step) {
        Position<Index> at{.image = static_cast<Index>(next), .channel = filter};
        take_spatial(geometry, at.image, at);
        sum += term_at(sums, input, gradient, result, tap, at, Regions{geometry, input_labels, output_labels});
      }
      total += sum;
    }
    total = block_sum(total);
    if (thread_index() == 0) store_part(sums, {weight, bias, partial}, part, filter, result, total);
  }
}

}  // namespace chanwise::depthwise
