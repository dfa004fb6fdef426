// PyTorch's tensors, allocator and streams, in chanwise's terms.
#pragma once

#include <memory>
#include <span>

#include "chanwise/plan.h"
#include "torch/abi.h"

namespace chanwise::torch {

struct DeleteTensor {
  void operator()(TensorHandle tensor) const { abi().delete_tensor(tensor); }
};
using OwnedTensor = std::unique_ptr<OpaqueTensor, DeleteTensor>;

template <class Value>
Value ask(Status (*getter)(TensorHandle, Value*), TensorHandle tensor) {
  Value value{};
  check(getter(tensor, &value));
  return value;
}

bool is_defined(TensorHandle tensor);
std::span<const Int> sizes_of(TensorHandle tensor);
void* data_of(TensorHandle tensor);
/// For writing to a tensor that the caller made.
void* mutable_data_of(TensorHandle tensor);

/// For a tensor on the CPU or a GPU, the only ones that reach our kernels.
Device device_of(TensorHandle tensor);

/// Throws InvalidArgument if the tensor is not on `device`, or has a dtype that chanwise lacks.
View view_of(TensorHandle tensor, Device device);

OwnedTensor allocate(const View& view, Device device);
/// Freeing it right after the launch is safe: the allocator reuses a block only in the order of its stream.
OwnedTensor allocate_workspace(std::size_t bytes, Device device);

/// What PyTorch's switches and ours allow at the moment.
Options current_options();

/// Null on the CPU.
void* current_stream(Device device);

/// Runs a plan on the device's current stream, with a workspace from PyTorch's allocator.
void run(const Plan& plan, Device device, const Operands& operands);

}  // namespace chanwise::torch
