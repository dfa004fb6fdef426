// Device memory and timing, for tests, benchmarks, and callers that lend no stream or no allocator.
// Nothing here waits for the whole card, which would spoil a graph that another thread is capturing.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>

#include "chanwise/device.h"

namespace chanwise::gpu {

/// A stream that the driver keeps for this thread. Its work waits for what the default stream was given before, and for
/// no other stream.
void* own_stream(Device device);
void wait_for_own_stream(Device device);

/// Uninitialised bytes on one card, allocated and freed in the order of a stream. If that is being captured, the graph
/// owns them. Without a stream they are there at once, for any. Transfers are complete on return.
class Memory {
 public:
  Memory(Device device, std::size_t bytes, std::optional<void*> stream = std::nullopt);

  /// Null if there are no bytes.
  [[nodiscard]] void* data() const { return data_.get(); }
  void upload(const void* host);
  void download(void* host) const;

 private:
  struct Free {
    Device device;
    std::optional<void*> stream;
    void operator()(void* data) const;
  };

  std::size_t bytes_;
  std::unique_ptr<void, Free> data_;
};

/// The median time per call over a few replays of a graph, so that the host's launch costs do not count.
/// `enqueue` is called `calls` times, and puts one call's work on the stream that is being captured.
double time_us(Device device, int calls, const std::function<void(int call, void* stream)>& enqueue);

/// The card for which this memory was allocated, also if it is managed.
Device device_holding(Device::Kind kind, const void* data);

/// Copies between device addresses. A null stream is the default one of the card that holds `to`.
void copy_async(Device::Kind kind, void* to, const void* from, std::size_t bytes, void* stream);

}  // namespace chanwise::gpu
