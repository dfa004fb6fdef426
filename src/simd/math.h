// Functions of a vector, for the activations. They are under the rules in simd.h.
#pragma once

#include "simd/simd.h"

namespace chanwise::simd {
namespace {

/// To a few units in the last place, and 0 or infinity near the ends of the range. The standard's exp works lane by
/// lane.
template <class T>
[[gnu::always_inline]] inline Vector<T> exponential(const Vector<T>& x) {
  constexpr bool wide = sizeof(T) == 8;
  constexpr int fraction_bits = wide ? 52 : 23;
  constexpr T limit = wide ? 708 : 87;                        // of the exponents whose powers are normal numbers
  constexpr T rounder = T{3} * (1LL << (fraction_bits - 1));  // A sum with it holds a whole number in its last bits.
  constexpr T ln2_high = 0.693145751953125;                   // so short that its multiples are exact
  constexpr T ln2_low = 1.42860682030941723212e-6;
  const Vector<T> shifted = x * T(1.44269504088896340736) + rounder;
  const Vector<T> twos = shifted - rounder;
  const Vector<T> rest = x - twos * ln2_high - twos * ln2_low;

  constexpr int degree = wide ? 13 : 7;  // of Taylor's series, for |rest| <= ln(2) / 2
  double coefficient = 1;
#pragma GCC unroll 16
  for (int power = 2; power <= degree; ++power) coefficient /= power;
  Vector<T> series = static_cast<T>(coefficient);
#pragma GCC unroll 16
  for (int power = degree; power > 0; --power) series = series * rest + static_cast<T>(coefficient *= power);

  const auto scale = (bits_as<Bits<T>>(shifted) << fraction_bits) + bits_as<Bits<T>>(Vector<T>(1));
  Vector<T> result = series * bits_as<Vector<T>>(scale);
  where(x < -limit, result) = 0;
  where(x > limit, result) = static_cast<T>(__builtin_inf());
  return result;
}

/// The arithmetic of device/activation.h, for a vector.
template <class T>
struct VectorMath {
  using Real = T;
  using Value = Vector<T>;

  [[gnu::always_inline]] static Value where(const typename Value::mask_type& condition, const Value& yes, Value no) {
    stdx::where(condition, no) = yes;
    return no;
  }
  [[gnu::always_inline]] static Value sigmoid(const Value& v) { return 1 / (1 + exponential(-v)); }
  [[gnu::always_inline]] static Value exponential(const Value& v) { return simd::exponential<T>(v); }
  [[gnu::always_inline]] static Value reciprocal(const Value& v) { return 1 / v; }
  [[gnu::always_inline]] static Value erfc(const Value& v) {
    auto lanes = bits_as<Raw<T>>(v);
    for (int lane = 0; lane < lanes_of<T>; ++lane) lanes[lane] = __builtin_erfc(lanes[lane]);
    return bits_as<Value>(lanes);
  }
};

}  // namespace
}  // namespace chanwise::simd
