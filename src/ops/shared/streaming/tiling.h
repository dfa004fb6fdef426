// The ways to cut a streaming problem among threads, and how long each takes.
#pragma once

#include <vector>

#include "device/arithmetic.h"
#include "runtime/gpu.h"

namespace chanwise::streaming {

/// What the choice of a tiling depends on.
struct Workload {
  i64 images = 0;
  i64 channels = 0;
  i64 steps = 0;  // that the threads must cover in each image
  int taps = 0;
  int dilation = 1;
  int element_bytes = 0;
  bool backward = false;
  bool writes_steps = false;  // an output or an input gradient
  bool activated = false;
  bool masked = false;
  int gates = 0;              // whose gradients a backward pass writes
  int tensors = 0;            // of the signal's size, read or written
  bool rows = false;          // whether the steps of all those are contiguous
  bool aligned = false;       // whether their rows also start and end on 16 bytes
  int channel_grain = 1;      // how many of their channels can move as one access
  int scattered_tensors = 0;  // those whose channels lie apart
  i64 most_parts = 0;
};

struct Tiling {
  bool rows = false;
  int channels = 1;  // of a thread
  int depth = 1;     // how many runs (rows) or steps (columns) a thread loads at a time
  int threads = 0;
  int lane_bits = 0;
  int lenders = 0;  // the lanes of a warp that only compute for the others: see rows_backward.cu
  i64 segment_steps = 0;
  i64 segments_per_image = 0;  // or, for the columns of a dilated filter, per phase of one
  i64 segments_per_part = 0;
  i64 parts = 0;
  i64 groups = 0;
  double estimate_us = 0;

  [[nodiscard]] int side_by_side() const { return (threads >> lane_bits) - threads / 32 * lenders; }
  bool operator==(const Tiling&) const = default;
};

/// The lowest estimate first. Empty if every grid would be too large.
std::vector<Tiling> tilings_for(const Workload& workload, const Gpu& gpu);

/// Those with the kernel that suits a usual batch, which puts each result through the same instructions in any other.
std::vector<Tiling> invariant_tilings_for(const Workload& workload, const Gpu& gpu);

}  // namespace chanwise::streaming
