// Tuning apart from the card and the clock, which the caller supplies.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "chanwise/tune.h"
#include "ops/algorithm.h"
#include "plan/tuning_file.h"

namespace chanwise {

/// Gives the microseconds of each schedule.
using Timer = std::function<std::vector<double>(std::span<const Schedule>)>;

Tuned tune(const Problem& problem, const Gpu& gpu, const Timer& timer, TuningFile& file);

/// How many problems this process has tuned. A choice that was made at a lower count may be out of date.
std::uint64_t tuning_count();

}  // namespace chanwise
