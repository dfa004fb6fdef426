// The planners of padding and sliding windows. Each lives in the file of its name.
#pragma once

#include "ops/remap/problem.h"
#include "simd/rows.h"

namespace chanwise::remap {

Verdict plan_reference(const Remap& remap, const Request& request);
Verdict plan_gather(const Remap& remap, const Request& request);
Verdict plan_vector(const simd::Rows& rows, const Remap& remap, const Request& request);

}  // namespace chanwise::remap
