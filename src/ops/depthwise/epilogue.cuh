// The epilogue of one output, with its bias and residual read straight from global memory. A kernel that loads those
// in its own way calls `finish` instead.
#pragma once

#include "device/epilogue.cuh"
#include "ops/depthwise/definition.cuh"

namespace chanwise::depthwise {

/// `bias` is null if there is none.
template <class Index>
__device__ inline Sum finish_at(const Geometry& geometry, Sum sum, const Element* bias, const Element* residual,
                                const Position<Index>& at) {
  const i64 bias_offset = FULL_BIAS ? offset_of(geometry.full_bias, at) : at.channel * geometry.bias_stride;
  return finish<Sum>(geometry.scales, sum, bias != nullptr ? widen(load_global(bias + bias_offset)) : 0,
                     RESIDUAL ? widen(load_global(residual + offset_of(geometry.residual, at))) : 0);
}

}  // namespace chanwise::depthwise
