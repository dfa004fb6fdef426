// The CPU's planners. Each instruction set is an algorithm, which refuses everything on a CPU that lacks it.
#pragma once

#include "ops/causal/problem.h"
#include "ops/causal/vector/kernels.h"

namespace chanwise::causal {
namespace vector {

Verdict plan(const Target& target, const Causal& problem);
Verdict plan(const Target& target, const CausalUpdate& problem);

}  // namespace vector

template <const vector::Target& Target, class Operator>
Verdict plan_vector(const Operator& problem, const Request& /*request*/) {
  return vector::plan(Target, problem);
}

}  // namespace chanwise::causal
