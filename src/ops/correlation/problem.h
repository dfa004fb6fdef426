// What the plan layer and the planners need to know about a correlation.
#pragma once

#include <array>
#include <span>

#include "chanwise/correlation.h"
#include "core/line.h"
#include "ops/correlation/geometry_parameters.h"
#include "ops/operator.h"

namespace chanwise {

void validate(const Correlation& problem);

// These take a valid problem.
Work work_of(const Correlation& problem);
std::span<const Algorithm<Correlation>> algorithms_for(const Correlation& problem);

namespace correlation {

inline bool is_backward(const Correlation& problem) { return problem.first_gradient || problem.second_gradient; }
inline bool is_forward(const Correlation& problem) { return !is_backward(problem); }

inline constexpr auto roles = std::to_array<Role<Correlation>>({
    {"first", field<&Correlation::first>, {.batch = true}},
    {"second", field<&Correlation::second>, {.batch = true}},
    {"output", field<&Correlation::output>, {.batch = true}, is_forward},
    {"grad_first", field<&Correlation::first_gradient>, {.batch = true}, always},
    {"grad_second", field<&Correlation::second_gradient>, {.batch = true}, always},
});
inline constexpr Slot first_slot = slot_of(roles, "first");
inline constexpr Slot second_slot = slot_of(roles, "second");
inline constexpr Slot output_slot = slot_of(roles, "output");
inline constexpr Slot first_gradient_slot = slot_of(roles, "grad_first");
inline constexpr Slot second_gradient_slot = slot_of(roles, "grad_second");

/// With two values in every list. Throws if one has the wrong length or a value is out of range.
Comparison expanded(const Comparison& comparison);

Sides sides_of(const Correlation& problem);

/// In the sums of all its results, those in the padding included.
double terms_of(const Correlation& problem);

}  // namespace correlation
}  // namespace chanwise
