// What a kernel with stages needs to know beyond its constants.
#pragma once

#include "device/types.h"

namespace chanwise::depthwise {

// The rows of a norm's moments and of its correction, as chanwise/norm.h lays them out.
inline constexpr int mean_row = 0;
inline constexpr int scale_row = 2;
inline constexpr int shift_row = 3;
inline constexpr int slope_row = 0;
inline constexpr int offset_row = 1;

struct StageParameters {
  int channels = 0;
  int parts = 0;  // of the sums
  i64 mean_image_stride = 0;
  i64 mean_channel_stride = 0;
  double pixel_share = 0;  // of the mean's gradient
  bool has_gate_bias = false;
  i64 gate_bias_stride = 0;
};

}  // namespace chanwise::depthwise
