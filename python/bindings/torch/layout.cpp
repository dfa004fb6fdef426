#include "torch/layout.h"

#include "runtime/environment.h"
#include "torch/abi.h"

namespace chanwise::torch {
namespace {

// Whether PyTorch would suggest a channels-last format for a non-empty tensor: taken in the order channels, spatial
// axes from the last, batch, each axis steps past the one before. Where only the batch axis extends, it would not.
bool looks_channels_last(const View& view) {
  if (view.sizes.size() < 3 || view.strides[1] == 0) return false;
  std::int64_t reach = view.strides[1] * view.sizes[1];
  for (std::size_t axis = view.sizes.size() - 1; axis > 1; --axis) {
    if (view.strides[axis] < reach) return false;
    reach = view.strides[axis] * view.sizes[axis];
  }
  return view.strides[0] >= reach && reach != view.strides[1];
}

}  // namespace

// cuDNN and oneDNN go channels-last if either operand is. PyTorch's own CUDA kernels, which stand in for cuDNN when it
// is switched off and for float64, never do. A 1-D input is made contiguous first, so it has no say, unless it is
// a single channel that counts as both. MIOpen does as cuDNN, but only if a variable asks for that.
Layout predicted_layout(const View& input, const View& weight, Device device) {
  const bool has_a_say = input.sizes.size() > 3 || input.strides == Dims{input.sizes[2], 1, 1};
  const bool asked = (has_a_say && looks_channels_last(input)) || looks_channels_last(weight);
  if (device.kind == Device::Kind::hip && environment("PYTORCH_MIOPEN_SUGGEST_NHWC") != "1")
    return Layout::channels_first;
  const bool offered = device.kind == Device::Kind::cpu || (input.dtype != DType::float64 && cudnn_enabled());
  return asked && offered ? Layout::channels_last : Layout::channels_first;
}

}  // namespace chanwise::torch
