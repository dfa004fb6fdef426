// The planners of the channel-mixing operators. Each lives in the file or folder of its name.
#pragma once

#include "ops/mixing/gemm/gemm_parameters.h"
#include "ops/mixing/problem.h"
#include "ops/mixing/vector/kernels.h"

namespace chanwise::mixing {

Verdict plan_reference(const Mixing& problem, const Request& request);
Verdict plan_general(const Mixing& problem, const Request& request);
Verdict plan_gemm(const Mixing& problem, const Request& request, gemm::Engine engine);
Verdict plan_vector(const Target& target, const Mixing& problem);

/// An operand, or a place in the workspace.
struct Located {
  View view;
  Slot slot;
};

/// Along an axis whose sizes differ, the copy is cropped or padded with zeros.
Schedule plan_copy(const Located& from, const Located& to, const Request& request);

}  // namespace chanwise::mixing
