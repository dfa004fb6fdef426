// Kernels for the operators that python/chanwise/torch/_correlation.py declares.
#pragma once

#include <cstdint>
#include <span>

#include "chanwise/correlation.h"

namespace chanwise::torch {

/// `pairs` are the lists of a Comparison, in their order.
Comparison comparison_of(std::span<const std::int64_t> pairs, bool difference, bool mean);

/// For the rest of the process.
void install_correlation_kernels();

}  // namespace chanwise::torch
