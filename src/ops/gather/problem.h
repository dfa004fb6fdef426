// Padding and sliding windows are one operator: each output is a copy of one input, or a constant. In the backward
// pass each input is the sum of its copies.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "chanwise/pad.h"
#include "chanwise/sliding_window.h"
#include "core/line.h"
#include "ops/gather/dimension_parameters.h"
#include "ops/operator.h"

namespace chanwise {

void validate(const Pad& problem);
void validate(const SlidingWindow& problem);

// These take a valid problem.
Work work_of(const Pad& problem);
Work work_of(const SlidingWindow& problem);
std::span<const Algorithm<Pad>> algorithms_for(const Pad& problem);
std::span<const Algorithm<SlidingWindow>> algorithms_for(const SlidingWindow& problem);

namespace gather {

template <class Kind>
inline constexpr auto roles = std::to_array<Role<Kind>>({
    {"input",
     field<&Kind::input>,
     {.batch = true, .channel = true},
     [](const Kind& problem) { return problem.backward; }},
    {"output",
     field<&Kind::output>,
     {.batch = true, .channel = true},
     [](const Kind& problem) { return !problem.backward; }},
});
inline constexpr Slot input_slot = slot_of(roles<Pad>, "input");
inline constexpr Slot output_slot = slot_of(roles<Pad>, "output");

/// Either problem, in the form that planners work on.
struct Gather {
  DType dtype;
  DType output_dtype;  // differs only in the backward pass of a step that another operator plans for a GPU
  bool backward;
  std::vector<Dimension> dimensions;
  u64 fill = 0;  // the constant, in the lowest bits
  Slot input = input_slot;
  Slot output = output_slot;
  int input_alignment;
  int output_alignment;

  [[nodiscard]] i64 inputs() const;
  [[nodiscard]] i64 outputs() const;
  [[nodiscard]] double bytes() const {
    return static_cast<double>(inputs()) * size_of(dtype) + static_cast<double>(outputs()) * size_of(output_dtype);
  }
};

Gather gather_of(const Pad& problem);
/// A step that another operator plans may have any number of spatial axes and of windows, and forward
/// negative padding.
Gather gather_of(const SlidingWindow& problem);

/// The same work with as few dimensions as can be, those of the largest input stride first, and without sums where
/// no input has two copies.
Gather simplified(Gather gather);

}  // namespace gather
}  // namespace chanwise
