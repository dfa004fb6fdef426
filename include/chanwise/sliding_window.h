// Every window of an image, of any type, with zeros in the padding:
//
//   output[n, c, oh, ow, i, j] = input[n, c, oh*stride - pad_before + i*dilation, ow*stride - pad_before + j*dilation]
//
// The output's strides say how the windows lie in memory. docs/operators/windows.md has the details.
#pragma once

#include "chanwise/tensor.h"
#include "chanwise/window.h"

namespace chanwise {

/// `Plan::run` takes the input, then the output.
struct SlidingWindow {
  /// The transpose, which is also the gradient: each element of `input` becomes the sum of its copies in `output`.
  bool backward = false;
  View input;   ///< (N, C, H, W)
  View output;  ///< (N, C, OH, OW, WH, WW)
  Window window;

  bool operator==(const SlidingWindow&) const = default;
};

/// `size` is (WH, WW), or one number for both.
Dims sliding_window_output_sizes(const Dims& input, const Dims& size, const Window& window);

}  // namespace chanwise
