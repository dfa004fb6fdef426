// What the plan layer and the planners need to know about a correlation.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "chanwise/correlation.h"
#include "core/line.h"
#include "core/view.h"
#include "ops/algorithm.h"
#include "ops/correlation/geometry_parameters.h"

namespace chanwise {

void validate(const Correlation& problem);
std::size_t hash_of(const Correlation& problem);

// These take a valid problem.
std::vector<Operand> operands_of(const Correlation& problem);
std::string line_of(const Correlation& problem);
Work work_of(const Correlation& problem);
std::span<const Algorithm<Correlation>> algorithms_for(const Correlation& problem);

namespace correlation {

inline constexpr Slot first_slot = 0;
inline constexpr Slot second_slot = 1;
inline constexpr Slot output_slot = 2;
inline constexpr Slot first_gradient_slot = 3;
inline constexpr Slot second_gradient_slot = 4;

Correlation parse(Line& line);

/// The displacements take the place of the channels.
View dense_volume(DType dtype, const Dims& sizes, Layout layout);

inline bool is_backward(const Correlation& problem) { return problem.first_gradient || problem.second_gradient; }

/// `pairs` are the lists of a Comparison, in their order.
Comparison comparison_of(std::span<const std::int64_t> pairs, bool difference, bool mean);

/// With two values in every list. Throws if one has the wrong length or a value is out of range.
Comparison expanded(const Comparison& comparison);

Sides sides_of(const Correlation& problem);

/// In the sums of all its results, those in the padding included.
double terms_of(const Correlation& problem);

}  // namespace correlation
}  // namespace chanwise
