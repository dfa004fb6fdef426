// Kernels for the operators that python/chanwise/torch/_remap.py declares.
#pragma once

namespace chanwise::torch {

/// For the rest of the process.
void install_remap_kernels();

}  // namespace chanwise::torch
