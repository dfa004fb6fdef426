// The planners of depthwise convolution. Each lives in the file of its name, beside its kernels.
#pragma once

#include "ops/depthwise/problem.h"

namespace chanwise::depthwise {

Verdict plan_reference(const Depthwise& problem, const Request& request);
Verdict plan_general(const Depthwise& problem, const Request& request);
Verdict plan_banded(const Depthwise& problem, const Request& request);

}  // namespace chanwise::depthwise
