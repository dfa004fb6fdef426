// result = activation(alpha * sum + beta * bias + gamma * residual), in the type of the sum.
//
// Constants: FUSED       whether there is more to do than adding a bias per channel
//            ACTIVATION  an ActivationCode
//            DERIVATIVE  whether the result is the activation's derivative rather than its value
//            FULL_BIAS   whether the bias has the output's shape
//            RESIDUAL    whether there is a residual
#pragma once

#include "device/arithmetic.h"
#include "device/epilogue.h"
#include "device/ptx.cuh"

namespace chanwise {

template <class T>
__device__ inline T sigmoid(T v) {
  return reciprocal(1 + exponential(-v));
}

/// A NaN stays one.
template <class T>
__device__ inline T activate(T v) {
  if constexpr (ACTIVATION == relu_code) return v < 0 ? 0 : v;
  if constexpr (ACTIVATION == sigmoid_code) return sigmoid(v);
  if constexpr (ACTIVATION == hswish_code) return v >= 3 ? v : v * (v < -3 ? 0 : v + 3) * (T{1} / 6);
  if constexpr (ACTIVATION == silu_code) return v * sigmoid(v);
  return v;
}

template <class T>
__device__ inline T activation_derivative(T v) {
  if constexpr (ACTIVATION == relu_code) return v > 0 ? 1 : 0;
  if constexpr (ACTIVATION == sigmoid_code) return sigmoid(v) * sigmoid(-v);
  if constexpr (ACTIVATION == hswish_code) return v < -3 ? 0 : v > 3 ? 1 : (2 * v + 3) * (T{1} / 6);
  if constexpr (ACTIVATION == silu_code) return sigmoid(v) * (1 + v * (1 - sigmoid(v)));
  return 1;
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
__device__ inline float finish_quantized(const Scales& scales, float v, float residual) {
  if constexpr (RESIDUAL) v += static_cast<float>(scales.gamma) * residual;
  if constexpr (ACTIVATION == relu_code) return greater(v, 0.0F);
  if constexpr (ACTIVATION == hswish_code)
    return v * lesser(greater(v * (static_cast<float>(scales.step) * (1.0F / 6)) + 0.5F, 0.0F), 1.0F);
  return v;
}

}  // namespace chanwise
