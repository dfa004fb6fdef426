// Device memory and timing, for tests, benchmarks and arrays that no framework owns.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>

#include "chanwise/device.h"

namespace chanwise::gpu {

/// Uninitialised bytes on one card. Transfers first wait for all work on the card, and are complete on return.
class Memory {
 public:
  Memory(Device device, std::size_t bytes);

  /// Null if there are no bytes.
  [[nodiscard]] void* data() const { return data_.get(); }
  void upload(const void* host);
  void download(void* host) const;

 private:
  struct Free {
    Device device;
    void operator()(void* data) const;
  };

  std::size_t bytes_;
  std::unique_ptr<void, Free> data_;
};

/// The median time per call over a few replays of a graph, so that the host's launch costs do not count.
/// `enqueue` is called `calls` times, and puts one call's work on the stream that is being captured.
double time_us(Device device, int calls, const std::function<void(int call, void* stream)>& enqueue);

/// Copies between device addresses. A null stream is the default one of the card that holds `to`.
void copy_async(Device::Kind kind, void* to, const void* from, std::size_t bytes, void* stream);

}  // namespace chanwise::gpu
