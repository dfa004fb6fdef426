// What the streaming kernels are told at launch.
#pragma once

#include "device/arithmetic.h"
#include "device/epilogue.h"
#include "ops/shared/partial_sums_parameters.h"
#include "ops/shared/streaming/signal_parameters.h"

namespace chanwise::streaming {

inline constexpr int most_threads = 256;
inline constexpr int most_taps = 16;

/// For one output, bit k tells whether tap k counts. An output with no bit set is padding, and zero.
using TapMask = u16;

struct Track : Signal {
  int steps = 0;
  i64 lowest = 0;  // the offsets of the tensor's first and last element in memory
  i64 highest = 0;
};

/// The steps of every image are cut into segments, and the segments of all images, in order, into parts.
/// A block takes one part of one group of channels.
struct Stream {
  Track input;
  Track output;  // or its gradient
  Track masks;   // the same for all channels; in the workspace, if the kernel takes any
  i64 masks_offset = 0;
  Filters filters;
  int channels = 0;

  Divisor groups;
  Divisor segments_per_image;
  int segments = 0;
  int segments_per_part = 0;
  int segment_steps = 0;
  int lane_bits = 0;  // 2^lane_bits neighbouring threads share a segment, each with its own channels

  Track input_gate;  // if the kernel takes one
  Track output_gate;
  Divisor dilation;
};

struct Forward : Stream {
  Track full_bias;
  Track residual;
  Scales scales;
};

struct Backward : Stream {
  Track grad_input;      // if the kernel writes one
  int first_output = 0;  // the outputs before this one are left out
  FilterSums sums;
  Track grad_input_gate;
  Track grad_output_gate;
};

}  // namespace chanwise::streaming
