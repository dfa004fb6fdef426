// Kernels for the operators that python/chanwise/torch/_operators.py declares. They are written here because in Python
// they would take as long as a small layer does.
#pragma once

namespace chanwise::torch {

/// For the rest of the process.
void install_depthwise_kernels();

}  // namespace chanwise::torch
