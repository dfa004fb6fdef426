// A pack only moves bytes, so it takes any of PyTorch's dtypes. It makes no views, which would cost more than the copy.
#include <array>
#include <stdexcept>
#include <string>
#include <vector>

#include "chanwise/pack.h"
#include "torch/kernel.h"

namespace chanwise::torch {
namespace {

using enum Type;

// Why a tensor cannot be in a pack with `first`, or null.
const char* fault_of(TensorHandle tensor, TensorHandle first) {
  if (!is_defined(tensor)) return " is None";
  if (ask(abi().get_dtype, tensor) != ask(abi().get_dtype, first)) return " must have the dtype of tensor 0";
  if (device_of(tensor) != device_of(first)) return " must be on the same device as tensor 0";
  return ask(abi().is_contiguous, tensor) ? nullptr : " must be contiguous";
}

Pack pack_of(std::span<const TensorHandle> tensors, const Arguments& arguments, std::size_t offsets) {
  if (tensors.empty()) throw InvalidArgument("a pack needs at least one tensor");
  std::vector<Int> counts(tensors.size());
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    if (const char* fault = fault_of(tensors[index], tensors[0])) {
      throw InvalidArgument("tensor " + std::to_string(index) + fault);
    }
    counts[index] = ask(abi().get_numel, tensors[index]);
  }
  const auto element_bytes = static_cast<int>(abi().element_size(ask(abi().get_dtype, tensors[0])));
  return {element_bytes, counts,
          arguments.has(offsets) ? arguments.list(offsets) : pack_offsets(element_bytes, counts)};
}

OwnedTensor allocate_buffer(Int size, TensorHandle like) {
  constexpr Int stride = 1;
  const Device device = device_of(like);
  TensorHandle buffer = nullptr;
  if (abi().empty_strided(1, &size, &stride, ask(abi().get_dtype, like), ask(abi().get_device_type, like), device.index,
                          &buffer) != 0) {
    throw std::runtime_error(std::string(device == Device::cpu() ? "CPU" : "CUDA") +
                             " out of memory. Tried to allocate " + std::to_string(size) + " elements.");
  }
  return OwnedTensor(buffer);
}

std::vector<void*> addresses_of(std::span<const TensorHandle> tensors, void* (*address_of)(TensorHandle)) {
  std::vector<void*> addresses(tensors.size());
  std::ranges::transform(tensors, addresses.begin(), address_of);
  return addresses;
}

void concat(Boxed* stack, std::uint64_t /*arguments*/, std::uint64_t /*results*/) {
  static constexpr std::array types{tensor_list, optional_list};
  const Arguments arguments(stack, types);
  const std::vector<TensorHandle> tensors = arguments.tensors(0);
  const Pack pack = pack_of(tensors, arguments, 1);
  const Device device = device_of(tensors[0]);
  OwnedTensor buffer = allocate_buffer(pack.size(), tensors[0]);
  const OwnedTensor workspace = allocate_workspace(pack.workspace_bytes(), device);
  pack.concat(addresses_of(tensors, data_of), data_of(buffer.get()), device, data_of(workspace.get()),
              current_stream(device));
  stack[0] = box(std::move(buffer));
}

void split_buffer(Boxed* stack, std::uint64_t /*arguments*/, std::uint64_t /*results*/) {
  static constexpr std::array types{tensor, tensor_list, optional_list};
  const Arguments arguments(stack, types);
  const TensorHandle buffer = arguments.tensor(0);
  const std::vector<TensorHandle> tensors = arguments.tensors(1);
  const Pack pack = pack_of(tensors, arguments, 2);
  if (const char* fault = fault_of(buffer, tensors[0])) throw InvalidArgument(std::string("buffer") + fault);
  if (const auto sizes = sizes_of(buffer); sizes.size() != 1 || sizes[0] != pack.size()) {
    throw InvalidArgument("buffer must have shape (" + std::to_string(pack.size()) + ",)");
  }
  const Device device = device_of(buffer);
  const OwnedTensor workspace = allocate_workspace(pack.workspace_bytes(), device);
  pack.split(data_of(buffer), addresses_of(tensors, mutable_data_of), device, data_of(workspace.get()),
             current_stream(device));
}

}  // namespace

void install_pack_kernels() { install_kernels({{"_pack", noted<concat>}, {"_unpack_into", noted<split_buffer>}}); }

}  // namespace chanwise::torch
