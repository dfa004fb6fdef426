#include "python/platform.h"

#include <atomic>

#include "chanwise/error.h"
#include "runtime/gpu/runtime.h"

namespace chanwise::python {
namespace {

constexpr Device::Kind unclaimed = Device::Kind::cpu;
std::atomic<Device::Kind> claimed = unclaimed;

}  // namespace

Device::Kind gpu_platform() { return claimed != unclaimed ? claimed.load() : gpu::usual_platform(); }

void claim_platform(Device::Kind kind) {
  Device::Kind earlier = unclaimed;
  if (!claimed.compare_exchange_strong(earlier, kind) && earlier != kind) {
    throw InvalidArgument("chanwise cannot serve both NVIDIA and AMD cards in one Python process: use one for each");
  }
}

}  // namespace chanwise::python
