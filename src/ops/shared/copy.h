// The copy with which an operator repacks an operand. Padding's kernels carry it out.
#pragma once

#include "ops/algorithm.h"

namespace chanwise {

/// An operand, or a place in the workspace.
struct Located {
  View view;
  Slot slot;
  std::ptrdiff_t offset = 0;  // in bytes; only on a GPU
};

/// Along an axis whose sizes differ, the copy is cropped or padded with zeros. On a GPU it also converts between
/// floating-point types.
Schedule plan_copy(const Located& from, const Located& to, const Request& request);

}  // namespace chanwise
