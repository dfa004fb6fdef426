// Kernels for aten::_convolution, to which every forward call leads and which traces hold, and for
// aten::convolution_backward. Each pass runs on chanwise if there is a fast kernel for it, and on PyTorch's otherwise.
#pragma once

#include <atomic>

#include "torch/abi.h"

namespace chanwise::torch {

void convolution(Boxed* stack, std::uint64_t arguments, std::uint64_t results);
void convolution_backward(Boxed* stack, std::uint64_t arguments, std::uint64_t results);

/// Registers those two, unless this PyTorch lacks what they need. The dispatcher must not change under a running call,
/// so they stay, and are switched by `override_is_on`.
bool install_override();

/// Counts a call that went back to PyTorch, under the name "torch".
void count_hand_back();

/// While it is off, they hand every call to PyTorch.
inline std::atomic<bool> override_is_on = false;

}  // namespace chanwise::torch
