// How the narrow kernels share out a local-share convolution.
#pragma once

#include "device/arithmetic.h"
#include "ops/dense_conv/geometry_parameters.h"
#include "ops/shared/partial_sums_parameters.h"

namespace chanwise::dense_conv::few_channels {

inline constexpr int block_threads = 128;

/// A unit is a block of the results' channels in one group. A warp has a few neighbouring units, at several pixels.
struct Division {
  Geometry geometry;
  Divisor input_blocks;  // of a group, or 1 if they are summed over
  Divisor output_blocks;
  Divisor unit_sets;
  int units = 0;
  Divisor pixels[2];  // of the result, or in the weight gradient of a tile
  int places = 0;     // those pixels, in each set of images
  Divisor tile_lengths[2];
  Divisor strides[2];
  int warps = 0;
  FilterSums sums;  // one filter, which is the whole weight
};

}  // namespace chanwise::dense_conv::few_channels
