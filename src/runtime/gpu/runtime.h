// Executes launches on CUDA or HIP. Drivers and compilers are loaded on first use; every failure is a DeviceError.
#pragma once

#include <functional>
#include <vector>

#include "chanwise/device.h"
#include "runtime/gpu.h"
#include "runtime/launch.h"

namespace chanwise::gpu {

/// The number of cards: 0 if there is none, or no driver.
int device_count(Device::Kind kind);

/// CUDA, unless HIP alone has a card, HIP alone is installed, or CHANWISE_PLATFORM asks for it.
Device::Kind usual_platform();

/// The first call for a card with AMD's matrix cores tests them, on this thread's own stream.
const Gpu& describe(Device device);

/// Launches whose kernels are compiled, side by side, and loaded for one card.
class Program {
 public:
  Program(Device device, std::vector<Launch> launches);

  /// Only launches: it does not allocate, format or synchronise.
  void run(const Operands& operands, void* workspace, void* stream) const;

 private:
  std::function<void(const Operands&, void*, void*)> run_;
};

}  // namespace chanwise::gpu
