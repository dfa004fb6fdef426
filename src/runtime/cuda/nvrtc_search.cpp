// Finds NVRTC. A machine often has several copies, from frameworks' wheels and from toolkits, and not all will do.
#include <algorithm>
#include <optional>
#include <utility>

#include "chanwise/error.h"
#include "runtime/cuda/driver.h"
#include "runtime/cuda/nvrtc.h"
#include "runtime/environment.h"
#include "runtime/library_search.h"
#include "runtime/once_map.h"

namespace chanwise::cuda {
namespace {

constexpr int oldest_architecture = 70;  // the first with __grid_constant__ parameters
constexpr int newest_major = 13;

std::string remedy(int architecture, int usable_major) {
  const std::string install_12 = "Install NVRTC 12: pip install \"chanwise[cuda12]\".";
  if (architecture < 75) return "NVRTC 13 has dropped this card. " + install_12;
  if (usable_major < 13) return "The driver is too old for NVRTC 13. " + install_12;
  return "Install it with pip install \"chanwise[cuda]\", or set CUDA_HOME to a CUDA toolkit.";
}

Nvrtc search(int architecture) {
  if (architecture < oldest_architecture) {
    throw DeviceError("this card (sm_" + std::to_string(architecture) +
                      ") is too old: chanwise needs Volta (sm_70) or newer. Use another card, or the CPU.");
  }
  const int usable_major = newest_usable_major();
  std::string passed_over;
  std::optional<Nvrtc> closest;
  for (const Place& place : library_places({environment("CUDA_HOME"), environment("CUDA_PATH"), "/usr/local/cuda"})) {
    for (int major = usable_major; major >= oldest_nvrtc_major; --major) {
      SharedLibrary library = place.open(place.folder / ("libnvrtc.so." + std::to_string(major)));
      if (!library) continue;
      Nvrtc nvrtc(std::move(library), architecture);
      if (nvrtc.compiles_for() == architecture) return nvrtc;
      passed_over = " (version " + nvrtc.version() + " at " + nvrtc.path().string() + " does not know it)";
      if (nvrtc.compiles_for() > (closest ? closest->compiles_for() : 0)) closest.emplace(std::move(nvrtc));
    }
  }
  if (closest) return std::move(*closest);
  throw CannotCompile("no NVRTC, NVIDIA's run-time compiler, was found for sm_" + std::to_string(architecture) +
                      passed_over + ". " + remedy(architecture, usable_major));
}

}  // namespace

// A driver loads code from any release of its own major version, but from none of the next.
int newest_usable_major() { return std::min(newest_major, driver_major_version().value_or(newest_major)); }

const Nvrtc& nvrtc_for(int architecture) {
  // Never destroyed: that would unload NVRTC under a thread that is still compiling when the process exits.
  static auto& found = *new OnceMap<int, Nvrtc>;
  return found.get(architecture, [&] { return search(architecture); });
}

}  // namespace chanwise::cuda
