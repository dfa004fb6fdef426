// Depthwise convolution in one, two or three dimensions, with a channel multiplier M. For filter f = c*M + m:
//
//   output[n, f, o] = bias[f] + sum over k of input[n, c, o*stride - pad_before + k*dilation] * weight[f, 0, k]
//
// docs/operators/depthwise.md has the other forms and the gradients, and docs/limits.md the accuracy.
#pragma once

#include <cstdint>
#include <optional>

#include "chanwise/epilogue.h"
#include "chanwise/tensor.h"
#include "chanwise/window.h"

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

/// A label for each pixel, which all channels share. A tap counts only where its input has the label of its output.
/// Both are int32 or both uint8. It needs two spatial axes, stride 1 and zero padding, and is not transposed.
struct Regions {
  View input;   ///< (N, I...)
  View output;  ///< (N, O...)

  bool operator==(const Regions&) const = default;
};

/// What the integers of an int8 problem stand for: real value = integer * scale. Each must be finite and positive.
///
/// Such a problem is a forward pass with an int8 input, weight and residual, and an int32 bias for each channel. An
/// int32 output is sum + bias. An int8 output is that times the input's and the weight's scale, plus the residual's
/// real value, through the activation, divided by `output_scale`, rounded to nearest even and saturated.
struct Quantization {
  double input_scale = 1;
  double weight_scale = 1;
  double residual_scale = 1;
  double output_scale = 1;
  std::optional<View> weight_scales;  ///< (C*M), float32. Each filter's scale is its own times `weight_scale`.

  bool operator==(const Quantization&) const = default;
};

/// One pass of a depthwise convolution.
/// `Plan::run` takes its operands in the order input, weight, output, bias, residual; for
/// `Pass::backward` the gradients of the input and the weight; the labels of the input and the output; and
/// `weight_scales`.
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
  std::optional<Regions> regions;
  Quantization quantization;  ///< Only with an int8 output.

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
