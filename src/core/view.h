// Questions about strided views, and their validation.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "chanwise/tensor.h"

namespace chanwise {

/// A view in its role in a problem.
struct Operand {
  std::string_view name;
  const View* view;
  bool written;
};

/// Holds the place of an optional operand that is left out, where a later one is given.
const View& absent_view();

/// Throws unless the sizes are non-negative and their product is within `size_limit`.
std::int64_t element_count(const Dims& sizes, std::string_view name = "a tensor");

/// The offsets, in elements from the first, of the lowest and highest that a valid, non-empty view holds.
struct Extent {
  std::int64_t lowest = 0;
  std::int64_t highest = 0;
};
Extent extent_of(const View& view);

/// Whether a valid, non-empty view can be written: each axis steps past all that the axes of smaller stride reach.
bool has_distinct_elements(const View& view);

void validate(const Operand& operand);

/// "8x96x56x56" for 'x'.
std::string join(const Dims& values, char separator = 'x');

std::size_t hash_of(const View& view, std::size_t seed);
std::size_t hash_of(const Dims& values, std::size_t seed);

}  // namespace chanwise
