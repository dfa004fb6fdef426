// Allocation, copies and waits.
#include "chanwise/error.h"
#include "runtime/gpu/platforms.h"
#include "runtime/gpu/tools.h"

namespace chanwise::gpu {
namespace {

template <class Platform>
auto address_of(Platform /*platform*/, const void* data) {
  return reinterpret_cast<typename Platform::Address>(const_cast<void*>(data));
}

template <class Platform>
auto stream_of(Platform /*platform*/, std::optional<void*> stream = std::nullopt) {
  return stream ? static_cast<typename Platform::Stream>(*stream) : Platform::own_stream();
}

}  // namespace

void* own_stream(Device device) {
  return on_card(device, [](auto platform) -> void* { return stream_of(platform); });
}

void wait_for_own_stream(Device device) {
  on_card(device, [](auto platform) { platform.driver().wait_for_stream(stream_of(platform)); });
}

Memory::Memory(Device device, std::size_t bytes, std::optional<void*> stream)
    : bytes_(bytes), data_(nullptr, Free{device, stream}) {
  on_card(device, [&](auto platform) {
    if (bytes == 0) return;  // The driver rejects an empty allocation.
    auto address = address_of(platform, nullptr);
    if (platform.has_memory_pools(device.index)) {
      platform.driver().allocate_async(&address, bytes, stream_of(platform, stream));
    } else {
      platform.driver().allocate(&address, bytes);
    }
    data_.reset(reinterpret_cast<void*>(address));
    if (!stream) platform.driver().wait_for_stream(stream_of(platform));
  });
}

void Memory::upload(const void* host) {
  if (!data_) return;
  on_card(data_.get_deleter().device, [&](auto platform) {
    platform.driver().upload_async(address_of(platform, data()), host, bytes_, stream_of(platform));
    platform.driver().wait_for_stream(stream_of(platform));
  });
}

void Memory::download(void* host) const {
  if (!data_) return;
  on_card(data_.get_deleter().device, [&](auto platform) {
    platform.driver().download_async(host, address_of(platform, data()), bytes_, stream_of(platform));
    platform.driver().wait_for_stream(stream_of(platform));
  });
}

void Memory::Free::operator()(void* data) const {
  try {
    on_card(device, [&](auto platform) {
      const auto& driver = platform.driver();
      if (platform.has_memory_pools(device.index)) {
        driver.free_async(address_of(platform, data), stream_of(platform, stream));
        if (!stream) driver.wait_for_stream(stream_of(platform));  // at which the pool gives it back
      } else {
        auto capture = platform.no_capture;
        driver.get_capture_status(stream_of(platform, stream), &capture);
        if (capture != platform.no_capture) return;  // The graph may refer to it for good.
        driver.wait_for_stream(stream_of(platform, stream));
        driver.free(address_of(platform, data));
      }
    });
  } catch (const DeviceError&) {  // NOLINT(bugprone-empty-catch)
    // The context is broken or the process is ending, and either way the memory goes with it.
  }
}

Device device_holding(Device::Kind kind, const void* data) {
  Device device{.kind = kind};
  on_platform(kind, [&](auto platform) {
    platform.driver().get_pointer_attribute(&device.index, platform.device_of_pointer, address_of(platform, data));
  });
  return device;
}

void copy_async(Device::Kind kind, void* to, const void* from, std::size_t bytes, void* stream) {
  if (bytes == 0) return;
  on_card(device_holding(kind, to), [&](auto platform) {
    platform.driver().copy_async(address_of(platform, to), address_of(platform, from), bytes,
                                 stream_of(platform, stream));
  });
}

}  // namespace chanwise::gpu
