// The copy with which an operator repacks an operand. Padding's kernels carry it out.
#pragma once

#include "ops/algorithm.h"

namespace chanwise {

/// An operand, or a place in the workspace.
struct Located {
  View view;
  Slot slot;
};

/// Along an axis whose sizes differ, the copy is cropped or padded with zeros.
Schedule plan_copy(const Located& from, const Located& to, const Request& request);

}  // namespace chanwise
