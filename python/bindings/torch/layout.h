// The layout that PyTorch gives to the results of a convolution. Compiled code relies on it.
#pragma once

#include "chanwise/device.h"
#include "chanwise/tensor.h"

namespace chanwise::torch {

/// The layout of the output and of both gradients.
Layout predicted_layout(const View& input, const View& weight, Device device);

}  // namespace chanwise::torch
