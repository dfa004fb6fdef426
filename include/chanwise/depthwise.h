// Depthwise convolution in one, two or three dimensions, with a channel multiplier M:
//
//   output[n, c*M + m, o] = bias[c*M + m] + sum over k of input[n, c, o*stride - pad_before + k*dilation] * weight[c*M
//   + m, 0, k]
//
// Reads outside the input give zero. docs/depthwise.md has the gradients and the accuracy.
#pragma once

#include <cstdint>
#include <optional>

#include "chanwise/tensor.h"

namespace chanwise {

enum class Pass : std::uint8_t {
  forward,      ///< Writes `output`.
  grad_input,   ///< Reads the output's gradient from `output`, and writes the input's to `input`. Takes no bias.
  grad_weight,  ///< Reads the output's gradient from `output`, and writes those of `weight` and, if given, `bias`.
};

enum class Mode : std::uint8_t {
  correlation,  ///< The formula above, as in every deep-learning framework.
  convolution,  ///< The filter is mirrored on every axis.
};

/// The options of a sliding window. Each holds one value per spatial axis, one value for all axes, or none for the
/// default: stride and dilation 1, and no padding.
struct Window {
  Dims stride;
  Dims dilation;
  Dims pad_before;
  Dims pad_after;

  bool operator==(const Window&) const = default;
};

/// One pass of a depthwise convolution. `Plan::run` takes its operands in the order input, weight, output, bias.
struct Depthwise {
  Pass pass = Pass::forward;
  View input;                ///< (N, C, I...)
  View weight;               ///< (C*M, 1, K...)
  View output;               ///< (N, C*M, O...)
  std::optional<View> bias;  ///< (C*M)
  Window window;
  Mode mode = Mode::correlation;

  bool operator==(const Depthwise&) const = default;
};

/// The sizes of the output for an input and a weight of these sizes.
Dims depthwise_output_sizes(const Dims& input, const Dims& weight, const Window& window);

/// `window` with the padding that makes each output size ceil(input size / stride). An odd leftover goes at the end.
Window with_same_padding(const Dims& input, const Dims& weight, Window window);

}  // namespace chanwise
