// How the gather kernels divide their work. A plain dimension of the problem numbers its planes. All planes are moved
// alike, so a thread works its offsets out once, for a place in the plane, and then takes that place in several planes.
#pragma once

#include "ops/gather/dimension_parameters.h"

namespace chanwise::gather {

inline constexpr int gather_threads = 256;
inline constexpr int most_digits = 8;
inline constexpr int owner_bits = 3;

/// An axis of the tensor that is written.
struct Digit {
  i64 size = 1;
  Divisor divisor;  // the same, unless indices are wide
  i64 stride = 0;
  i64 weight = 1;  // how far a step along it moves in its dimension
};

struct GatherArguments {
  Dimension dimensions[most_digits];  // all but the planes'
  Digit digits[most_digits];          // the fastest first
  Digit places;                       // the threads that one plane takes
  Dimension planes;
  u32 fill[4] = {};  // repeated
};

}  // namespace chanwise::gather
