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

/// The value and the derivatives of the activation with this number. The compiler keeps those that are used.
template <int Activation, class T>
__device__ inline activations::Curve<ThreadMath<T>> curve_at(T v) {
  using Row = activations::Row<Activation>;
  auto curve = Row::template at<ThreadMath<T>>(v);
  if constexpr (Row::traits.is_clamp && is_same<T, float>) {
    constexpr float far = 1e30F;
    const float low = Row::template at<ThreadMath<T>>(-far).value, high = Row::template at<ThreadMath<T>>(far).value;
    curve.value = high < far ? at_most(at_least(v, low), high) : at_least(v, low);
  }
  return curve;
}

/// change * slope. Where a clamp is flat that is 0 even if `change` is not finite, as in PyTorch.
template <int Activation, class T>
__device__ inline T times_slope(T change, T v) {
  const T slope = curve_at<Activation>(v).slope;
  if constexpr (activations::Row<Activation>::traits.is_clamp) {
    return slope != 0 ? change : 0;
  } else {
    return change * slope;
  }
}

}  // namespace chanwise
