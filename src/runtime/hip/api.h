// The part of HIP's interface that chanwise uses, as it is from ROCm 6 on. It is declared here so that building needs
// no ROCm, and tests/python/pretend_hip.cpp holds it against HIP's own header.
#pragma once

#include <cstddef>

namespace chanwise::hip {

// Enumerations pass as int, and handles as pointers.
using Result = int;
using Module = struct OpaqueHipModule*;
using Function = struct OpaqueHipFunction*;
using Stream = struct OpaqueHipStream*;
using Event = struct OpaqueHipEvent*;
using Graph = struct OpaqueHipGraph*;
using GraphInstance = struct OpaqueHipGraphInstance*;

struct alignas(8) Properties {
  char name[256];
  std::byte between[904];
  char architecture[256];  // such as "gfx90a:sramecc+:xnack-"
  std::byte after[56];
};

// NOLINTBEGIN(bugprone-macro-parentheses)

/// X(our name, HIP's name, value)
#define CHANWISE_HIP_CONSTANTS(X)                                                  \
  X(out_of_memory, hipErrorOutOfMemory, 2)                                         \
  X(no_device, hipErrorNoDevice, 100)                                              \
  X(no_code_for_card, hipErrorNoBinaryForGpu, 209)                                 \
  X(clock_khz, hipDeviceAttributeClockRate, 5)                                     \
  X(threads_per_multiprocessor, hipDeviceAttributeMaxThreadsPerMultiProcessor, 57) \
  X(memory_bus_bits, hipDeviceAttributeMemoryBusWidth, 59)                         \
  X(memory_clock_khz, hipDeviceAttributeMemoryClockRate, 60)                       \
  X(multiprocessors, hipDeviceAttributeMultiprocessorCount, 63)                    \
  X(shared_bytes_per_block, hipDeviceAttributeMaxSharedMemoryPerBlock, 74)         \
  X(memory_pools, hipDeviceAttributeMemoryPoolsSupported, 88)                      \
  X(no_capture, hipStreamCaptureStatusNone, 0)                                     \
  X(thread_local_capture, hipStreamCaptureModeThreadLocal, 1)                      \
  X(relaxed_capture, hipStreamCaptureModeRelaxed, 2)                               \
  X(non_blocking_stream, hipStreamNonBlocking, 1)                                  \
  X(default_event, hipEventDefault, 0)                                             \
  X(device_of_pointer, HIP_POINTER_ATTRIBUTE_DEVICE_ORDINAL, 9)

/// X(our name, HIP's symbol, parameters...), of the calls that return a Result.
#define CHANWISE_HIP_CALLS(X)                                                                                   \
  X(count_devices, hipGetDeviceCount, int*)                                                                     \
  X(get_properties, hipGetDevicePropertiesR0600, Properties*, int)                                              \
  X(get_device_attribute, hipDeviceGetAttribute, int*, int, int)                                                \
  X(get_current_device, hipGetDevice, int*)                                                                     \
  X(set_current_device, hipSetDevice, int)                                                                      \
  X(load_module, hipModuleLoadData, Module*, const void*)                                                       \
  X(get_function, hipModuleGetFunction, Function*, Module, const char*)                                         \
  X(launch_kernel, hipModuleLaunchKernel, Function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, \
    unsigned, Stream, void**, void**)                                                                           \
  X(allocate, hipMalloc, void**, std::size_t)                                                                   \
  X(free, hipFree, void*)                                                                                       \
  X(allocate_async, hipMallocAsync, void**, std::size_t, Stream)                                                \
  X(free_async, hipFreeAsync, void*, Stream)                                                                    \
  X(upload_async, hipMemcpyHtoDAsync, void*, const void*, std::size_t, Stream)                                  \
  X(download_async, hipMemcpyDtoHAsync, void*, void*, std::size_t, Stream)                                      \
  X(copy_async, hipMemcpyDtoDAsync, void*, void*, std::size_t, Stream)                                          \
  X(get_pointer_attribute, hipPointerGetAttribute, void*, int, void*)                                           \
  X(create_stream, hipStreamCreateWithFlags, Stream*, unsigned)                                                 \
  X(destroy_stream, hipStreamDestroy, Stream)                                                                   \
  X(wait_for_stream, hipStreamSynchronize, Stream)                                                              \
  X(create_event, hipEventCreateWithFlags, Event*, unsigned)                                                    \
  X(destroy_event, hipEventDestroy, Event)                                                                      \
  X(record_event, hipEventRecord, Event, Stream)                                                                \
  X(get_elapsed_ms, hipEventElapsedTime, float*, Event, Event)                                                  \
  X(swap_capture_mode, hipThreadExchangeStreamCaptureMode, int*)                                                \
  X(get_capture_status, hipStreamIsCapturing, Stream, int*)                                                     \
  X(begin_capture, hipStreamBeginCapture, Stream, int)                                                          \
  X(end_capture, hipStreamEndCapture, Stream, Graph*)                                                           \
  X(destroy_graph, hipGraphDestroy, Graph)                                                                      \
  X(instantiate_graph, hipGraphInstantiateWithFlags, GraphInstance*, Graph, unsigned long long)                 \
  X(destroy_graph_instance, hipGraphExecDestroy, GraphInstance)                                                 \
  X(launch_graph, hipGraphLaunch, GraphInstance, Stream)

#define CHANWISE_DEFINE(NAME, THEIRS, VALUE) inline constexpr int NAME = VALUE;
CHANWISE_HIP_CONSTANTS(CHANWISE_DEFINE)
#undef CHANWISE_DEFINE

// NOLINTEND(bugprone-macro-parentheses)

using GetVersion = Result(int*);
using GetErrorName = const char*(Result);

}  // namespace chanwise::hip
