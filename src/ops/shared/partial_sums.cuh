// Where the kernels of a weight gradient put their sums.
#pragma once

#include "device/arithmetic.h"
#include "device/ptx.cuh"
#include "ops/shared/partial_sums_parameters.h"

namespace chanwise {

using Sum = decltype(widen(Element{}));

template <class Result>
struct GradientsOf {
  Result* weight;
  Result* bias;
  Sum* partial;
};
using Gradients = GradientsOf<Element>;

template <class Index, class Result = Element>
__device__ inline void store_total(const FilterSums& sums, const GradientsOf<Result>& to, Index filter, Index result,
                                   Sum total) {
  Result* address = to.weight + filter * sums.taps + result;
  if (result >= sums.taps) {
    address = to.bias + filter * sums.bias_stride;
  } else if (!sums.dense) {
    const Index column = take_from(result, sums.columns);
    const Index row = take_from(result, sums.rows);
    address = to.weight + sums.first_tap + filter * sums.filter_stride + result * sums.tap_strides[0] +
              row * sums.tap_strides[1] + column * sums.tap_strides[2];
  }
  store_global(address, narrow<Result>(total));
}

template <class Index, class Result = Element>
__device__ inline void store_part(const FilterSums& sums, const GradientsOf<Result>& to, int part, Index filter,
                                  Index result, Sum sum) {
  if (sums.parts == 1) {
    store_total(sums, to, filter, result, sum);
  } else {
    store_global(to.partial + (part * sums.filters + filter) * sums.results + result, sum);
  }
}

}  // namespace chanwise
