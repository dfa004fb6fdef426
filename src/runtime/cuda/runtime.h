// The CUDA executor of launches. The driver and NVRTC are loaded on first use; every failure is a DeviceError.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "runtime/gpu.h"
#include "runtime/launch.h"

namespace chanwise::cuda {

/// The number of cards: 0 if there is none, or no driver.
int device_count();

const Gpu& describe(int device);

/// Launches whose kernels are compiled and loaded for one card.
class Program {
 public:
  Program(int device, std::vector<Launch> launches);

  /// Only launches: it does not allocate, format or synchronise.
  void run(const Operands& operands, void* workspace, void* stream) const;

 private:
  struct Loaded;
  std::shared_ptr<const Loaded> loaded_;
};

}  // namespace chanwise::cuda
