// What the streaming kernels share with their planner.
#pragma once

#include "device/arithmetic.h"
#include "ops/correlation/geometry_parameters.h"

namespace chanwise::correlation::streaming {

inline constexpr int threads = 128;
/// A thread's pixels are this many neighbours in a row, which one access moves.
inline constexpr int run = 4;

/// A block takes `threads` runs of one image, for one part of the results' entries or channels.
struct Parameters {
  Sides sides;
  float reciprocal = 1;  // of the geometry's divisor
  Divisor parts;
  Divisor blocks;  // of an image
  Divisor runs;    // of a row
};

}  // namespace chanwise::correlation::streaming
