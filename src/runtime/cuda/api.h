// The part of the CUDA driver's interface that chanwise uses, under the driver's own names. It is declared here so that
// building needs nothing of CUDA, and tests/python/declarations/cuda.cpp holds it against cuda.h.
#pragma once

#include <cstddef>
#include <cstdint>

namespace chanwise::cuda {

// Enumerations pass as int, and handles as pointers.
using CUresult = int;
using CUdevice = int;
using CUdeviceptr = unsigned long long;
using CUcontext = struct OpaqueContext*;
using CUlibrary = struct OpaqueLibrary*;
using CUkernel = struct OpaqueKernel*;
using CUfunction = struct OpaqueFunction*;
using CUstream = struct OpaqueStream*;
using CUevent = struct OpaqueEvent*;
using CUgraph = struct OpaqueGraph*;
using CUgraphExec = struct OpaqueGraphInstance*;

inline constexpr std::uintptr_t stream_per_thread = 2;  // as a CUstream
inline constexpr std::size_t tensor_map_bytes = 128;

struct LaunchAttribute {  // CUlaunchAttribute
  int id;
  alignas(8) int value[16];
};

struct LaunchConfig {  // CUlaunchConfig
  unsigned blocks[3];
  unsigned threads[3];
  unsigned shared_bytes;
  CUstream stream;
  const LaunchAttribute* attributes;
  unsigned attribute_count;
};

// NOLINTBEGIN(bugprone-macro-parentheses)

/// X(name, value)
#define CHANWISE_CUDA_CONSTANTS(X)                                \
  X(CUDA_SUCCESS, 0)                                              \
  X(CUDA_ERROR_OUT_OF_MEMORY, 2)                                  \
  X(CUDA_ERROR_NOT_INITIALIZED, 3)                                \
  X(CUDA_ERROR_NO_DEVICE, 100)                                    \
  X(CUDA_ERROR_SYSTEM_DRIVER_MISMATCH, 803)                       \
  X(CU_DEVICE_ATTRIBUTE_CLOCK_RATE, 13)                           \
  X(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 16)                 \
  X(CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE, 36)                    \
  X(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH, 37)              \
  X(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR, 39)       \
  X(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 75)             \
  X(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 76)             \
  X(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, 81) \
  X(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, 97)    \
  X(CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED, 115)              \
  X(CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, 1)                       \
  X(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, 8)           \
  X(CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, 9)                       \
  X(CU_STREAM_CAPTURE_STATUS_NONE, 0)                             \
  X(CU_STREAM_CAPTURE_MODE_THREAD_LOCAL, 1)                       \
  X(CU_STREAM_CAPTURE_MODE_RELAXED, 2)                            \
  X(CU_STREAM_NON_BLOCKING, 1)                                    \
  X(CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, 6)     \
  X(CU_EVENT_DEFAULT, 0)                                          \
  X(CU_TENSOR_MAP_DATA_TYPE_UINT8, 0)                             \
  X(CU_TENSOR_MAP_DATA_TYPE_UINT16, 1)                            \
  X(CU_TENSOR_MAP_DATA_TYPE_UINT32, 2)                            \
  X(CU_TENSOR_MAP_SWIZZLE_NONE, 0)                                \
  X(CU_TENSOR_MAP_SWIZZLE_32B, 1)                                 \
  X(CU_TENSOR_MAP_SWIZZLE_64B, 2)                                 \
  X(CU_TENSOR_MAP_SWIZZLE_128B, 3)                                \
  X(CU_TENSOR_MAP_INTERLEAVE_NONE, 0)                             \
  X(CU_TENSOR_MAP_L2_PROMOTION_L2_128B, 2)                        \
  X(CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE, 0)

/// X(our name, symbol, parameters...), of calls that return a CUresult. Symbols are spelled out with their versions,
/// all of which CUDA 12.0 has.
#define CHANWISE_CUDA_CALLS(X)                                                                                \
  X(init, cuInit, unsigned)                                                                                   \
  X(get_version, cuDriverGetVersion, int*)                                                                    \
  X(count_devices, cuDeviceGetCount, int*)                                                                    \
  X(get_device, cuDeviceGet, CUdevice*, int)                                                                  \
  X(get_device_name, cuDeviceGetName, char*, int, CUdevice)                                                   \
  X(get_device_attribute, cuDeviceGetAttribute, int*, int, CUdevice)                                          \
  X(retain_primary_context, cuDevicePrimaryCtxRetain, CUcontext*, CUdevice)                                   \
  X(release_primary_context, cuDevicePrimaryCtxRelease_v2, CUdevice)                                          \
  X(get_context_device, cuCtxGetDevice, CUdevice*)                                                            \
  X(get_context_id, cuCtxGetId, CUcontext, unsigned long long*)                                               \
  X(get_current_context, cuCtxGetCurrent, CUcontext*)                                                         \
  X(push_context, cuCtxPushCurrent_v2, CUcontext)                                                             \
  X(pop_context, cuCtxPopCurrent_v2, CUcontext*)                                                              \
  X(load_library, cuLibraryLoadData, CUlibrary*, const void*, int*, void**, unsigned, int*, void**, unsigned) \
  X(get_kernel, cuLibraryGetKernel, CUkernel*, CUlibrary, const char*)                                        \
  X(get_function, cuKernelGetFunction, CUfunction*, CUkernel)                                                 \
  X(get_kernel_attribute, cuKernelGetAttribute, int*, int, CUkernel, CUdevice)                                \
  X(set_kernel_attribute, cuKernelSetAttribute, int, int, CUkernel, CUdevice)                                 \
  X(launch_kernel, cuLaunchKernelEx, const LaunchConfig*, CUfunction, void**, void**)                         \
  X(encode_tensor_map, cuTensorMapEncodeTiled, void*, int, unsigned, void*, const std::uint64_t*,             \
    const std::uint64_t*, const unsigned*, const unsigned*, int, int, int, int)                               \
  X(allocate, cuMemAlloc_v2, CUdeviceptr*, std::size_t)                                                       \
  X(free, cuMemFree_v2, CUdeviceptr)                                                                          \
  X(allocate_async, cuMemAllocAsync, CUdeviceptr*, std::size_t, CUstream)                                     \
  X(free_async, cuMemFreeAsync, CUdeviceptr, CUstream)                                                        \
  X(upload_async, cuMemcpyHtoDAsync_v2, CUdeviceptr, const void*, std::size_t, CUstream)                      \
  X(download_async, cuMemcpyDtoHAsync_v2, void*, CUdeviceptr, std::size_t, CUstream)                          \
  X(copy_async, cuMemcpyDtoDAsync_v2, CUdeviceptr, CUdeviceptr, std::size_t, CUstream)                        \
  X(get_pointer_attribute, cuPointerGetAttribute, void*, int, CUdeviceptr)                                    \
  X(create_stream, cuStreamCreate, CUstream*, unsigned)                                                       \
  X(destroy_stream, cuStreamDestroy_v2, CUstream)                                                             \
  X(wait_for_stream, cuStreamSynchronize, CUstream)                                                           \
  X(create_event, cuEventCreate, CUevent*, unsigned)                                                          \
  X(destroy_event, cuEventDestroy_v2, CUevent)                                                                \
  X(record_event, cuEventRecord, CUevent, CUstream)                                                           \
  X(get_elapsed_ms, cuEventElapsedTime, float*, CUevent, CUevent)                                             \
  X(swap_capture_mode, cuThreadExchangeStreamCaptureMode, int*)                                               \
  X(get_capture_status, cuStreamIsCapturing, CUstream, int*)                                                  \
  X(begin_capture, cuStreamBeginCapture_v2, CUstream, int)                                                    \
  X(end_capture, cuStreamEndCapture, CUstream, CUgraph*)                                                      \
  X(destroy_graph, cuGraphDestroy, CUgraph)                                                                   \
  X(instantiate_graph, cuGraphInstantiateWithFlags, CUgraphExec*, CUgraph, unsigned long long)                \
  X(destroy_graph_instance, cuGraphExecDestroy, CUgraphExec)                                                  \
  X(launch_graph, cuGraphLaunch, CUgraphExec, CUstream)

#define CHANWISE_DEFINE(NAME, VALUE) inline constexpr int NAME = VALUE;
CHANWISE_CUDA_CONSTANTS(CHANWISE_DEFINE)
#undef CHANWISE_DEFINE

// NOLINTEND(bugprone-macro-parentheses)

using GetVersion = CUresult(int*);
using GetErrorText = CUresult(CUresult, const char**);

}  // namespace chanwise::cuda
