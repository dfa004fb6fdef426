// One spatial axis of a sliding window: output o and tap k meet input (o * stride - pad + k * dilation) / spread,
// where that is a whole number.
#pragma once

#include "device/padding.h"
#include "device/types.h"

namespace chanwise {

struct Axis {
  i64 input = 1;
  i64 output = 1;
  i64 taps = 1;
  i64 stride = 1;
  i64 dilation = 1;
  i64 pad = 0;     // before the input; that after it is implied by `output`
  i64 spread = 1;  // the forward pass's stride, in an input gradient
  Outside outside = Outside::zeros;
};

}  // namespace chanwise
