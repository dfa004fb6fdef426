#pragma once

#include "ops/depthwise/partial_sums_parameters.h"

namespace chanwise::depthwise {

inline constexpr int general_threads = 256;

struct GeneralFilter {
  Geometry geometry;
  i64 output_channels = 0;
  i64 outputs = 0;
  bool channels_last = false;  // whether neighbouring threads take neighbouring channels
  bool has_bias = false;
};

struct GeneralGradient {
  PartialSums sums;
  i64 positions = 0;  // outputs of one channel, over all images
};

}  // namespace chanwise::depthwise
