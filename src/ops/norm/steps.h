// The kernels of the norm operator. Those with one value for each channel would be twenty launches as a
// framework's own operations, which cost more than a small layer's arithmetic.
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
/// Writes the slopes and the offsets.
Schedule plan_gradients(const Channels& channels, DType dtype);

/// Adds to the images' gradient, reading the images, the slopes and the offsets. The first two are of type `dtype`,
/// and aligned to `alignment` bytes.
Schedule plan_correction(const Matrix& matrix, DType dtype, int alignment);

}  // namespace chanwise::norm
