// The planner's side of a weight gradient that is summed in parts.
#pragma once

#include "ops/algorithm.h"
#include "ops/shared/partial_sums_parameters.h"

namespace chanwise {

/// The most parts that the workspace has room for. One part needs none.
int most_parts(const FilterSums& sums, DType dtype, const Request& request);

/// How long it takes to add up so many parts, each with the results of all filters.
double adding_us(i64 parts, i64 results, const Gpu& gpu);

/// Appends the launch that adds up the parts, and its workspace, if there are several.
void add_up_parts(const FilterSums& sums, DType dtype, Schedule& schedule, Slot weight, Slot bias);

}  // namespace chanwise
