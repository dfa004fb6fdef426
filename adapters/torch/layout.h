// The layout that PyTorch gives to the results of a convolution. Calls of `view`, and compiled code, rely on it.
#pragma once

#include <optional>

#include "chanwise/depthwise.h"
#include "torch/native.h"

namespace chanwise::torch {

/// Each is empty where we cannot tell. The strides of axes of size 1 count too, as later operators go by them.
struct Layouts {
  std::optional<Layout> output;
  std::optional<Layout> grad_input;
  std::optional<Layout> grad_weight;
};

/// For a valid call. In the forward pass, `output` is contiguous; in the backward pass it is the output's gradient.
Layouts predicted_layouts(const Convolution& call, View input, View weight, View output, bool wants_grad_weight);

}  // namespace chanwise::torch
