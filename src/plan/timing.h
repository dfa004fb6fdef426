// Timing schedules on a GPU, with made-up operands.
#pragma once

#include <span>
#include <vector>

#include "chanwise/plan.h"
#include "ops/algorithm.h"

namespace chanwise {

/// The microseconds that each schedule takes for one call. Their kernels are compiled side by side.
std::vector<double> time_schedules(Device device, const Problem& problem, std::span<const Schedule> schedules);

}  // namespace chanwise
