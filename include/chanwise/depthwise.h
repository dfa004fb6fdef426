// Depthwise convolution in one, two or three dimensions, with a channel multiplier M. For filter f = c*M + m:
//
//   output[n, f, o] = bias[f] + sum over k of input[n, c, o*stride - pad_before + k*dilation] * weight[f, 0, k]
//
// docs/depthwise.md has the other forms, the gradients and the accuracy.
#pragma once

#include <cstdint>
#include <optional>

#include "chanwise/epilogue.h"
#include "chanwise/tensor.h"

namespace chanwise {

enum class Pass : std::uint8_t {
  forward,      ///< Writes `output`.
  grad_input,   ///< Reads the output's gradient from `output`, and writes the input's to `input`. Takes no bias.
  grad_weight,  ///< Reads the output's gradient from `output`, and writes those of `weight` and, if given, `bias`.
  /// Both gradients. Reads `input`, `weight` and the output's gradient, and writes `bias` if given. The other two
  /// gradients go to operands of their own, which have the views of `input` and `weight`.
  backward,
};

enum class Mode : std::uint8_t {
  correlation,  ///< The formula above, as in every deep-learning framework.
  convolution,  ///< The filter is mirrored on every axis.
};

/// What a read outside the input gives, shown for two places on each side of the input a b c d.
enum class PaddingMode : std::uint8_t {
  zeros,      ///< 0 0 a b c d 0 0
  reflect,    ///< c b a b c d c b. The padding must be smaller than the input.
  replicate,  ///< a a a b c d d d
  circular,   ///< c d a b c d a b. The padding must be no larger than the input.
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

/// One pass of a depthwise convolution.
/// `Plan::run` takes its operands in the order input, weight, output, bias, residual, and for
/// `Pass::backward` the gradients of the input and the weight.
struct Depthwise {
  Pass pass = Pass::forward;
  View input;                ///< (N, C, I...)
  View weight;               ///< (C*M, 1, K...)
  View output;               ///< (N, C*M, O...)
  std::optional<View> bias;  ///< (C*M), or in the forward pass also the output's sizes
  Window window;
  Mode mode = Mode::correlation;
  PaddingMode padding_mode = PaddingMode::zeros;
  /// If set, input i times tap k is added to output i*stride - pad_before + k*dilation. The output padding follows
  /// from the output's sizes.
  bool transposed = false;
  std::optional<View> residual;  ///< The output's sizes. Forward pass only.
  Epilogue epilogue;             ///< Forward pass only.

  bool operator==(const Depthwise&) const = default;
};

/// The sizes of the output for an input and a weight of these sizes.
Dims depthwise_output_sizes(const Dims& input, const Dims& weight, const Window& window);

/// The same for a transposed convolution. `output_padding` lengthens an axis at its end, by less than the larger of
/// its stride and dilation. It is given like the fields of a Window.
Dims depthwise_transposed_output_sizes(const Dims& input, const Dims& weight, const Window& window,
                                       const Dims& output_padding = {});

/// `window` with the padding that makes each output size ceil(input size / stride). An odd leftover goes at the end.
Window with_same_padding(const Dims& input, const Dims& weight, Window window);

}  // namespace chanwise
