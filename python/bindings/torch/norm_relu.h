// Kernels for the operators that python/chanwise/torch/_norm_relu_conv.py declares.
#pragma once

namespace chanwise::torch {

/// For the rest of the process.
void install_norm_relu_kernels();

}  // namespace chanwise::torch
