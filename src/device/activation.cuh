// The rows of activation.h, for one thread of a kernel.
#pragma once

#include "device/activation.h"
#include "device/ptx.cuh"

namespace chanwise {

/// The arithmetic of activation.h.
template <class T>
struct ThreadMath {
  using Real = T;
  using Value = T;

  __device__ static T where(bool condition, T yes, T no) { return condition ? yes : no; }
  __device__ static T sigmoid(T v) { return reciprocal(1 + exponential(-v)); }
  __device__ static T exponential(T v) { return chanwise::exponential(v); }
  __device__ static T reciprocal(T v) { return chanwise::reciprocal(v); }
  __device__ static T erfc(T v) { return error_complement(v); }
};

/// The bounds of an activation that is a clamp.
template <int Activation, class T>
struct Bounds {
  static constexpr T far = 1e30F;
  T low = activations::Row<Activation>::template at<ThreadMath<T>>(-far).value;
  T high = activations::Row<Activation>::template at<ThreadMath<T>>(far).value;

  [[nodiscard]] __device__ T clamp(T v) const {
    return high < far ? at_most(at_least(v, low), high) : at_least(v, low);
  }
  [[nodiscard]] __device__ bool enclose(T v) const { return v > low && (high == far || v < high); }
};

/// The value and the derivatives of the activation with this number. The compiler keeps those that are used.
template <int Activation, class T>
__device__ inline activations::Curve<ThreadMath<T>> curve_at(T v) {
  using Row = activations::Row<Activation>;
  auto curve = Row::template at<ThreadMath<T>>(v);
  constexpr bool clamps = Row::traits.is_clamp;
  if constexpr (clamps && is_same<T, float>) {
    const Bounds<Activation, T> bounds;
    curve.value = bounds.clamp(v);
  }
  return curve;
}

/// A gradient behind an activation: `value` if it `passes`, and else 0. A clamp thus costs a predicate and no product.
template <class T>
struct Flow {
  T value;
  bool passes;
};

template <int Activation, class T>
__device__ inline Flow<T> flow_through(T change, T v) {
  if constexpr (activations::Row<Activation>::traits.is_clamp) {
    return {change, Bounds<Activation, T>{}.enclose(v)};
  } else {
    return {change * curve_at<Activation>(v).slope, true};
  }
}

/// change * slope. Where a clamp is flat that is 0 even if `change` is not finite, as in PyTorch.
template <int Activation, class T>
__device__ inline T times_slope(T change, T v) {
  const Flow<T> flow = flow_through<Activation>(change, v);
  return flow.passes ? flow.value : 0;
}

}  // namespace chanwise
