// Operands of one shape, with any strides, as matrices: some of the axes count the rows and the others the columns.
#pragma once

#include "device/arithmetic.h"

namespace chanwise::matrix {

inline constexpr int most_axes = 8;
inline constexpr int most_operands = 6;

/// At least one axis, the innermost first. Axes that continue each other in every operand are joined.
struct AxisGroup {
  i64 count = 1;  // the product of the sizes
  int rank = 0;
  i64 sizes[most_axes] = {};
  Divisor divisors[most_axes];                 // the sizes again, unless indices are wide
  i64 strides[most_operands][most_axes] = {};  // in elements
};

struct Matrix {
  AxisGroup rows;
  AxisGroup columns;
};

}  // namespace chanwise::matrix
