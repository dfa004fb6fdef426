// Layer norm over the channels. The mean and the (biased) variance are those of one pixel's channels:
//
//   output[n, c, ...] = (input[n, c, ...] - mean[n, ...]) / sqrt(variance[n, ...] + epsilon) * weight[c] + bias[c]
//
// docs/operators/layer-norm.md has the details.
#pragma once

#include <optional>

#include "chanwise/tensor.h"

namespace chanwise {

/// The forward pass or, with the input's gradient, the backward pass. That reads the output's gradient from `output`,
/// and takes no bias. `Plan::run` takes the views in the order below.
///
/// The input, the output and the parameters may have three floating-point types, of which all or none are float64.
/// A gradient has the type of its operand.
struct LayerNorm {
  View input;                  ///< (N, C, ...)
  std::optional<View> weight;  ///< (C)
  std::optional<View> bias;    ///< (C)
  View output;                 ///< The input's sizes.
  std::optional<View> input_gradient;
  std::optional<View> weight_gradient;
  std::optional<View> bias_gradient;
  double epsilon = 1e-5;

  bool operator==(const LayerNorm&) const = default;
};

}  // namespace chanwise
