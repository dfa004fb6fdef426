// Turns a Kernel into machine code with NVRTC. Needs neither a GPU nor a driver.
#pragma once

#include <string>
#include <string_view>

#include "chanwise/error.h"
#include "runtime/kernel_cache.h"
#include "runtime/launch.h"

namespace chanwise::cuda {

/// There is no NVRTC for the card, or CHANWISE_NO_COMPILE forbids its use.
class CannotCompile : public DeviceError {
 public:
  using DeviceError::DeviceError;
};

/// Adds a place to look for NVRTC, ahead of the loader's path. It need not exist, and is not touched until a kernel is
/// needed.
void add_nvrtc_folder(std::string folder);

struct Compiled {
  std::string cubin;
  int registers = 0;        // per thread
  int stack_bytes = 0;      // per thread
  int spill_bytes = 0;      // stores and loads together
  bool serialises = false;  // whether asynchronous matrix products were made to wait for each other
  double seconds = 0;
};

/// Compiles for `architecture` (90 for sm_90), without the disk cache.
Compiled compile(const Kernel& kernel, int architecture);

/// The same for a text that is not embedded, though it may include embedded files.
Compiled compile_source(const std::string& source, std::string_view entry, int architecture);

/// The cubin from the disk cache, or else compiled and stored there. A precompiled one needs no NVRTC.
std::string cached_cubin(const Kernel& kernel, int architecture, KernelCache& cache = user_kernel_cache());

/// Stores the cubin so that it is found without NVRTC, and returns whether it is new. A failing disk is an error.
bool precompile(const Kernel& kernel, int architecture, KernelCache& cache);

}  // namespace chanwise::cuda
