// How the direct kernels cut a problem into pieces, in the terms that they share with their planner.
#pragma once

#include "device/arithmetic.h"
#include "ops/depthwise/geometry_parameters.h"
#include "ops/depthwise/stage_parameters.h"

namespace chanwise::depthwise::direct {

inline constexpr int most_threads = 256;

/// The part of an axis that is compiled in. Counting from a piece's first output and first input, output o and tap k
/// meet input i where o * stride + lead + k * dilation = i * spread.
struct Pace {
  int taps = 1;
  int stride = 1;
  int spread = 1;
  int dilation = 1;
  int lead = 0;

  [[nodiscard]] constexpr int span() const { return (taps - 1) * dilation + 1; }

  /// The tap at which the two meet, or -1.
  [[nodiscard]] constexpr int tap_between(int output, int input) const {
    const int distance = input * spread - output * stride - lead;
    return distance >= 0 && distance < span() && distance % dilation == 0 ? distance / dilation : -1;
  }

  /// The inputs that the first `outputs` outputs meet lie from `first_input` to before `end_input`.
  [[nodiscard]] constexpr int first_input() const { return ceil_div(lead, spread); }
  [[nodiscard]] constexpr int end_input(int outputs) const {
    return floor_div((outputs - 1) * stride + lead + span() - 1, spread) + 1;
  }

  /// A march takes `stride` inputs a step and completes `spread` outputs, the first of them after this many steps.
  [[nodiscard]] constexpr int lag() const { return greater(ceil_div(span() + lead - stride, stride * spread), 0); }
  /// The outputs that a march has begun and not yet passed on.
  [[nodiscard]] constexpr int open_outputs() const { return (lag() + 1) * spread; }
};

/// The part of an axis that is an argument. A dilation that the pace leaves out splits the axis into that many phases,
/// each an undilated problem. A piece is `length` successive outputs of one phase.
struct Cut {
  int input = 1;
  int output = 1;
  int pad = 0;
  int length = 1;
  int phases = 1;
  Divisor pieces;  // of one phase
};

/// A block is `lanes` groups of channels by `workers` workers, the lane varying faster. A worker has one piece of the
/// rows by one of the columns, at one depth of one image. Pieces are numbered by, from the fastest: columns,
/// `near_images` images, depth, rows, the other images.
struct Division {
  Cut rows;
  Cut columns;
  Divisor depths;
  Divisor near_images;
  int pieces = 0;
  int groups = 0;  // of channels
  Divisor lanes;
  Divisor lane_sets;  // blocks that it takes to cover the groups
  int workers = 0;
};

struct FilterParameters {
  Geometry geometry;
  Division division;
  bool has_bias = false;
  StageParameters stages;
};

/// A block sums one section of the filters: some of the rows and columns, at one depth or at all.
struct GradientParameters {
  PartialSums sums;
  Division division;
  Divisor column_sections;
  Divisor row_sections;
  Divisor depth_sections;
  StageParameters stages;
};

/// The distance in shared memory, in bytes, between the filters of neighbouring lanes: an odd number of 16-byte reads,
/// which therefore fall into different banks.
constexpr int filter_pitch(int bytes) { return (ceil_div(bytes, 16) | 1) * 16; }

}  // namespace chanwise::depthwise::direct
