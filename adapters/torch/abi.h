// PyTorch's stable C interface, looked up in the libraries that the process has already loaded. So one build of
// chanwise needs no PyTorch, and serves every release from 2.11 on.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "core/line.h"

namespace chanwise::torch {

/// The release whose conventions these declarations follow, in PyTorch's encoding.
inline constexpr std::uint64_t abi_version = (2ULL << 56) | (11ULL << 48);

using Status = std::int32_t;  // 0 on success
using Int = std::int64_t;
using TensorHandle = struct OpaqueTensor*;
using ListHandle = struct OpaqueList*;
using StringHandle = struct OpaqueString*;
using LibraryHandle = struct OpaqueLibrary*;

/// An argument or a result on a kernel's stack: a number, or a handle that whoever takes it from there must free.
using Boxed = std::uint64_t;
using BoxedKernel = void (*)(Boxed* stack, std::uint64_t arguments, std::uint64_t results);

struct Abi {
  void* cpu_library;
  void* gpu_library;  // null in a PyTorch that was built for the CPU alone
  bool is_rocm;       // such a build gives AMD cards the names of CUDA

  std::int32_t cpu_type;
  std::int32_t cuda_type;
  std::array<std::int32_t, dtype_names.size()> dtypes;  // in the order of DType
  std::size_t (*element_size)(std::int32_t dtype);

  Status (*is_defined)(TensorHandle, bool*);
  Status (*is_contiguous)(TensorHandle, bool*);
  Status (*get_numel)(TensorHandle, Int*);
  Status (*get_dim)(TensorHandle, Int*);
  Status (*get_sizes)(TensorHandle, Int**);
  Status (*get_strides)(TensorHandle, Int**);
  Status (*get_dtype)(TensorHandle, std::int32_t*);
  Status (*get_device_type)(TensorHandle, std::int32_t*);
  Status (*get_device_index)(TensorHandle, std::int32_t*);
  Status (*get_const_data_ptr)(TensorHandle, const void**);
  Status (*get_mutable_data_ptr)(TensorHandle, void**);
  Status (*empty_strided)(Int rank, const Int* sizes, const Int* strides, std::int32_t dtype, std::int32_t device_type,
                          std::int32_t device_index, TensorHandle*);
  Status (*new_undefined_tensor)(TensorHandle*);
  Status (*reinterpret_tensor)(TensorHandle, Int rank, const Int* sizes, const Int* strides, Int shift, TensorHandle*);
  Status (*delete_tensor)(TensorHandle);

  Status (*list_size)(ListHandle, std::size_t*);
  Status (*list_get_item)(ListHandle, std::size_t, Boxed*);
  Status (*delete_list)(ListHandle);
  Status (*string_c_str)(StringHandle, const char**);
  Status (*delete_string)(StringHandle);

  Status (*new_library)(const char* space, const char* key, const char* file, std::uint32_t line, LibraryHandle*);
  Status (*new_fragment)(const char* space, const char* file, std::uint32_t line, LibraryHandle*);
  Status (*library_def)(LibraryHandle, const char* schema);
  Status (*library_impl)(LibraryHandle, const char* name, BoxedKernel, std::uint64_t version);

  Status (*get_num_threads)(std::uint32_t*);
  Status (*parallel_for)(Int begin, Int end, Int grain, void (*body)(Int begin, Int end, void* context), void* context);

  Status (*get_current_cuda_stream)(std::int32_t device_index, void** stream);  // null without `gpu_library`
};

/// Throws if PyTorch is not loaded, or lacks a function.
const Abi& abi();

/// Throws unless a call succeeded.
void check(Status status);

}  // namespace chanwise::torch
