// No AMD card has run chanwise's use of the matrix cores, so each must first show that it gives the right sums.
#pragma once

#include <array>
#include <cstdint>
#include <functional>

#include "runtime/gpu.h"
#include "runtime/launch.h"

namespace chanwise::hip {

/// Its one operand, which starts as zeros.
using ProbeVerdicts = std::array<std::uint32_t, 32>;

Launch matrix_probe(const Gpu& gpu);

/// The card, which avoids its matrix cores unless they pass the probe. `run` runs a launch on it, to its end.
/// A failure is a warning, but for want of a compiler, which would stop the other kernels too.
Gpu probed(Gpu gpu, const std::function<void(const Launch&, ProbeVerdicts&)>& run);

}  // namespace chanwise::hip
