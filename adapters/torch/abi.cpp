#include "torch/abi.h"

#include <dlfcn.h>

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
  Abi abi{.cpu_library = cpu,
          .cpu_type = constant("aoti_torch_device_type_cpu"),
          .cuda_type = constant("aoti_torch_device_type_cuda")};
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
  find(cpu, "aoti_torch__reinterpret_tensor", abi.reinterpret_tensor);
  find(cpu, "aoti_torch_delete_tensor_object", abi.delete_tensor);

  find(cpu, "torch_list_size", abi.list_size);
  find(cpu, "torch_list_get_item", abi.list_get_item);
  find(cpu, "torch_delete_list", abi.delete_list);
  find(cpu, "torch_string_c_str", abi.string_c_str);
  find(cpu, "torch_delete_string", abi.delete_string);

  find(cpu, "aoti_torch_library_init_impl", abi.new_library);
  find(cpu, "aoti_torch_library_init_fragment", abi.new_fragment);
  find(cpu, "aoti_torch_library_def", abi.library_def);
  find(cpu, "torch_library_impl", abi.library_impl);

  find(cpu, "torch_get_num_threads", abi.get_num_threads);
  find(cpu, "torch_parallel_for", abi.parallel_for);

  abi.is_rocm = loaded_library("libtorch_hip.so") != nullptr;
  abi.gpu_library = loaded_library(abi.is_rocm ? "libtorch_hip.so" : "libtorch_cuda.so");
  if (abi.gpu_library != nullptr) {
    find(abi.gpu_library, "aoti_torch_get_current_cuda_stream", abi.get_current_cuda_stream);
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

}  // namespace chanwise::torch
