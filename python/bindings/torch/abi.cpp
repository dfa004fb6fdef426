#include "torch/abi.h"

#include <dlfcn.h>

#include <optional>
#include <stdexcept>
#include <string>

namespace chanwise::torch {
namespace {

void* loaded_library(const char* name) { return dlopen(name, RTLD_LAZY | RTLD_NOLOAD); }

void* cpu_library() {
  void* const library = loaded_library("libtorch_cpu.so");
  if (library == nullptr) throw std::runtime_error("chanwise cannot find libtorch_cpu.so in this process");
  return library;
}

template <class Function>
void find(void* library, const char* name, Function*& function) {
  function = reinterpret_cast<Function*>(dlsym(library, name));
  if (function == nullptr) {
    throw std::runtime_error(std::string("chanwise needs PyTorch 2.11 or newer: this one lacks ") + name);
  }
}

Abi load() {
  void* const cpu = cpu_library();
  const auto constant = [&](const char* name) {
    std::int32_t (*get)() = nullptr;
    find(cpu, name, get);
    return get();
  };
  Abi abi{.cpu_type = constant("aoti_torch_device_type_cpu"), .cuda_type = constant("aoti_torch_device_type_cuda")};
  for (std::size_t index = 0; index < dtype_names.size(); ++index) {
    abi.dtypes[index] = constant(("aoti_torch_dtype_" + std::string(dtype_names[index])).c_str());
  }

  find(cpu, "aoti_torch_dtype_element_size", abi.element_size);
  find(cpu, "aoti_torch_is_defined", abi.is_defined);
  find(cpu, "aoti_torch_is_contiguous", abi.is_contiguous);
  find(cpu, "aoti_torch_get_numel", abi.get_numel);
  find(cpu, "aoti_torch_get_dim", abi.get_dim);
  find(cpu, "aoti_torch_get_sizes", abi.get_sizes);
  find(cpu, "aoti_torch_get_strides", abi.get_strides);
  find(cpu, "aoti_torch_get_dtype", abi.get_dtype);
  find(cpu, "aoti_torch_get_device_type", abi.get_device_type);
  find(cpu, "aoti_torch_get_device_index", abi.get_device_index);
  find(cpu, "torch_get_const_data_ptr", abi.get_const_data_ptr);
  find(cpu, "torch_get_mutable_data_ptr", abi.get_mutable_data_ptr);
  find(cpu, "aoti_torch_empty_strided", abi.empty_strided);
  find(cpu, "aoti_torch_new_uninitialized_tensor", abi.new_undefined_tensor);
  find(cpu, "aoti_torch_new_tensor_handle", abi.share_tensor);
  find(cpu, "aoti_torch_delete_tensor_object", abi.delete_tensor);

  find(cpu, "torch_list_size", abi.list_size);
  find(cpu, "torch_list_get_item", abi.list_get_item);
  find(cpu, "torch_delete_list", abi.delete_list);
  find(cpu, "torch_string_c_str", abi.string_c_str);
  find(cpu, "torch_delete_string", abi.delete_string);

  find(cpu, "aoti_torch_library_init_impl", abi.new_library);
  find(cpu, "torch_library_impl", abi.library_impl);
  find(cpu, "aoti_torch_delete_library_object", abi.delete_library);
  find(cpu, "torch_call_dispatcher", abi.call_dispatcher);

  find(cpu, "torch_get_num_threads", abi.get_num_threads);
  find(cpu, "torch_parallel_for", abi.parallel_for);

  find(cpu, "aoti_torch_cpu_convolution", abi.cpu.convolution);
  find(cpu, "aoti_torch_cpu_convolution_backward", abi.cpu.convolution_backward);

  abi.is_rocm = loaded_library("libtorch_hip.so") != nullptr;
  if (void* const cuda = loaded_library(abi.is_rocm ? "libtorch_hip.so" : "libtorch_cuda.so")) {
    find(cuda, "aoti_torch_cuda_convolution", abi.cuda.convolution);
    find(cuda, "aoti_torch_cuda_convolution_backward", abi.cuda.convolution_backward);
    find(cuda, "aoti_torch_get_current_cuda_stream", abi.get_current_cuda_stream);
  }
  return abi;
}

}  // namespace

const Abi& abi() {
  static const Abi instance = load();
  return instance;
}

void check(Status status) {
  if (status != 0) throw std::runtime_error("a call from chanwise into PyTorch failed; PyTorch has logged the cause");
}

// The stable interface tells of neither switch, so these read them from at::globalContext(). Should a release drop one
// of the names, cuDNN counts as on, which is the default, and TF32 as off, which is exact.
namespace {

void* global_context() {
  static const auto get = reinterpret_cast<void* (*)()>(dlsym(cpu_library(), "_ZN2at13globalContextEv"));
  return get != nullptr ? get() : nullptr;
}

}  // namespace

bool cudnn_enabled() {
  static const auto enabled =
      reinterpret_cast<bool (*)(void*)>(dlsym(cpu_library(), "_ZNK2at7Context16userEnabledCuDNNEv"));
  return global_context() == nullptr || enabled == nullptr || enabled(global_context());
}

bool tf32_convolutions() {
  constexpr int convolution = 1;  // at::Float32Op::CONV
  static const auto allowed = reinterpret_cast<bool (*)(void*, std::optional<int>)>(
      dlsym(cpu_library(), "_ZNK2at7Context14allowTF32CuDNNESt8optionalINS_9Float32OpEE"));
  return global_context() != nullptr && allowed != nullptr && allowed(global_context(), convolution);
}

}  // namespace chanwise::torch
