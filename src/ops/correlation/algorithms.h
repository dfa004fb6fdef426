// The planners of correlation. Each lives in the file or folder of its name; `tiled/` has banded and direct.
#pragma once

#include "ops/correlation/problem.h"
#include "ops/correlation/vector/kernels.h"

namespace chanwise::correlation {

Verdict plan_reference(const Correlation& problem, const Request& request);
Verdict plan_general(const Correlation& problem, const Request& request);
Verdict plan_direct(const Correlation& problem, const Request& request);
Verdict plan_streaming(const Correlation& problem, const Request& request);
Verdict plan_banded(const Correlation& problem, const Request& request);
Verdict plan_banded_split(const Correlation& problem, const Request& request);
Verdict plan_vector(const Target& target, const Correlation& problem);

}  // namespace chanwise::correlation
