// CUDA, as the code in runtime/gpu/ sees it. hip::Platform has the same members.
#pragma once

#include "runtime/cuda/context.h"
#include "runtime/gpu.h"
#include "runtime/launch.h"

namespace chanwise::cuda {

struct Platform {
  using Address = CUdeviceptr;
  struct Function {
    CUkernel handle;
    bool starts_early;  // see `follow_earlier_kernels` in device/ptx.cuh
  };
  using Stream = CUstream;
  using Event = CUevent;
  using Graph = CUgraph;
  using GraphInstance = CUgraphExec;

  static constexpr auto no_capture = CU_STREAM_CAPTURE_STATUS_NONE;
  static constexpr auto relaxed_capture = CU_STREAM_CAPTURE_MODE_RELAXED;
  static constexpr auto thread_local_capture = CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
  static constexpr auto non_blocking_stream = CU_STREAM_NON_BLOCKING;
  static constexpr auto default_event = CU_EVENT_DEFAULT;
  static constexpr auto device_of_pointer = CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL;

  static const Driver& driver() { return cuda::driver(); }

  /// A `Scope` makes a `Card` the thread's current one. An index that names no card is a DeviceError.
  using Card = CUdevice;
  using Scope = ContextScope;
  static Card card(int device) { return device_handle(device); }

  /// What `gpu::own_stream` is in the current context.
  static Stream own_stream();

  static const Gpu& describe(int device);
  /// Whether it allocates in the order of a stream, which some virtual cards do not.
  static bool has_memory_pools(int device);

  /// The launch's kernel, compiled and loaded once. The card must be current.
  static Function load(const Launch& launch, int device);
  static void enqueue(Function function, const Launch& launch, Stream stream, void** arguments);
};

}  // namespace chanwise::cuda
