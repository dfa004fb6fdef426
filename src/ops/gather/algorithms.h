// The planners of padding and sliding windows. Each lives in the file of its name.
#pragma once

#include "ops/gather/problem.h"
#include "simd/rows.h"

namespace chanwise::gather {

Verdict plan_reference(const Gather& gather, const Request& request);
Verdict plan_gather(const Gather& gather, const Request& request);
Verdict plan_vector(const simd::Rows& rows, const Gather& gather, const Request& request);

}  // namespace chanwise::gather
