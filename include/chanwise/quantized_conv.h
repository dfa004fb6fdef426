// A layer of an int8 network: a convolution with any groups, from int8 or floats to int8 or floats. For filter f:
//
//   v = affine(sum over c, i, j of input[n, g*C + c, h, w] * weight[f, c, i, j])
//   v = rounded_affine(v rounded to int8)          if there is one
//   output[n, f, oh, ow] = output_affine(activation(v + residual[n, f, oh, ow]))
//
// where g is the filter's group, h = oh*stride - pad_before + i*dilation, and w is alike. Int8 products are summed
// exactly, and all else is float32. Rounding to int8 is to nearest even, and saturates.
// docs/operators/quantized-conv.md has the details.
#pragma once

#include <optional>

#include "chanwise/epilogue.h"
#include "chanwise/window.h"

namespace chanwise {

/// `Plan::run` takes the views in the order below. Channels last is the fastest layout for all four large ones.
struct QuantizedConv {
  View input;   ///< (N, G*C, H, W), of int8, float16, bfloat16 or float32.
  View weight;  ///< (G*O, C, KH, KW), of the input's type.
  View output;  ///< (N, G*O, OH, OW), of any of those types. Or int32, for the bare sums of an int8 input.
  std::optional<View> residual;  ///< The output's sizes, and one of the three floating-point types.
  /// (G*C), of the input's type. What `PaddingMode::zeros` pads each channel with, such as its zero point.
  std::optional<View> padding_values;
  /// Each is (2, G*O), of float32, and takes v to v * [0, f] + [1, f].
  std::optional<View> affine, rounded_affine, output_affine;
  Window window;
  PaddingMode padding_mode = PaddingMode::zeros;
  Activation activation = Activation::identity;

  bool operator==(const QuantizedConv&) const = default;
};

}  // namespace chanwise
