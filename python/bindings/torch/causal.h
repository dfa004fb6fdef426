// Kernels for the operators that python/chanwise/torch/_causal.py declares. They are written here rather than in
// Python because a decoding step takes longer on the host than on the GPU.
#pragma once

namespace chanwise::torch {

/// For the rest of the process.
void install_causal_kernels();

}  // namespace chanwise::torch
