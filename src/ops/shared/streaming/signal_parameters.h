// The operands of a one-dimensional problem, as its kernels see them.
#pragma once

#include "device/types.h"

namespace chanwise::streaming {

/// The strides, in elements, of a tensor (images, channels, steps). That of an axis of size 1 is 0.
struct Signal {
  i64 image = 0;
  i64 channel = 0;
  i64 step = 0;

  [[nodiscard]] constexpr i64 offset(i64 at_image, i64 at_channel, i64 at_step = 0) const {
    return at_image * image + at_channel * channel + at_step * step;
  }
};

/// Where each channel's taps and bias lie, in elements.
struct Filters {
  i64 channel = 0;
  i64 tap = 0;
  i64 first_tap = 0;
  i64 bias = 0;
  bool has_bias = false;

  [[nodiscard]] constexpr i64 offset(i64 at_channel, i64 at_tap) const {
    return first_tap + at_channel * channel + at_tap * tap;
  }
};

}  // namespace chanwise::streaming
