// The card that the emulator stands for.
#pragma once

#include "runtime/gpu.h"

namespace chanwise::testing {

// NOLINTNEXTLINE(bugprone-throwing-static-initialization): so short a name allocates nothing
inline const Gpu h100{.name = "H100",
                      .architecture = 90,
                      .multiprocessors = 132,
                      .shared_bytes_per_block = 227 << 10,
                      .shared_bytes_per_multiprocessor = 228 << 10,
                      .cycles_per_us = 1980,
                      .bytes_per_us = 3.35e6};

}  // namespace chanwise::testing
