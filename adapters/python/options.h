// The options that every call from Python shares, whichever framework or thread makes it.
#pragma once

#include <atomic>

#include "chanwise/plan.h"
#include "runtime/environment.h"

namespace chanwise::python {

inline std::atomic<bool>& batch_invariant() {
  static std::atomic<bool> is_on = is_switched_on("CHANWISE_BATCH_INVARIANT");
  return is_on;
}

inline Options options_with(bool allow_split) {
  return {.batch_invariant = batch_invariant(), .allow_split = allow_split};
}

}  // namespace chanwise::python
