#include "runtime/hip/platform.h"

#include <cstdint>
#include <string>
#include <utility>

#include "chanwise/error.h"
#include "runtime/gpu/compiler.h"
#include "runtime/once_map.h"
#include "runtime/sources.h"

namespace chanwise::hip {
namespace {

Gpu query(int device) {
  const auto attribute = [&](int which) {
    int value = 0;
    driver().get_device_attribute(&value, which, device);
    return value;
  };
  Properties properties{};
  driver().get_properties(&properties, device);
  // Code for the bare architecture loads whichever way its features are set.
  std::string architecture = properties.architecture;
  architecture = architecture.substr(0, architecture.find(':'));

  // Clocks are given in kilohertz, and memory transfers on both edges of its clock.
  const double transfers_per_us = 2 * (attribute(memory_clock_khz) / 1e3);
  return {
      .name = properties.name,
      .multiprocessors = attribute(multiprocessors),
      .shared_bytes_per_block = attribute(shared_bytes_per_block),
      .shared_bytes_per_multiprocessor = attribute(shared_bytes_per_block),
      .cycles_per_us = attribute(clock_khz) / 1e3,
      .bytes_per_us = transfers_per_us * attribute(memory_bus_bits) / 8,
      .threads_per_multiprocessor = attribute(threads_per_multiprocessor),
      .amd_architecture = std::move(architecture),
  };
}

}  // namespace

int Platform::card(int device) {
  int count = 0;
  driver().count_devices(&count);
  if (device < 0 || device >= count) {
    throw DeviceError("there is no HIP device " + std::to_string(device) + ": this process sees " +
                      std::to_string(count) + ", numbered from 0. Check the index and HIP_VISIBLE_DEVICES.");
  }
  return device;
}

bool Platform::has_memory_pools(int device) {
  int has = 0;
  driver().get_device_attribute(&has, memory_pools, device);
  return has != 0;
}

const Gpu& Platform::describe(int device) {
  static auto& gpus = *new OnceMap<int, Gpu>;
  return gpus.get(device, [&] { return query(card(device)); });
}

Function Platform::load(const Launch& launch, int device) {
  if (std::uint64_t{launch.blocks} * launch.threads > UINT32_MAX) {
    throw DeviceError("this problem needs 2^32 threads or more in one launch, which HIP refuses. Split the batch.");
  }
  // A module belongs to one card. It is never unloaded, as a graph may outlive every plan.
  static auto& kernels = *new OnceMap<std::pair<int, std::string>, Function>;
  const auto make = [&] {
    Module module = nullptr;
    driver().load_module(&module, gpu::code_of(launch.kernel, describe(device)).data());
    Function function = nullptr;
    driver().get_function(&function, module, std::string(launch.kernel.entry).c_str());
    return function;
  };
  return kernels.get({device, identity(launch.kernel)}, make);
}

}  // namespace chanwise::hip
