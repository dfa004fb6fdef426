#include "runtime/cuda/driver.h"

#include <string>
#include <string_view>

#include "chanwise/error.h"

namespace chanwise::cuda {
namespace {

/// Never closed: device memory may be freed by destructors that run after ours would.
const SharedLibrary& driver_library() {
  static const auto& library = *new SharedLibrary(SharedLibrary::load("libcuda.so.1"));
  return library;
}

std::string_view remedy(CUresult result) {
  switch (result) {
    case CUDA_ERROR_NO_DEVICE:
      return " Check that nvidia-smi lists a card, and that CUDA_VISIBLE_DEVICES does not hide it.";
    case CUDA_ERROR_NOT_INITIALIZED:
      return " CUDA does not survive a fork: if this process is a forked one, start it with the spawn method instead.";
    case CUDA_ERROR_SYSTEM_DRIVER_MISMATCH:
      return " The driver's library and kernel module differ, as they do after an update: restart the machine.";
    case CUDA_ERROR_OUT_OF_MEMORY:
      return " Free some of the card's memory, such as what a framework's allocator has cached.";
    default:
      return "";
  }
}

Driver start_driver() {
  const std::optional<int> version = driver_major_version();
  if (!version) {
    throw DeviceError(
        "no NVIDIA driver was found (libcuda.so.1). Install the driver, release 525 or newer; in a container, also "
        "pass the card in (docker run --gpus all). Arrays on the CPU need no driver.");
  }
  if (*version < 12) {
    throw DeviceError("the NVIDIA driver is for CUDA " + std::to_string(*version) +
                      ", but chanwise needs CUDA 12 or newer. Update the driver to release 525 or newer.");
  }
  const Driver started{driver_library()};
  started.init(0);
  return started;
}

}  // namespace

void fail(const char* call, CUresult result) {
  // Both calls give null for a code that they do not know.
  const char* name = nullptr;
  const char* description = nullptr;
  driver_library().function<GetErrorText>("cuGetErrorName")(result, &name);
  driver_library().function<GetErrorText>("cuGetErrorString")(result, &description);
  std::string message = std::string(call) + " failed with error " + std::to_string(result);
  if (name != nullptr && description != nullptr) message += std::string(", ") + name + ": " + description;
  message.append(".").append(remedy(result));
  if (result == CUDA_ERROR_OUT_OF_MEMORY) throw OutOfDeviceMemory(message);
  throw DeviceError(message);
}

const Driver& driver() {
  static const Driver started = start_driver();
  return started;
}

std::optional<int> driver_major_version() {
  if (!driver_library()) return std::nullopt;
  // The stub that toolkits ship for linking fails here, and so counts as no driver.
  int version = 0;
  const auto get_version = driver_library().function<GetVersion>("cuDriverGetVersion");
  if (get_version(&version) != CUDA_SUCCESS) return std::nullopt;
  return version / 1000;
}

}  // namespace chanwise::cuda
