// Integer helpers for planners and kernels.
#pragma once

#include "device/types.h"

namespace chanwise {

template <class T>
constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}
template <class T>
constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

template <class T>
constexpr bool is_nan(T value) {
  return value != value;  // NOLINT(misc-redundant-expression)
}

/// Quotients by a positive divisor, rounded down and up, whatever the sign of the dividend.
template <class T>
constexpr T floor_div(T a, decltype(a) b) {
  if ((b & (b - 1)) == 0) return (a & -b) / b;  // one shift, if b is a constant
  return (a < 0 ? a - b + 1 : a) / b;
}
template <class T>
constexpr T ceil_div(T a, decltype(a) b) {
  return floor_div(a + b - 1, b);
}

template <class T>
constexpr T round_up(T a, decltype(a) multiple) {
  return ceil_div(a, multiple) * multiple;
}

/// The size of the fewest equal parts of a whole that are no larger than `most`.
constexpr int even_part(i64 whole, int most) { return static_cast<int>(ceil_div(whole, ceil_div(whole, most))); }

/// Divides `number` in place and returns the remainder.
template <class Index>
constexpr Index take_from(Index& number, i64 divisor) {
  const Index remainder = number % static_cast<Index>(divisor);
  number /= static_cast<Index>(divisor);
  return remainder;
}

/// A divisor that is only known at launch, prepared so that a division takes three instructions rather than twenty.
struct Divisor {
  int value = 1;
  u32 reciprocal = 1U << 31;
  int shift = 0;

  static constexpr Divisor of(int value) {
    int shift = 0;
    while ((i64{1} << shift) < value) ++shift;
    return {value, static_cast<u32>(ceil_div(i64{1} << (31 + shift), value)), shift};
  }

  /// `number` must not be negative.
  [[nodiscard]] constexpr int quotient(int number) const {
    return static_cast<int>(static_cast<u32>(u64{2U * number} * reciprocal >> 32) >> shift);
  }

  /// Divides `number` in place and returns the remainder.
  constexpr int take_from(int& number) const {
    const int whole = number;
    number = quotient(whole);
    return whole - number * value;
  }
};

}  // namespace chanwise
