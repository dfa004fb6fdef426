#pragma once

#include "ops/depthwise/geometry_parameters.h"

namespace chanwise::depthwise {

inline constexpr int general_threads = 256;

/// The coordinates [first, first + size) of one axis.
struct Stretch {
  i64 first = 0;
  i64 size = 0;
};

struct GeneralFilter {
  Geometry geometry;
  /// A box of positions that is left alone. The others form three slabs: slab a is outside the box on axis a, and
  /// inside it on the axes before.
  Stretch skipped[3];
  i64 slabs[3] = {};
  i64 positions = 0;  // in all slabs
  /// In an input gradient: the forward pass's padding mode, and how far it reads before and after its input.
  Outside folded = Outside::zeros;
  i64 before[3] = {};
  i64 after[3] = {};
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
