#include "torch/operator_call.h"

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

void install_kernels(std::initializer_list<std::pair<const char*, BoxedKernel>> kernels) {
  for (const char* key : {"CPU", "CUDA"}) {
    LibraryHandle library = nullptr;  // never deleted, which keeps its registrations
    check(abi().new_library("chanwise", key, "chanwise", 0, &library));
    for (const auto& [name, kernel] : kernels) check(abi().library_impl(library, name, kernel, abi_version));
  }
}

}  // namespace chanwise::torch
