// Questions about any Problem, each passed on to its operator.
#pragma once

#include <vector>

#include "chanwise/plan.h"
#include "core/view.h"
#include "ops/algorithm.h"

namespace chanwise {

/// In the order of `Plan::run`. They point into the problem.
std::vector<Operand> operands_in(const Problem& problem);

/// The least work that it needs, from which benchmarks derive its floor.
Work least_work(const Problem& problem);

}  // namespace chanwise
