#include "runtime/hip/driver.h"

#include <dlfcn.h>

#include <string_view>
#include <system_error>
#include <utility>

#include "chanwise/error.h"
#include "runtime/environment.h"
#include "runtime/library_search.h"

namespace chanwise::hip {
namespace {

/// Never closed: device memory may be freed by destructors that run after ours would.
const Found& found_driver() {
  static const auto& found = *new Found(find_library("libamdhip64"));
  return found;
}

const SharedLibrary& driver_library() { return found_driver().library; }

std::string_view remedy(Result result) {
  switch (result) {
    case no_device:
      return " Check that rocminfo lists a card, that this user may open /dev/kfd, and that HIP_VISIBLE_DEVICES does "
             "not hide it.";
    case no_code_for_card:
      return " Check that hipRTC and HIP come from one release of ROCm, and that it supports this card.";
    case out_of_memory:
      return " Free some of the card's memory, such as what a framework's allocator has cached.";
    default:
      return "";
  }
}

Driver start_driver() {
  const std::optional<int> version = driver_major_version();
  if (!version) {
    throw DeviceError("HIP (libamdhip64.so) was not found" + found_driver().obstacle +
                      ". For an AMD card, install ROCm 6 or newer or a ROCm build of PyTorch, or set ROCM_PATH to "
                      "where it is. Arrays on the CPU need neither.");
  }
  if (*version > 0 && *version < 6) {
    throw DeviceError(driver_library().path().string() + " is HIP " + std::to_string(*version) +
                      ", but chanwise needs 6 or newer. Update ROCm.");
  }
  return {driver_library()};
}

}  // namespace

void fail(const char* call, Result result) {
  const char* name = driver_library().function<GetErrorName>("hipGetErrorName")(result);
  const std::string message = std::string(call) + " failed with error " + std::to_string(result) + ", " + name + "." +
                              std::string(remedy(result));
  if (result == out_of_memory) throw OutOfDeviceMemory(message);
  throw DeviceError(message);
}

Found find_library(const std::string& stem) {
  std::string obstacle;
  for (const Place& place : library_places({environment("ROCM_PATH"), "/opt/rocm"})) {
    // Some of PyTorch's wheels have only the bare name, and AMD's have only the numbered one.
    for (const char* suffix : {".so.7", ".so.6", ".so"}) {
      const std::filesystem::path path = place.folder / (stem + suffix);
      if (SharedLibrary library = place.open(path)) return {.library = std::move(library)};
      const char* reason = dlerror();
      if (std::error_code ignored; reason != nullptr && path.has_parent_path() && exists(path, ignored)) {
        obstacle = " (" + std::string(reason) + ")";
      }
    }
  }
  return {.obstacle = std::move(obstacle)};
}

const Driver& driver() {
  static const Driver started = start_driver();
  return started;
}

std::optional<int> driver_major_version() {
  if (!driver_library()) return std::nullopt;
  int version = 0;
  if (driver_library().function<GetVersion>("hipRuntimeGetVersion")(&version) != 0) return std::nullopt;
  return version / 10'000'000;
}

}  // namespace chanwise::hip
