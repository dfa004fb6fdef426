// HIP's runtime library, which stands where CUDA has its driver.
#pragma once

#include <optional>
#include <string>

#include "runtime/driver_call.h"
#include "runtime/hip/api.h"

namespace chanwise::hip {

/// Throws a DeviceError that names the call, the error and, if we know one, the remedy.
[[noreturn]] void fail(const char* call, Result result);

struct Driver {
  const SharedLibrary& library;

#define CHANWISE_MEMBER(NAME, SYMBOL, ...) CheckedCall<Result(__VA_ARGS__), fail> NAME{library, #SYMBOL};
  CHANWISE_HIP_CALLS(CHANWISE_MEMBER)
#undef CHANWISE_MEMBER
};

struct Found {
  SharedLibrary library;
  std::string obstacle;  // if there is none: why a copy could not be loaded, in brackets, or else empty
};

/// The first copy of one of ROCm's libraries, such as "libhiprtc", in the order that docs/deploy/runtime.md gives.
Found find_library(const std::string& stem);

/// It is a DeviceError if there is none, or if it is too old.
const Driver& driver();

/// HIP's major version, if it is installed. HIP reports 0 while it has no card.
std::optional<int> driver_major_version();

}  // namespace chanwise::hip
