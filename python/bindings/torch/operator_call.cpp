#include "torch/operator_call.h"

#include <algorithm>
#include <limits>
#include <string>

namespace chanwise::torch {

std::optional<View> OperatorCall::take(Slot slot, const char* name, bool written) try {
  const TensorHandle tensor = arguments_.tensor(taken_++);
  if (tensor == nullptr) return std::nullopt;
  operands_[slot] = written ? mutable_data_of(tensor) : data_of(tensor);
  return view_of(tensor, device_);
} catch (const InvalidArgument& error) {
  throw InvalidArgument(std::string(name) + ": " + error.what());
}

OwnedTensor OperatorCall::put(Slot slot, OwnedTensor tensor) {
  operands_[slot] = data_of(tensor.get());
  return tensor;
}

Layout layout_like(const View& image) {
  constexpr Int none = std::numeric_limits<Int>::max();
  Int pixel_stride = none;
  for (std::size_t axis = 2; axis < image.sizes.size(); ++axis) {
    if (image.sizes[axis] > 1) pixel_stride = std::min(pixel_stride, image.strides[axis]);
  }
  const Int channel_stride = image.strides[1];
  const bool last = pixel_stride != none && image.sizes[1] != 1 && channel_stride != 0 && channel_stride < pixel_stride;
  return last ? Layout::channels_last : Layout::channels_first;
}

void install_kernels(std::initializer_list<std::pair<const char*, BoxedKernel>> kernels, const char* space) {
  for (const char* key : {"CPU", "CUDA"}) {
    LibraryHandle library = nullptr;  // never deleted, which keeps its registrations
    check(abi().new_library(space, key, "chanwise", 0, &library));
    for (const auto& [name, kernel] : kernels) check(abi().library_impl(library, name, kernel, abi_version));
  }
}

}  // namespace chanwise::torch
