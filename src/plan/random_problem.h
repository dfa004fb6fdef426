// Valid problems of every operator, drawn at random, for `chanwise check --random` and the tests.
#pragma once

#include <cstdint>

#include "chanwise/plan.h"

namespace chanwise {

/// This many problems in a row differ only in their batch and image sizes, so that they share most of their kernels.
inline constexpr std::uint64_t random_family_size = 16;

/// A number always gives the same problem, which is small enough for the float64 reference.
Problem random_problem(std::uint64_t number);

}  // namespace chanwise
