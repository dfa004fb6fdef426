// Builds kernels with the host compiler, through a cache in the build folder.
#pragma once

#include "emulator/entry.h"
#include "runtime/launch.h"

namespace chanwise::emulator {

/// The kernel's files are read from disk, once per process. Its entry must be visible in its first namespace.
/// Safe for several threads and processes at once.
const Entry& load(const Kernel& kernel, bool for_amd = false);

}  // namespace chanwise::emulator
