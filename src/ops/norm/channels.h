// The steps of a batch norm that have one value for each channel. They are no operator, only the glue between some.
// As a framework's own operations they would be twenty launches, which cost more than a small layer's arithmetic.
//
// Operands are dense, and of the type in which `dtype` is summed unless that is said. Their order is that of the slots.
#pragma once

#include "ops/algorithm.h"
#include "ops/norm/definition.h"

namespace chanwise::norm {

// Each schedule has both a launch and a function for the CPU.

/// Writes the moments, which are all means and then all inverses, the scales and the biases. Reads the means, the
/// variances, the gains and the shifts.
Schedule plan_affine(const Channels& channels, DType dtype);

/// Reads the moments and the scales. Turns the scales' gradients into the gains', and reads those of the biases.
/// Writes the slopes and the offsets, of type `dtype`.
Schedule plan_gradients(const Channels& channels, DType dtype);

}  // namespace chanwise::norm
