// Runs a tiled job on the CPU's threads.
#pragma once

#include "ops/depthwise/vector/tiling.h"

namespace chanwise::depthwise::vector {

/// What each thread needs.
i64 scratch_bytes(const Job& job, const Tiling& tiling);

void run(const Job& job, const Tiling& tiling, const Operands& operands);

}  // namespace chanwise::depthwise::vector
