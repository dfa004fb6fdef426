// What a batch norm works out for each channel. With its statistics known, the norm is input * scale + bias:
//
//   scale = gain / sqrt(variance + epsilon),  bias = shift - mean * scale
//
// docs/fused-wgrad.md shows how that makes a whole layer. All operands are dense. The images have a floating-point
// type, and the others the type in which that is summed: float32 or float64.
#pragma once

#include <optional>

#include "chanwise/tensor.h"

namespace chanwise {

/// What only the forward pass has. All are (C).
struct NormParameters {
  View bias;  ///< Written.
  View mean;
  View variance;
  View gain;
  View shift;

  bool operator==(const NormParameters&) const = default;
};

/// What only the backward pass has. All but the last are (C).
struct NormGradients {
  View scale;  ///< Changed in place, into the gain's gradient.
  View bias;   ///< Read. It is the shift's gradient too.
  View slope;  ///< Written, like the next: through the statistics, an input's gradient gains input * slope + offset.
  View offset;
  std::optional<View> input;  ///< If given, that is added to it. It lies like the input.

  bool operator==(const NormGradients&) const = default;
};

/// The forward pass, with `parameters`, or the backward pass, with `gradients`. `Plan::run` takes the three views, then
/// the five parameters, then the gradients.
struct Norm {
  View input;    ///< (N, C, H, W)
  View moments;  ///< (2, C): the means and the inverse deviations. The forward pass writes them and the scales.
  View scale;    ///< (C)
  std::optional<NormParameters> parameters;
  std::optional<NormGradients> gradients;
  double epsilon = 0;

  bool operator==(const Norm&) const = default;
};

}  // namespace chanwise
