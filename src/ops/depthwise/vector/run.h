// Runs a tiled plan on the CPU's threads.
#pragma once

#include "ops/depthwise/vector/tiling.h"

namespace chanwise::depthwise::vector {

/// What each thread needs.
i64 scratch_bytes(const CpuPlan& plan, const Tiling& tiling);

void run(const CpuPlan& plan, const Tiling& tiling, const Operands& operands);

}  // namespace chanwise::depthwise::vector
