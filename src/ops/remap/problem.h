// Padding and sliding windows are one operator: each output is a copy of one input, or a constant. In the backward
// pass each input is the sum of its copies.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "chanwise/pad.h"
#include "chanwise/sliding_window.h"
#include "core/line.h"
#include "core/view.h"
#include "ops/algorithm.h"
#include "ops/remap/dimension_parameters.h"

namespace chanwise {

void validate(const Pad& problem);
void validate(const SlidingWindow& problem);
std::size_t hash_of(const Pad& problem);
std::size_t hash_of(const SlidingWindow& problem);

// These take a valid problem.
std::vector<Operand> operands_of(const Pad& problem);
std::vector<Operand> operands_of(const SlidingWindow& problem);
std::string line_of(const Pad& problem);
std::string line_of(const SlidingWindow& problem);
Work work_of(const Pad& problem);
Work work_of(const SlidingWindow& problem);
std::span<const Algorithm<Pad>> algorithms_for(const Pad& problem);
std::span<const Algorithm<SlidingWindow>> algorithms_for(const SlidingWindow& problem);

namespace remap {

inline constexpr Slot input_slot = 0;
inline constexpr Slot output_slot = 1;

inline constexpr std::array<std::string_view, 4> mode_names{"constant", "reflect", "replicate", "circular"};

/// Which axes of a sliding window's output vary faster.
enum class Innermost : std::uint8_t { window, positions };

/// With the channels last, they vary fastest of all.
View dense_windows(DType dtype, const Dims& sizes, Layout layout, Innermost innermost);

Pad parse_pad(Line& line);
SlidingWindow parse_sliding_window(Line& line);

/// Either problem, in the form that planners work on.
struct Remap {
  DType dtype;
  bool backward;
  std::vector<Dimension> dimensions;
  u64 fill = 0;  // the constant, in the lowest bits
  Slot input = input_slot;
  Slot output = output_slot;
  int input_alignment;
  int output_alignment;

  [[nodiscard]] i64 inputs() const;
  [[nodiscard]] i64 outputs() const;
  [[nodiscard]] double bytes() const { return static_cast<double>(inputs() + outputs()) * size_of(dtype); }
};

Remap remap_of(const Pad& problem);
Remap remap_of(const SlidingWindow& problem);

/// The same work with as few dimensions as can be, those of the largest input stride first, and without sums where
/// no input has two copies.
Remap simplified(Remap remap);

}  // namespace remap
}  // namespace chanwise
