// The definition, on a kernel's own pointers.
#pragma once

#include "device/ptx.cuh"
#include "ops/correlation/definition.h"

namespace chanwise::correlation {

using Sum = decltype(widen(Element{}));

/// One step of Newton's method makes the quotient of a multiple exact. It turns an Inf into a NaN.
__device__ __forceinline__ Sum finite_quotient(Sum sum, Sum divisor) {
  const Sum scale = 1 / divisor;
  const Sum guess = sum * scale;
  return guess + (sum - guess * divisor) * scale;
}

struct Reader {
  const Element* data;

  __device__ Sum operator[](i64 offset) const { return widen(load_global(data + offset)); }
};

using Formula = Definition<Sum, Reader>;

__device__ inline Formula formula_of(const Sides& sides, int index, const Element* first, const Element* second,
                                     const Element* volume) {
  const Side& side = sides.at[index];
  return {sides.geometry, side, DIFFERENCE, {side.is_second ? second : first}, {side.is_second ? first : second},
          {volume}};
}

}  // namespace chanwise::correlation
