// What the lookups' kernels know of a pixel. It needs Element, Coordinate, RADIUS and STEREO.
#pragma once

#include "device/ptx.cuh"
#include "ops/lookup/definition.h"

namespace chanwise::lookup {

using Sum = decltype(widen(Element{}));
using Place = decltype(widen(Coordinate{}));
using Wide = decltype(Sum{} + Place{});  // in which a tap's fractions are worked out

constexpr Reach reach() { return {RADIUS, STEREO}; }

__device__ inline Aim<Wide> aim_of(const Coordinate* coords, const Strides& strides, i64 image, Point pixel) {
  const Coordinate* const x = coords + strides.of(image, pixel);
  return {widen(load_global(x)), STEREO ? static_cast<Wide>(pixel.y) : widen(load_global(x + strides.channel))};
}

__device__ inline void store_slopes(Coordinate* gradient, const Strides& strides, i64 image, Point pixel,
                                    Aim<Sum> slopes) {
  Coordinate* const x = gradient + strides.of(image, pixel);
  store_global(x, narrow<Coordinate>(static_cast<Place>(slopes.x)));
  if (!STEREO) store_global(x + strides.channel, narrow<Coordinate>(static_cast<Place>(slopes.y)));
}

}  // namespace chanwise::lookup
