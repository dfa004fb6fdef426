// Where the kernels of a weight gradient put their sums.
#pragma once

#include "ops/depthwise/definition.cuh"
#include "ops/shared/partial_sums_parameters.h"

namespace chanwise::depthwise {

template <class Result>
struct GradientsOf {
  Result* weight;
  Result* bias;
  Sum* partial;
};
using Gradients = GradientsOf<Element>;

template <class Index>
__device__ inline void tap_of(const Geometry& geometry, Index result, Index (&tap)[3]) {
  tap[2] = take_from(result, geometry.axes[2].taps);
  tap[1] = take_from(result, geometry.axes[1].taps);
  tap[0] = result;
}

/// What the output at `at` adds to a result, which is `tap` or the bias.
template <class Index, class Mask = Everywhere>
__device__ inline Sum term_at(const PartialSums& sums, const Element* input, const Element* gradient, Index result,
                              const Index (&tap)[3], const Position<Index>& at, const Mask& mask = {}) {
  if (result < sums.taps) return tap_gradient_at(sums.geometry, input, gradient, tap, at, mask);
  return widen(load_global(gradient + offset_of(sums.geometry.output, at)));
}

template <class Index, class Result = Element>
__device__ inline void store_total(const PartialSums& sums, const GradientsOf<Result>& to, Index filter, Index result,
                                   Sum total) {
  const Geometry& geometry = sums.geometry;
  Result* address = to.weight + filter * sums.taps + result;
  if (result >= sums.taps) {
    address = to.bias + filter * geometry.bias_stride;
  } else if (!sums.dense) {
    Position<Index> tap{.channel = filter};
    tap_of(geometry, result, tap.spatial);
    address = to.weight + geometry.first_tap + offset_of(geometry.weight, tap);
  }
  store_global(address, narrow<Result>(total));
}

template <class Index, class Result = Element>
__device__ inline void store_part(const PartialSums& sums, const GradientsOf<Result>& to, int part, Index filter,
                                  Index result, Sum sum) {
  if (sums.parts == 1) {
    store_total(sums, to, filter, result, sum);
  } else {
    store_global(to.partial + (part * sums.filters + filter) * sums.results + result, sum);
  }
}

}  // namespace chanwise::depthwise
