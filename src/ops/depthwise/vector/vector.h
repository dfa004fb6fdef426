// The CPU's planners. Each instruction set is an algorithm, which refuses everything on a CPU that lacks it.
#pragma once

#include "ops/depthwise/problem.h"
#include "ops/depthwise/vector/kernels.h"

namespace chanwise::depthwise {
namespace vector {

Verdict plan(const Target& target, const Depthwise& problem);

}  // namespace vector

template <const vector::Target& Target>
Verdict plan_vector(const Depthwise& problem, const Request& /*request*/) {
  return vector::plan(Target, problem);
}

}  // namespace chanwise::depthwise
