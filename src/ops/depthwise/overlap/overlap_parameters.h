// How the overlap-save kernels cut a batch of signals, in the terms that they share with their planner.
#pragma once

#include "device/arithmetic.h"
#include "ops/depthwise/stage_parameters.h"
#include "ops/shared/partial_sums_parameters.h"

namespace chanwise::depthwise::overlap {

// A block is one warp, so that the compiler knows which values all lanes share.
inline constexpr int threads = 32;

/// The steps at each end of a segment that its neighbour owns: whole runs, as far as the filter reaches.
constexpr int halo_of(int taps, int pad, int run) { return round_up(greater(pad, taps - 1 - pad), run); }

/// One segment in shared memory. Four floats after each run put the runs of neighbouring lanes into different banks.
constexpr int buffer_bytes(int run) { return 32 * (run + 4) * 4; }

/// The input and its gradient, or the output and all that has its shape. The steps are contiguous, and the offsets
/// within a channel fit in an int.
struct Signals {
  int steps = 0;
  int image_stride = 0;
  i64 channel_stride = 0;
};

/// The signals of a channel count as one sequence, in which each starts `pitch` steps after the one before, and zeros
/// fill the gaps. A warp takes `part_segments` successive segments of it.
struct Parameters {
  Signals input;
  Signals output;
  int images = 0;
  Divisor pitch;
  Divisor channels;  // of the output
  int segments = 0;
  int part_segments = 0;
  bool has_bias = false;
  FilterSums sums;  // which also tells the forward pass where the filters lie
  StageParameters stages;
};

}  // namespace chanwise::depthwise::overlap
