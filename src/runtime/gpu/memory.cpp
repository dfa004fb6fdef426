// Allocation and copies.
#include "chanwise/error.h"
#include "runtime/gpu/platforms.h"
#include "runtime/gpu/tools.h"

namespace chanwise::gpu {
namespace {

template <class Platform>
auto address_of(Platform /*platform*/, const void* data) {
  return reinterpret_cast<typename Platform::Address>(const_cast<void*>(data));
}

/// Calls `use` with the card's platform, while the card is current.
template <class Use>
void on_card(Device device, const Use& use) {
  on_platform(device.kind, [&]<class Platform>(Platform platform) {
    const typename Platform::Scope scope(Platform::card(device.index));
    use(platform);
  });
}

}  // namespace

Memory::Memory(Device device, std::size_t bytes) : bytes_(bytes), data_(nullptr, Free{device}) {
  on_card(device, [&](auto platform) {
    if (bytes == 0) return;  // The driver rejects an empty allocation.
    auto address = address_of(platform, nullptr);
    platform.driver().allocate(&address, bytes);
    data_.reset(reinterpret_cast<void*>(address));
  });
}

void Memory::upload(const void* host) {
  if (!data_) return;
  on_card(data_.get_deleter().device, [&](auto platform) {
    platform.driver().wait_for_card();  // The copy alone would not wait for non-blocking streams.
    platform.driver().upload(address_of(platform, data()), host, bytes_);
    platform.driver().wait_for_card();  // It returns once the bytes are staged, which may be before they arrive.
  });
}

void Memory::download(void* host) const {
  if (!data_) return;
  on_card(data_.get_deleter().device, [&](auto platform) {
    platform.driver().wait_for_card();
    platform.driver().download(host, address_of(platform, data()), bytes_);
  });
}

void Memory::Free::operator()(void* data) const {
  try {
    on_card(device, [&](auto platform) {
      platform.driver().wait_for_card();  // Kernels may still be using it, and freeing does not promise to wait.
      platform.driver().free(address_of(platform, data));
    });
  } catch (const DeviceError&) {  // NOLINT(bugprone-empty-catch)
    // The context is broken or the process is ending, and either way the memory goes with it.
  }
}

void copy_async(Device::Kind kind, void* to, const void* from, std::size_t bytes, void* stream) {
  if (bytes == 0) return;
  Device device{.kind = kind};
  on_platform(kind, [&](auto platform) {
    platform.driver().get_pointer_attribute(&device.index, platform.device_of_pointer, address_of(platform, to));
  });
  on_card(device, [&]<class Platform>(Platform platform) {
    platform.driver().copy_async(address_of(platform, to), address_of(platform, from), bytes,
                                 static_cast<typename Platform::Stream>(stream));
  });
}

}  // namespace chanwise::gpu
