// The planners of a batch norm's algorithms.
#pragma once

#include "ops/norm/problem.h"
#include "ops/norm/vector/kernels.h"

namespace chanwise::norm {

Verdict plan_reference(const Norm& problem, const Request& request);
Verdict plan_streaming(const Norm& problem, const Request& request);
Verdict plan_vector(const Target& target, const Norm& problem);

}  // namespace chanwise::norm
