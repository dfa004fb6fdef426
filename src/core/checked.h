// Checked arithmetic for sizes.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "chanwise/error.h"
#include "device/arithmetic.h"

namespace chanwise {

/// No size, stride or byte span may exceed this, so that a few of them can be added without a check.
inline constexpr std::int64_t size_limit = std::int64_t{1} << 60;

/// a * b + c, or an InvalidArgument that names `what`.
inline std::int64_t checked_multiply_add(std::int64_t a, std::int64_t b, std::int64_t c, std::string_view what) {
  std::int64_t result = 0;
  if (__builtin_mul_overflow(a, b, &result) || __builtin_add_overflow(result, c, &result) || result > size_limit ||
      result < -size_limit) {
    throw InvalidArgument(std::string(what) + " is too large: the limit is 2^60");
  }
  return result;
}

}  // namespace chanwise
