// The few C++ functions of PyTorch that chanwise calls, found by their mangled names. The stable C interface reduces
// an exception to a status, where these let it through as it is: torch.OutOfMemoryError among them.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "torch/tensor.h"

namespace chanwise::torch {

/// The arguments that aten::_convolution and aten::convolution_backward share.
struct Convolution {
  TensorHandle input;
  TensorHandle weight;
  std::vector<Int> stride;
  std::vector<Int> padding;
  std::vector<Int> dilation;
  bool transposed;
  std::vector<Int> output_padding;
  Int groups;
  Device device;
};

/// What aten::_convolution has besides. A trace holds them as they were when it was made.
struct Switches {
  bool benchmark;
  bool deterministic;
  bool cudnn_enabled;
  bool allow_tf32;
};

/// One for each of the input, the weight and the bias.
using Mask = std::array<bool, 3>;
using Gradients = std::array<OwnedTensor, 3>;

/// How PyTorch would run a convolution.
struct Backend {
  bool is_onednn;
  Layout layout;  // into which it copies the operands
};

namespace native {

/// Whether this release of PyTorch has what the next three and `cudnn_enabled` need.
bool has_convolution();

/// PyTorch's own kernels. They bypass the dispatcher, and so our override. The bias may be null.
OwnedTensor convolution(const Convolution& call, TensorHandle bias, const Switches& switches);
Gradients convolution_backward(const Convolution& call, TensorHandle grad_output,
                               const std::optional<std::vector<Int>>& bias_sizes, Mask mask);

/// For a valid call. `input` and `weight` are its operands as the backend sees them, with two or three spatial axes.
Backend backend_of(const Convolution& call, TensorHandle input, TensorHandle weight);

/// Null if this release of PyTorch lacks the function.
OwnedTensor empty_strided(const View& view, Device device);

/// Whether autograd is recording, and the tensor requires a gradient.
bool needs_gradient(TensorHandle tensor);

/// torch.backends.cudnn.enabled, by which `backend_of` goes
bool cudnn_enabled();

/// torch.backends.cudnn.conv.fp32_precision == "tf32"
bool tf32_convolutions();

}  // namespace native
}  // namespace chanwise::torch
