// The numbers of device/ptx.cuh in plain C++, for AMD cards and the test emulator. Whoever includes this has declared
// `widen(Float16)`, `to_float16` and `exponential(double)`.
#pragma once

#include "device/arithmetic.h"

namespace chanwise {

__device__ inline float float_of_bits(u32 bits) { return __builtin_bit_cast(float, bits); }
__device__ inline u32 bits_of_float(float value) { return __builtin_bit_cast(u32, value); }

__device__ inline double widen(double value) { return value; }
__device__ inline float widen(float value) { return value; }
__device__ inline int widen(int value) { return value; }
__device__ inline float widen(i8 value) { return value; }
__device__ inline float widen(BFloat16 value) { return float_of_bits(u32{value.bits} << 16); }

template <class T>
__device__ inline float widen_field(u32 word, int index) {
  if constexpr (sizeof(T) == 1) {
    return static_cast<i8>(word >> 8 * index);
  } else {
    return widen(T{static_cast<u16>(word >> 16 * index)});
  }
}

__device__ inline u32 join_halves(u32 low, u32 high, int half) {
  return (low >> 16 * half & 0xffff) | high >> 16 * half << 16;
}

__device__ inline u32 interleave_bytes(u32 even, u32 odd, int half) {
  const auto spread = [&](u32 word) { return (word >> 16 * half & 0xff) | (word >> 16 * half & 0xff00) << 8; };
  return spread(even) | spread(odd) << 8;
}

__device__ inline int add_byte_products(int sum, u32 a, u32 b) {
#ifdef __GFX11__  // where the compiler would unpack all bytes at once, and spill
  return __builtin_amdgcn_sudot4(true, static_cast<int>(a), true, static_cast<int>(b), sum, false);  // both signed
#else
  for (int shift = 0; shift < 32; shift += 8) sum += static_cast<i8>(a >> shift) * static_cast<i8>(b >> shift);
  return sum;
#endif
}

/// It only steers NVIDIA's optimiser.
template <class T>
__device__ inline T opaque(T value) {
  return value;
}

__device__ inline u32 keep_if_set(u32 word, u32 flags, u32 bit) { return (flags & bit) != 0 ? word : 0; }

/// Only NVIDIA cards launch a kernel early.
__device__ inline void follow_earlier_kernels() {}

/// Only NVIDIA cards are given this hint.
__device__ inline void prefetch_if(bool /*wanted*/, const void* /*address*/) {}

__device__ inline float absolute(float value) { return __builtin_fabsf(value); }
__device__ inline double absolute(double value) { return __builtin_fabs(value); }
__device__ inline float at_least(float value, float bound) { return value < bound ? bound : value; }
__device__ inline float at_most(float value, float bound) { return bound < value ? bound : value; }

template <class T>
__device__ inline void multiply_add_if(bool wanted, T& to, T a, T b, T c) {
  if (wanted) to = a * b + c;
}

template <class T>
__device__ inline void multiply_add_if_equal(T& sum, T a, T b, u32 left, u32 right) {
  if (left == right) sum += a * b;
}

__device__ inline float exponential(float value) { return __builtin_expf(value); }
__device__ inline float reciprocal(float value) { return 1 / value; }
__device__ inline double reciprocal(double value) { return 1 / value; }
__device__ inline float reciprocal_root(float value) { return 1 / __builtin_sqrtf(value); }
__device__ inline double reciprocal_root(double value) { return 1 / __builtin_sqrt(value); }

template <class T>
__device__ inline T narrow(decltype(widen(T{})) value) {
  if constexpr (is_same<T, Float16>) {
    return to_float16(value);
  } else if constexpr (is_same<T, BFloat16>) {
    const u32 bits = bits_of_float(value);
    return {static_cast<u16>(is_nan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
  } else if constexpr (is_same<T, i8>) {
    return is_nan(value) ? 0 : static_cast<i8>(__builtin_rintf(value < -128 ? -128 : value > 127 ? 127 : value));
  } else {
    return value;
  }
}

__device__ inline u32 narrow_bytes(float low, float high, u32 above = 0) {
  return above << 16 | (narrow<i8>(high) & 0xff) << 8 | (narrow<i8>(low) & 0xff);
}

template <class T>
__device__ inline u32 narrow_pair(float low, float high) {
  if constexpr (sizeof(T) == 1) {
    return narrow_bytes(low, high);
  } else {
    return narrow<T>(low).bits | u32{narrow<T>(high).bits} << 16;
  }
}

}  // namespace chanwise

#include "device/rectifiers.cuh"
