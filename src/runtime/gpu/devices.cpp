// Counts and describes the cards.
#include "chanwise/error.h"
#include "runtime/environment.h"
#include "runtime/gpu/platforms.h"
#include "runtime/gpu/runtime.h"
#include "runtime/gpu/tools.h"
#include "runtime/hip/matrix_probe.h"
#include "runtime/once_map.h"

namespace chanwise::gpu {

int device_count(Device::Kind kind) {
  try {
    int count = 0;
    on_platform(kind, [&](auto platform) { platform.driver().count_devices(&count); });
    return count;
  } catch (const DeviceError&) {
    return 0;  // Whoever goes on to ask for a card is told why there is none.
  }
}

Device::Kind usual_platform() {
  using Kind = Device::Kind;
  static const Kind usual = [] {
    if (const auto name = environment("CHANWISE_PLATFORM")) {
      if (name != "cuda" && name != "hip") {
        throw DeviceError("CHANWISE_PLATFORM must be cuda or hip, but is '" + *name + "'");
      }
      return name == "hip" ? Kind::hip : Kind::cuda;
    }
    if (device_count(Kind::cuda) > 0 || !hip::driver_major_version()) return Kind::cuda;
    // With no card at all, errors should speak of the driver that is installed.
    return device_count(Kind::hip) > 0 || !cuda::driver_major_version() ? Kind::hip : Kind::cuda;
  }();
  return usual;
}

const Gpu& describe(Device device) {
  if (device.kind != Device::Kind::hip) return cuda::Platform::describe(device.index);
  static auto& gpus = *new OnceMap<int, Gpu>;
  return gpus.get(device.index, [&] {
    return hip::probed(hip::Platform::describe(device.index), [&](const Launch& launch, hip::ProbeVerdicts& verdicts) {
      const Program program(device, {launch});
      Memory memory(device, sizeof verdicts);
      memory.upload(verdicts.data());
      program.run({memory.data()}, nullptr, own_stream(device));
      memory.download(verdicts.data());
    });
  });
}

}  // namespace chanwise::gpu
