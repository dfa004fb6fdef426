// From the sums of a depthwise convolution to its results, of type `Result`.
#pragma once

#include "device/epilogue.cuh"
#include "ops/depthwise/definition.cuh"

namespace chanwise::depthwise {

using Bias = Choose<quantized, int, Element>;
using Finished = Choose<is_same<Result, int>, int, Sum>;  // a result that is not yet rounded

/// The epilogue of one channel.
struct Finisher {
  Finished bias = 0;
  float scale = 1;  // in int8: from a sum to a result

  /// `biases` is null if there are none.
  __device__ static Finisher of(const Geometry& geometry, const Bias* biases, const float* weight_scales, i64 channel) {
    Finisher finisher;
    if (!FULL_BIAS && biases != nullptr)
      finisher.bias = static_cast<Finished>(widen(load_global(biases + channel * geometry.bias_stride)));
    if constexpr (quantized) {
      const float own = geometry.has_weight_scales ? load_global(weight_scales + channel * geometry.scale_stride) : 1;
      finisher.scale = static_cast<float>(geometry.scales.alpha * own);
    }
    return finisher;
  }

  /// Pass 0 for an addend that is absent.
  template <class T>
  __device__ Finished operator()(const Scales& scales, T sum, Sum full_bias, Sum residual) const {
    if constexpr (is_same<Result, int>) {
      constexpr i64 most = 0x7fffffff;
      return static_cast<int>(greater(lesser(static_cast<i64>(sum) + static_cast<i64>(bias), most), -most - 1));
    } else if constexpr (quantized) {
      return finish_quantized(scales, (static_cast<float>(sum) + bias) * scale, residual);
    } else {
      return finish<Sum>(scales, sum, FULL_BIAS ? full_bias : bias, residual);
    }
  }
};

/// One output, with all that its epilogue needs read straight from global memory.
template <class Index>
__device__ inline Finished finish_at(const Geometry& geometry, Total sum, const Bias* bias, const Element* residual,
                                     const float* weight_scales, const Position<Index>& at) {
  return Finisher::of(geometry, bias, weight_scales, at.channel)(
      geometry.scales, sum,
      FULL_BIAS ? static_cast<Sum>(widen(load_global(bias + offset_of(geometry.full_bias, at)))) : 0,
      RESIDUAL ? widen(load_global(residual + offset_of(geometry.residual, at))) : 0);
}

}  // namespace chanwise::depthwise
