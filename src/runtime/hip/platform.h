// HIP, as the code in runtime/gpu/ sees it. cuda::Platform documents the members.
#pragma once

#include "runtime/gpu.h"
#include "runtime/hip/driver.h"
#include "runtime/launch.h"

namespace chanwise::hip {

/// Makes a card current for a scope.
class DeviceScope {
 public:
  explicit DeviceScope(int device) {
    driver_.get_current_device(&previous_);
    switched_ = previous_ != device;
    if (switched_) driver_.set_current_device(device);
  }

  ~DeviceScope() {
    if (switched_) driver_.set_current_device.ignoring_failure(previous_);
  }

  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  const Driver& driver_ = driver();
  int previous_ = 0;
  bool switched_ = false;
};

struct Platform {
  using Address = void*;
  using Function = hip::Function;
  using Stream = hip::Stream;
  using Event = hip::Event;
  using Graph = hip::Graph;
  using GraphInstance = hip::GraphInstance;

  static constexpr int no_capture = hip::no_capture;
  static constexpr int relaxed_capture = hip::relaxed_capture;
  static constexpr int thread_local_capture = hip::thread_local_capture;
  static constexpr int non_blocking_stream = hip::non_blocking_stream;
  static constexpr int default_event = hip::default_event;
  static constexpr int device_of_pointer = hip::device_of_pointer;

  static const Driver& driver() { return hip::driver(); }

  using Card = int;
  using Scope = DeviceScope;
  static Card card(int device);

  static Stream own_stream() { return reinterpret_cast<Stream>(2); }  // hipStreamPerThread

  static const Gpu& describe(int device);
  static bool has_memory_pools(int device);
  static Function load(const Launch& launch, int device);
  static void enqueue(Function function, const Launch& launch, Stream stream, void** arguments) {
    driver().launch_kernel(function, launch.blocks, 1, 1, launch.threads, 1, 1, launch.shared_bytes, stream, arguments,
                           nullptr);
  }
};

}  // namespace chanwise::hip
