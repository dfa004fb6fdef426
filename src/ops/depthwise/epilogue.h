// The host's side of the fused epilogue. Its scales and the strides of its operands travel in the Geometry.
#pragma once

#include "ops/depthwise/problem.h"
#include "ops/shared/epilogue.h"

namespace chanwise::depthwise {

bool has_full_bias(const Depthwise& problem);

/// Whether there is more to do than adding a bias per channel.
bool is_fused(const Depthwise& problem);

/// Appends the constants that device/epilogue.cuh needs, and the residual as the last pointer argument.
void add_epilogue(const Depthwise& problem, Launch& launch);

}  // namespace chanwise::depthwise
