// A quantised convolution in the form that planners and kernels work on. Strides are in elements, and 0 on an axis of
// size 1.
#pragma once

#include "device/axis.h"

namespace chanwise::dense_conv::quantized {

struct Strides {
  i64 outer = 0;  // from image to image, or from filter to filter
  i64 channel = 0;
  i64 spatial[2] = {};
};

struct AffineStrides {
  i64 shift = 0;  // from a filter's factor to its shift
  i64 filter = 0;
};

struct Geometry {
  i64 images = 0;
  i64 groups = 0;
  i64 inputs = 0;  // channels of one group, as is the next
  i64 outputs = 0;
  Axis axes[2];
  Strides input;
  Strides weight;
  Strides output;
  Strides residual;
  i64 padding_stride = 0;
  AffineStrides affine;
  AffineStrides rounded_affine;
  AffineStrides output_affine;

  [[nodiscard]] constexpr i64 pixels() const { return images * axes[0].output * axes[1].output; }
  [[nodiscard]] constexpr i64 taps() const { return axes[0].taps * axes[1].taps; }
  /// The terms of one sum.
  [[nodiscard]] constexpr i64 depth() const { return taps() * inputs; }
  [[nodiscard]] constexpr bool is_depthwise() const { return inputs == 1 && outputs == 1; }
};

/// A kernel takes a number apart by these, from the first on. What is left is the image.
struct Places {
  Divisor columns;
  Divisor rows;
};

struct GemmParameters {
  Geometry geometry;
  Divisor column_tiles;  // these vary fastest in a block's number, then the next, then the groups
  Divisor row_tiles;
  Places places;
  int pixels = 0;
  Divisor inputs;  // these vary fastest in the depth, then the next
  Divisor column_taps;
  int depth = 0;
};

struct DirectParameters {
  Geometry geometry;
  Divisor lanes;  // the threads that share a patch
  Places patches;
  int threads = 0;
};

inline constexpr int direct_threads = 128;

}  // namespace chanwise::dense_conv::quantized
