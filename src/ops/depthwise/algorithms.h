// The planners of depthwise convolution. Each lives in the file of its name, beside its kernels.
#pragma once

#include "ops/depthwise/problem.h"

namespace chanwise::depthwise {

Verdict plan_reference(const Depthwise& problem, const Request& request);
Verdict plan_general(const Depthwise& problem, const Request& request);
Verdict plan_direct(const Depthwise& problem, const Request& request);
Verdict plan_streaming(const Depthwise& problem, const Request& request);
Verdict plan_banded(const Depthwise& problem, const Request& request);
Verdict plan_banded_split(const Depthwise& problem, const Request& request);
Verdict plan_banded_last(const Depthwise& problem, const Request& request);
/// A bank of filters, on the kernels of local-share convolution. These two are in restate/.
Verdict plan_gemm(const Depthwise& problem, const Request& request);
Verdict plan_gemm_split(const Depthwise& problem, const Request& request);

/// One launch of the general kernel, for the results of a forward pass or an input gradient that its padding mode
/// changes.
Schedule schedule_border(const Depthwise& problem, const Gpu& gpu);

}  // namespace chanwise::depthwise
