// CUDA and HIP have nearly the same calls, so what uses them is written once, for either as `Platform`.
#pragma once

#include "chanwise/device.h"
#include "runtime/cuda/platform.h"
#include "runtime/hip/platform.h"

namespace chanwise::gpu {

/// Calls `use` with the platform of a GPU.
template <class Use>
decltype(auto) on_platform(Device::Kind kind, const Use& use) {
  return kind == Device::Kind::hip ? use(hip::Platform{}) : use(cuda::Platform{});
}

}  // namespace chanwise::gpu
