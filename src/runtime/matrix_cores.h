// AMD's matrix cores, which serve the implicit matrix product and the banded depthwise kernels as tensor cores do.
// device/amd/twins.h tells how those kernels then run.
#pragma once

#include <string>

#include "runtime/gpu.h"
#include "runtime/launch.h"

namespace chanwise {

bool has_matrix_cores(const Gpu& gpu);

/// On tensor cores or matrix cores.
bool multiplies_matrices_of(DType dtype, const Gpu& gpu);

/// The card as the planner of a kernel that multiplies matrices should see it.
Gpu for_matrix_kernels(const Gpu& gpu);

/// How many warps a block of such a kernel has, if it wants so many.
int matrix_warps(int wanted, const Gpu& gpu);

/// Every such kernel needs this on an AMD card, and does not link without it.
void add_twin_lanes(Kernel& kernel);
bool has_twin_lanes(const Kernel& kernel);

/// What tells the device's headers so. It goes before them all.
std::string twin_lanes_macro(const Kernel& kernel);

}  // namespace chanwise
