// Kernels for the operators that python/chanwise/torch/ declares. They are written here because in Python they would
// take as long as a small layer does. Each function registers those of one file, for the rest of the process.
#pragma once

namespace chanwise::torch {

void install_causal_kernels();
void install_correlation_kernels();
void install_depthwise_kernels();
void install_mixing_kernels();
void install_norm_relu_kernels();
void install_pack_kernels();
void install_remap_kernels();

}  // namespace chanwise::torch
