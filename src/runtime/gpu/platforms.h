// CUDA and HIP have nearly the same calls, so what uses them is written once, for either as `Platform`.
#pragma once

#include <type_traits>

#include "chanwise/device.h"
#include "runtime/cuda/platform.h"
#include "runtime/hip/platform.h"

namespace chanwise::gpu {

/// Calls `use` with the platform of a GPU.
template <class Use>
decltype(auto) on_platform(Device::Kind kind, const Use& use) {
  return kind == Device::Kind::hip ? use(hip::Platform{}) : use(cuda::Platform{});
}

/// While any thread captures a graph, the driver refuses calls that a replay might miss, such as allocations and waits,
/// and spoils the capture. Ours are no part of that graph, so this lifts the ban for one thread and one scope.
template <class Platform>
class OutsideCapture {
 public:
  OutsideCapture() { driver_.swap_capture_mode(&mode_); }
  ~OutsideCapture() { driver_.swap_capture_mode.ignoring_failure(&mode_); }

  OutsideCapture(const OutsideCapture&) = delete;
  OutsideCapture& operator=(const OutsideCapture&) = delete;

 private:
  decltype(Platform::driver()) driver_ = Platform::driver();
  std::remove_const_t<decltype(Platform::relaxed_capture)> mode_ = Platform::relaxed_capture;
};

/// Calls `use` with the card's platform, while the card is current and captures go on undisturbed.
template <class Use>
decltype(auto) on_card(Device device, const Use& use) {
  return on_platform(device.kind, [&]<class Platform>(Platform platform) {
    const typename Platform::Scope scope(Platform::card(device.index));
    const OutsideCapture<Platform> outside_capture;
    return use(platform);
  });
}

}  // namespace chanwise::gpu
