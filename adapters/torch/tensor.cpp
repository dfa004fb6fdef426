#include "torch/tensor.h"

#include <algorithm>

#include "core/view.h"
#include "python/options.h"
#include "torch/native.h"

namespace chanwise::torch {

bool is_defined(TensorHandle tensor) { return ask(abi().is_defined, tensor); }

std::span<const Int> sizes_of(TensorHandle tensor) {
  return {ask(abi().get_sizes, tensor), static_cast<std::size_t>(ask(abi().get_dim, tensor))};
}

// Asking for a mutable pointer would make a copy-on-write input copy itself. We write only to tensors that we made.
void* data_of(TensorHandle tensor) { return const_cast<void*>(ask(abi().get_const_data_ptr, tensor)); }
void* mutable_data_of(TensorHandle tensor) { return ask(abi().get_mutable_data_ptr, tensor); }

Device device_of(TensorHandle tensor) {
  if (ask(abi().get_device_type, tensor) != abi().cuda_type) return Device::cpu();
  return {abi().is_rocm ? Device::Kind::hip : Device::Kind::cuda, ask(abi().get_device_index, tensor)};
}

View view_of(TensorHandle tensor, Device device) {
  const auto* const dtype = std::ranges::find(abi().dtypes, ask(abi().get_dtype, tensor));
  if (dtype == std::end(abi().dtypes))
    throw InvalidArgument("the dtype must be float16, bfloat16, float32, float64 or an integer type");
  if (device_of(tensor) != device) throw InvalidArgument("the tensors are on different devices");
  const std::span<const Int> sizes = sizes_of(tensor);
  return {.dtype = static_cast<DType>(dtype - abi().dtypes.begin()),
          .sizes = Dims(sizes),
          .strides = Dims(std::span(ask(abi().get_strides, tensor), sizes.size())),
          .alignment = alignment_of(data_of(tensor))};
}

// Where a release lacks the C++ function, the stable one serves, whose failures lose their type.
OwnedTensor allocate(const View& view, Device device) {
  if (OwnedTensor tensor = native::empty_strided(view, device)) return tensor;
  TensorHandle tensor = nullptr;
  check(abi().empty_strided(std::ssize(view.sizes), view.sizes.begin(), view.strides.begin(),
                            abi().dtypes[static_cast<int>(view.dtype)],
                            device.is_gpu() ? abi().cuda_type : abi().cpu_type, device.index, &tensor));
  return OwnedTensor(tensor);
}

OwnedTensor allocate_workspace(std::size_t bytes, Device device) {
  return allocate(View::dense(DType::uint8, {static_cast<Int>(bytes)}), device);
}

Options current_options() { return python::options_with(native::tf32_convolutions()); }

void* current_stream(Device device) {
  void* stream = nullptr;
  if (device.is_gpu()) check(abi().get_current_cuda_stream(device.index, &stream));
  return stream;
}

void run(const Plan& plan, Device device, const Operands& operands) {
  const OwnedTensor workspace =
      plan.workspace_bytes() > 0 ? allocate_workspace(plan.workspace_bytes(), device) : nullptr;
  plan.run(operands, workspace ? data_of(workspace.get()) : nullptr, current_stream(device));
}

}  // namespace chanwise::torch
