// Sums of matrix products.
#pragma once

#include "device/split.cuh"

namespace chanwise::correlation::tiled {

using Part = Split<Element>::Part;

/// Lets `multiply` add some products to `sum`. Tensor cores truncate as they add, so where that would show, FLUSHES
/// has them start from zero and an ordinary addition follow.
template <class Multiply>
__device__ __forceinline__ void add_products(float (&sum)[4], const Multiply& multiply) {
  if constexpr (FLUSHES) {
    float fresh[4] = {};
    multiply(fresh);
#pragma unroll
    for (int i = 0; i < 4; ++i) sum[i] += fresh[i];
  } else {
    multiply(sum);
  }
}

}  // namespace chanwise::correlation::tiled
