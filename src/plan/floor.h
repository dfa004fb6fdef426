// The least work that a problem needs, from which benchmarks derive its floor.
#pragma once

#include "chanwise/plan.h"
#include "ops/algorithm.h"

namespace chanwise {

Work least_work(const Problem& problem);

}  // namespace chanwise
