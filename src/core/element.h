// The host's conversions between an element of any type and double.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>

#include "chanwise/tensor.h"

namespace chanwise {

/// A 16-bit IEEE-style format with this many fraction bits: 10 for float16, 7 for bfloat16.
template <int FractionBits>
struct SmallFloat {
  static constexpr int one = 1 << FractionBits;
  static constexpr int infinity = 0x8000 - one;
  static constexpr int least_exponent = 2 - (1 << (14 - FractionBits));  // of a normal number

  static double decode(std::uint16_t bits) {
    const int magnitude = bits & 0x7fff;
    const int binade = std::max(magnitude / one - 1, 0);
    double value = std::ldexp(magnitude - binade * one, least_exponent + binade - FractionBits);
    if (magnitude == infinity) value = std::numeric_limits<double>::infinity();
    if (magnitude > infinity) value = std::numeric_limits<double>::quiet_NaN();
    return bits == magnitude ? value : -value;
  }

  /// Rounds once, to nearest with ties to even.
  static std::uint16_t encode(double value) {
    if (std::isnan(value)) return 0x7fff;
    const int sign = std::signbit(value) ? 0x8000 : 0;
    if (std::isinf(value)) return sign | infinity;
    const int exponent = std::max(std::ilogb(value), least_exponent);
    const auto steps = static_cast<int>(std::nearbyint(std::ldexp(std::abs(value), FractionBits - exponent)));
    return sign | std::min((exponent - least_exponent) * one + steps, infinity);
  }
};

using Float16Format = SmallFloat<10>;
using BFloat16Format = SmallFloat<7>;

/// Element `index` of an array of `dtype`. An integer saturates.
double read_element(DType dtype, const void* data, std::int64_t index);
void write_element(DType dtype, void* data, std::int64_t index, double value);

}  // namespace chanwise
