// What a binding needs to stand in for a framework's own operator.
#pragma once

#include "chanwise/plan.h"

namespace chanwise {

/// What is expected of the schedule that would be chosen.
struct Forecast {
  bool fast = false;  // whether it beats a vendor library
  double estimate_us = 0;
};

/// Cached; compiles nothing.
Forecast forecast(const Problem& problem, Device device, const Options& options = {});

}  // namespace chanwise
