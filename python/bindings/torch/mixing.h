// Kernels for the operators that python/chanwise/torch/_mixing.py declares.
#pragma once

namespace chanwise::torch {

/// For the rest of the process.
void install_mixing_kernels();

}  // namespace chanwise::torch
