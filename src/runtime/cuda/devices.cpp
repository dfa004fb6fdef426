// Describes the cards. That creates no context, which would take hundreds of megabytes on the card.
#include <array>

#include "chanwise/error.h"
#include "runtime/cards.h"
#include "runtime/cuda/platform.h"
#include "runtime/once_map.h"

namespace chanwise::cuda {
namespace {

Gpu query(CUdevice device) {
  const auto attribute = [&](int which) {
    int value = 0;
    driver().get_device_attribute(&value, which, device);
    return value;
  };
  std::array<char, 256> name{};
  driver().get_device_name(name.data(), name.size() - 1, device);

  // Clocks are given in kilohertz, and memory transfers on both edges of its clock.
  const double transfers_per_us = 2 * (attribute(CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE) / 1e3);
  return {
      .name = name.data(),
      .architecture = 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                      attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
      .multiprocessors = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
      .shared_bytes_per_block = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
      .shared_bytes_per_multiprocessor = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR),
      .cycles_per_us = attribute(CU_DEVICE_ATTRIBUTE_CLOCK_RATE) / 1e3,
      .bytes_per_us = transfers_per_us * attribute(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH) / 8,
      .threads_per_multiprocessor = attribute(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR),
  };
}

// The other card's instructions and limits, on this one's multiprocessors.
Gpu imitating(const Gpu& real, Gpu other) {
  if (other.architecture >= real.architecture || other.shared_bytes_per_block > real.shared_bytes_per_block) {
    throw DeviceError("CHANWISE_IMITATE needs an older card than " + real.name + ", with no more shared memory");
  }
  other.name = real.name + " as " + other.name;
  other.multiprocessors = real.multiprocessors;
  other.cycles_per_us = real.cycles_per_us;
  other.bytes_per_us = real.bytes_per_us;
  return other;
}

}  // namespace

bool Platform::has_memory_pools(int device) {
  int has = 0;
  driver().get_device_attribute(&has, CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED, device_handle(device));
  return has != 0;
}

const Gpu& Platform::describe(int device) {
  static auto& gpus = *new OnceMap<int, Gpu>;
  return gpus.get(device, [&] {
    const Gpu real = query(device_handle(device));
    return imitated_card() != nullptr ? imitating(real, *imitated_card()) : real;
  });
}

}  // namespace chanwise::cuda
