// A depthwise problem in the one form that planners and kernels work on: three spatial axes, of which a problem of
// lower rank leaves the first at size 1, and a filter that true convolution has mirrored by its strides.
#pragma once

#include "device/axis.h"
#include "device/epilogue.h"
#include "ops/shared/partial_sums_parameters.h"

namespace chanwise::depthwise {

/// In elements. That of an axis of size 1 is 0.
struct Strides {
  i64 image = 0;
  i64 channel = 0;
  i64 spatial[3] = {};
};

struct Geometry {
  i64 images = 0;
  i64 channels = 0;    // of the input
  i64 multiplier = 1;  // output channels per input channel
  i64 summands = 1;    // input channels per output channel: the multiplier, in an input gradient
  Axis axes[3];
  Strides input;
  Strides weight;
  Strides output;
  i64 first_tap = 0;    // the offset in `weight` of tap (0, 0, 0)
  i64 bias_stride = 0;  // of a bias per channel
  Strides full_bias;    // of one that has the output's shape
  Strides residual;
  Strides input_labels;
  Strides output_labels;
  Scales scales;
  bool has_weight_scales = false;  // in int8, which multiply alpha
  i64 scale_stride = 0;
};

/// A weight gradient's parts, with the convolution whose terms they sum.
struct PartialSums : FilterSums {
  Geometry geometry;
};

}  // namespace chanwise::depthwise
