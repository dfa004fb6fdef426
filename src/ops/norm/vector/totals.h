// What the CPU does for each channel between its passes over the images, in float64.
#pragma once

#include <span>
#include <vector>

#include "ops/norm/problem.h"

namespace chanwise::norm {

// Parts are laid out as the operand of that name is.
std::vector<double> given_parts(const Norm& problem, const Operands& operands);

/// Writes the moments, and updates the running statistics.
void finish_statistics(const Side& side, std::span<const double> parts, const Operands& operands);

/// Writes the correction, and the gradients of the weight and the bias.
void finish_sums(const Side& side, std::span<const double> parts, const Operands& operands);

}  // namespace chanwise::norm
