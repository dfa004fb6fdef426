// The rectifiers in ordinary arithmetic, for targets that have no instruction for them. It is included after that
// target's `widen_field` and `narrow_pair`.
#pragma once

namespace chanwise {

/// max(value, 0) of two values, rounded to nearest, as one word. A NaN stays one.
template <class T>
__device__ inline u32 narrow_rectified_pair(float low, float high) {
  return narrow_pair<T>(low < 0 ? 0 : low, high < 0 ? 0 : high);
}

/// The same of a * b + c, for words that hold two values each.
template <class T>
__device__ inline u32 multiply_add_rectified(u32 a, u32 b, u32 c) {
  const auto half = [&](int at) { return widen_field<T>(a, at) * widen_field<T>(b, at) + widen_field<T>(c, at); };
  return narrow_rectified_pair<T>(half(0), half(1));
}

}  // namespace chanwise
