// result = activation(alpha * sum + beta * bias + gamma * residual), in the type of the sum.
//
// Constants: FUSED       whether there is more to do than adding a bias per channel
//            ACTIVATION  the number of a row in activation.h
//            DERIVATIVE  whether the result is the activation's derivative rather than its value
//            FULL_BIAS   whether the bias has the output's shape
//            RESIDUAL    whether there is a residual
#pragma once

#include "device/activation.cuh"
#include "device/arithmetic.h"
#include "device/epilogue.h"

namespace chanwise {

using ActivationRow = activations::Row<ACTIVATION>;
inline constexpr bool has_activation = !is_same<ActivationRow, activations::Identity>;

template <class T>
__device__ inline T activate(T v) {
  return ActivationRow::at<ThreadMath<T>>(v).value;
}

template <class T>
__device__ inline T activation_derivative(T v) {
  return ActivationRow::at<ThreadMath<T>>(v).slope;
}

/// The result, not yet rounded. Pass 0 for a bias or a residual that is absent.
template <class T>
__device__ inline T finish(const Scales& scales, T sum, T bias, T residual) {
  if constexpr (!FUSED) return sum + bias;
  T v = static_cast<T>(scales.alpha) * sum + static_cast<T>(scales.beta) * bias;
  if constexpr (RESIDUAL) v += static_cast<T>(scales.gamma) * residual;
  return DERIVATIVE ? activation_derivative(v) : activate(v);
}

/// The same for int8, in units of the result. `v` is the sum and the bias, scaled already.
template <class Row = ActivationRow>
__device__ inline float finish_quantized(const Scales& scales, float v, float residual) {
  if constexpr (RESIDUAL) v += static_cast<float>(scales.gamma) * residual;
  return Row::template quantized<ThreadMath<float>>(v, static_cast<float>(scales.step));
}

}  // namespace chanwise
