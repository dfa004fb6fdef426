// The weight gradient of an ordinary convolution whose input went through a scale, a bias and a ReLU:
//
//   t = max(scale[c] * input + bias[c], 0), rounded to the input's type, and 0 in the padding
//   weight[k, c, i, j] = alpha * sum over n, oh, ow of output[n, k, oh, ow] * t[n, c, h, w]
//                        + beta * previous[k, c, i, j]
//
// where h = oh*stride - pad_before + i*dilation and w is alike. t is never stored. docs/operators/fused-wgrad.md has
// the details.
#pragma once

#include <optional>

#include "chanwise/window.h"

namespace chanwise {

/// `Plan::run` takes the views in the order below. Channels last is the fastest layout for all three large ones.
struct FusedWgrad {
  View input;   ///< (N, C, H, W), of a floating-point type.
  View weight;  ///< (K, C, KH, KW), the result. Of the input's type, or float32 if that has 16 bits.
  View output;  ///< (N, K, OH, OW), the gradient of the convolution's output. Of the input's type.
  View scale;   ///< (C), of the input's type, or float32 if that has 16 bits.
  View bias;    ///< The same sizes and type.
  /// Of the weight's sizes and type. If it is absent, the weight's own values count. Neither is read if beta is 0.
  std::optional<View> previous;
  Window window;
  double alpha = 1;
  double beta = 0;

  bool operator==(const FusedWgrad&) const = default;
};

}  // namespace chanwise
