// The CPU's planners. Each instruction set is an algorithm, which refuses everything on a CPU that lacks it.
#pragma once

#include <functional>

#include "chanwise/causal.h"
#include "ops/depthwise/problem.h"
#include "ops/depthwise/vector/kernels.h"

namespace chanwise::depthwise {
namespace vector {

/// Null if this CPU cannot run them.
const Kernels* kernels_of(const Target& target, DType dtype);

Verdict verdict_of(const Kernels& kernels, const Work& work, std::function<void(const Operands&)> run);

Verdict plan(const Target& target, const Depthwise& problem);
Verdict plan(const Target& target, const Causal& problem);
Verdict plan(const Target& target, const CausalUpdate& problem);

}  // namespace vector

template <const vector::Target& Target, class Operator = Depthwise>
Verdict plan_vector(const Operator& problem, const Request& /*request*/) {
  return vector::plan(Target, problem);
}

}  // namespace chanwise::depthwise
