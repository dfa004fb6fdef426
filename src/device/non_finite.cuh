// NaNs and Infs in matrix products of 16-bit numbers. The zeros around a band would turn one into NaNs where it has no
// business, so it is left out of the product, and two products of indicators tell what it would have made of each sum.
#pragma once

#include "device/ptx.cuh"

namespace chanwise {

__device__ inline bool is_finite(float value) { return value * 0 == 0; }

// A word holds two numbers.

inline constexpr u32 pair_signs = 0x80008000;
template <class T>
inline constexpr u32 infinity_bits = is_same<T, Float16> ? 0x7c00 : 0x7f80;
template <class T>
inline constexpr u32 pair_of_ones = is_same<T, Float16> ? 0x3c003c00 : 0x3f803f80;

/// In the place of each number's sign, whether its other bits are at least `bound`. The rest means nothing.
constexpr u32 reach(u32 pair, u32 bound) { return (pair & ~pair_signs) + (0x8000 - bound) * 0x10001; }
/// All the bits of each number whose sign is set.
constexpr u32 where_signed(u32 pair) { return (pair >> 15 & 0x10001) * 0xffff; }

template <class T>
constexpr u32 non_finite(u32 pair) {
  return where_signed(reach(pair, infinity_bits<T>));
}
template <class T>
constexpr u32 nans(u32 pair) {
  return where_signed(reach(pair, infinity_bits<T> + 1));
}

template <class T, int Count>
__device__ inline bool any_non_finite(const u32 (&pairs)[Count]) {
  u32 any = 0;
#pragma unroll
  for (const u32 pair : pairs) any |= reach(pair, infinity_bits<T>);
  return (any & pair_signs) != 0;
}

/// Taps, with -0 for those whose sign is set in `gaps`, and for no other.
constexpr u32 with_gaps(u32 taps, u32 gaps) { return (taps & (reach(taps, 1) | ~pair_signs)) | (gaps & pair_signs); }

/// `multiply_16`, with the factors in either order.
template <class T>
__device__ inline void multiply_words(float (&sums)[4], const u32 (&left)[4], const u32 (&right)[2]) {
  multiply_16<T>(sums, left, right[0], right[1]);
}
template <class T>
__device__ inline void multiply_words(float (&sums)[4], const u32 (&right)[2], const u32 (&left)[4]) {
  multiply_words<T>(sums, left, right);
}

/// The terms of a lane's four sums whose input is not finite.
template <class T>
class NonFiniteTerms {
 public:
  /// Takes the factors of a product, the taps `with_gaps`.
  template <int Taps, int Inputs>
  __device__ void add(const u32 (&taps)[Taps], const u32 (&inputs)[Inputs]) {
    const auto sign = [](u32 pair) { return (pair & pair_signs) | pair_of_ones<T>; };
    u32 present[Taps];
    u32 signs[Taps];
#pragma unroll
    for (int i = 0; i < Taps; ++i) {
      present[i] = where_signed(reach(taps[i], 1) | ~taps[i]) & pair_of_ones<T>;
      signs[i] = where_signed(reach(taps[i], 1)) & sign(taps[i]);
    }
    u32 found[Inputs];
    u32 infinities[Inputs];
#pragma unroll
    for (int i = 0; i < Inputs; ++i) {
      found[i] = non_finite<T>(inputs[i]) & pair_of_ones<T>;
      infinities[i] = non_finite<T>(inputs[i]) & ~nans<T>(inputs[i]) & sign(inputs[i]);
    }
    multiply_words<T>(counts_, present, found);
    multiply_words<T>(signs_, signs, infinities);
  }

  [[nodiscard]] __device__ bool is_nan(int index) const { return absolute(signs_[index]) != counts_[index]; }

  /// Their sum: 0 if there are none, an Inf if all are that one, and else NaN.
  [[nodiscard]] __device__ float sum(int index) const {
    if (counts_[index] == 0) return 0;
    return (is_nan(index) ? 0 : signs_[index]) * float_of_bits(0x7f800000);
  }

 private:
  float counts_[4] = {};
  float signs_[4] = {};  // added up, with 0 for a NaN
};

}  // namespace chanwise
