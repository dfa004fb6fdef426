// The planner's side of operands that are matrices. The layer norm and the gates stream through theirs in this form.
#pragma once

#include <array>
#include <bitset>
#include <span>

#include "core/view.h"
#include "ops/algorithm.h"
#include "ops/shared/matrix/matrix_parameters.h"

namespace chanwise::matrix {

/// An operand, or the part of one that starts `shift` bytes into it.
struct Tensor {
  View view;  // it has the sizes of the others, with zero strides where it is broadcast
  Slot slot = 0;
  std::ptrdiff_t shift = 0;
  bool per_column = false;  // whether it is broadcast over the rows, so that its size does not matter

  /// Whether it is present.
  explicit operator bool() const { return !view.sizes.empty(); }
};
using Tensors = std::array<Tensor, most_operands>;

struct Arrangement {
  Tensors tensors;
  Matrix matrix;
  bool row_major = true;  // whether the innermost axis counts columns

  [[nodiscard]] const AxisGroup& inner() const { return row_major ? matrix.columns : matrix.rows; }
  [[nodiscard]] const AxisGroup& outer() const { return row_major ? matrix.rows : matrix.columns; }
  /// Those of the tensors that are not per column.
  [[nodiscard]] double bytes() const;
  [[nodiscard]] int widest_element() const;
  /// An absent tensor has that of the first.
  [[nodiscard]] DType dtype(int operand) const;
};

/// Axes are ordered as they lie in the `leader`, which is the tensor that is written.
Arrangement arrange(const Tensors& tensors, int leader, std::bitset<most_axes> row_axes);

/// The longest run along the innermost axis that is one access in every tensor that is contiguous there.
int widest_run(const Arrangement& arrangement);

/// Whether such a run of this tensor takes an access for each element.
bool is_scattered(const Arrangement& arrangement, int operand, int width);

/// Gives a launch the constants of matrix.cuh, and the pointers of the first `operands` tensors. The kernel
/// assembles the runs of the `transposed` operand itself, so those are not scattered.
void add_tensors(const Arrangement& arrangement, int width, int operands, Launch& launch, int transposed = -1);

/// Throws unless the operands that are present have floating-point types, of which all or none are float64.
void check_dtypes(std::span<const Operand> operands);

}  // namespace chanwise::matrix
