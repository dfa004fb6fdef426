// The functions of the CUDA driver that chanwise calls.
#pragma once

#include <optional>

#include "runtime/cuda/api.h"
#include "runtime/driver_call.h"

namespace chanwise::cuda {

/// Throws a DeviceError that names the call, the error and, if we know one, the remedy.
[[noreturn]] void fail(const char* call, CUresult result);

struct Driver {
  const SharedLibrary& library;

#define CHANWISE_MEMBER(NAME, SYMBOL, ...) CheckedCall<CUresult(__VA_ARGS__), fail> NAME{library, #SYMBOL};
  CHANWISE_CUDA_CALLS(CHANWISE_MEMBER)
#undef CHANWISE_MEMBER
};

/// The driver, initialised. It is a DeviceError if there is none, if it is too old, or if it finds no card.
const Driver& driver();

/// The newest major version of CUDA that the driver runs, if there is a driver. Does not initialise it.
std::optional<int> driver_major_version();

}  // namespace chanwise::cuda
