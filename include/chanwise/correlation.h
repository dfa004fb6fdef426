// The correlation, or cost volume, of two images:
//
//   output[n, p, q, oh, ow] = sum over c, i, j of F(first[n, c, h, w], second[n, c, h + shift(p), w + shift(q)])
//
// where h = oh*stride - padding + i*dilation, w is alike, and shift(p) = (p - (patch - 1) / 2) * patch_dilation.
// Both images are zero outside. docs/operators/correlation.md has the details.
#pragma once

#include <cstdint>
#include <optional>

#include "chanwise/tensor.h"

namespace chanwise {

/// F in the formula.
enum class Measure : std::uint8_t {
  product,
  difference,  ///< |a - b|, whose derivative is 0 where they are equal.
};

/// Each list has a value for the height and one for the width, one for both, or none for 1 (0 for the padding).
struct Comparison {
  Dims patch;
  Dims patch_dilation;
  Dims window;  ///< The range of i and j.
  Dims stride;
  Dims dilation;
  Dims padding;  ///< At both ends. A negative one crops the output, but not what a shift can reach.
  Measure measure = Measure::product;
  bool mean = false;  ///< Divides by the number of terms: a group's channels times the window's size.
  /// Each group of consecutive channels has a volume of its own. These follow each other on the output's axis 1.
  std::int64_t groups = 1;
  bool one_sided = false;  ///< Makes shift(p) = -p * patch_dilation, as a stereo pair's disparities are.

  bool operator==(const Comparison&) const = default;
};

/// The forward pass or, with one or both gradients, the backward pass, which reads the output's gradient from `output`.
/// `Plan::run` takes the views in the order below. All have one floating-point type.
struct Correlation {
  View first;   ///< (N, C, H, W)
  View second;  ///< The same sizes.
  View output;  ///< (N, groups * PH, PW, OH, OW)
  std::optional<View> first_gradient;
  std::optional<View> second_gradient;
  Comparison comparison;

  bool operator==(const Correlation&) const = default;
};

Dims correlation_output_sizes(const Dims& input, const Comparison& comparison);

}  // namespace chanwise
