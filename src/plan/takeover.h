// What a binding needs to stand in for a framework's own operator.
#pragma once

#include "chanwise/plan.h"

namespace chanwise {

/// Whether the algorithm that would be chosen is expected to beat a vendor library. Cached; compiles nothing.
bool has_fast_kernel(const Problem& problem, Device device, const Options& options = {});

/// Whether one `Pass::backward` is expected to take less time than the best kernels for its two gradients. Cached;
/// compiles nothing.
bool joining_pays(const Depthwise& backward, Device device, const Options& options = {});

/// Counts a call that was handed back to PyTorch, under the name "torch".
void count_hand_back();

}  // namespace chanwise
