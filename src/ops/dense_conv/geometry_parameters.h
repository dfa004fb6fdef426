// A dense convolution in the form that planners and kernels work on. Strides are in elements, and 0 on an axis
// of size 1.
#pragma once

#include "device/axis.h"

namespace chanwise::dense_conv {

struct ImageStrides {
  i64 image = 0;
  i64 group = 0;
  i64 channel = 0;
  i64 spatial[2] = {};
};

struct FilterStrides {
  i64 first_tap = 0;  // its offset: a mirrored filter starts at its last one
  i64 group = 0;
  i64 tile[2] = {};
  i64 input = 0;
  i64 tap[2] = {};
  i64 output = 0;
};

struct Geometry {
  i64 images = 0;
  i64 groups = 0;
  i64 inputs = 0;  // channels of one group, as is the next
  i64 outputs = 0;
  Axis axes[2];
  i64 tiles[2] = {};
  ImageStrides input;
  FilterStrides weight;
  ImageStrides output;
  i64 scale_stride = 0;
  i64 bias_stride = 0;
  double alpha = 1;
  double beta = 0;

  /// The outputs that one tile has along an axis.
  [[nodiscard]] constexpr i64 tile_length(int axis) const { return axes[axis].output / tiles[axis]; }
};

}  // namespace chanwise::dense_conv
