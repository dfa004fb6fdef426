// What a batch norm works out for each channel, between its passes over the images. Both back ends run this.
#pragma once

#include "device/types.h"

namespace chanwise::norm {

struct Channels {
  i64 count = 0;
  double epsilon = 0;
  double values = 0;  // that a channel's statistics come from
};

/// Dense images as a matrix whose rows are alike in their channels: images or, with the channels last, pixels.
struct Matrix {
  i64 rows = 0;
  i64 columns = 0;
  i64 run = 1;  // of columns that share a channel
};

inline constexpr int thread_rows = 4;

/// The norm is value * scale + bias.
template <class Sum>
struct Affine {
  Sum mean, inverse, scale, bias;

  /// `inverse` is that of the standard deviation.
  static constexpr Affine of(Sum mean, Sum inverse, Sum gain, Sum shift) {
    return {mean, inverse, gain * inverse, shift - mean * (gain * inverse)};
  }
};

/// Each value has moved the statistics too, which adds value * slope + offset to its gradient.
template <class Sum>
struct Gradients {
  Sum gain, slope, offset;

  /// From the gradients of the scale and the bias.
  static constexpr Gradients of(const Channels& channels, const Affine<Sum>& affine, Sum of_scale, Sum of_bias) {
    const Sum gain = (of_scale - affine.mean * of_bias) * affine.inverse;
    const Sum share = -affine.scale / static_cast<Sum>(channels.values);
    const Sum slope = share * affine.inverse * gain;
    return {gain, slope, share * of_bias - slope * affine.mean};
  }
};

}  // namespace chanwise::norm
