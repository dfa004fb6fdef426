// Kernels for the operators that python/chanwise/torch/_pack.py declares.
#pragma once

namespace chanwise::torch {

/// For the rest of the process.
void install_pack_kernels();

}  // namespace chanwise::torch
