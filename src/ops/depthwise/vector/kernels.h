// The CPU's kernels, of which each instruction set has a table. The lanes of a vector are independent convolutions
// of one shape, most often neighbouring channels. So kernels never shuffle while they sum, and skip padding exactly.
//
// All three passes are one correlation, result[o] = sum over k of taps[k] * signal[o * stride + k * dilation - pad].
// In the weight gradient the taps are the output's gradient. Only plain data crosses this interface: see simd/simd.h.
#pragma once

#include <cstddef>

#include "ops/shared/vector/kernels.h"

namespace chanwise::depthwise::vector {

using namespace packing;

/// The taps that meet the signal for one result on an outer axis.
struct Meeting {
  i64 tap;
  i64 signal;  // what the first of them meets
  i64 count;
};

/// Evenly spaced taps on the inner axis, such that the next tap meets for each result of a block what this one meets
/// for the next. A tap of the head meets the signal for only the last few results, and one of the tail for the first.
struct Run {
  i64 tap;
  i64 signal;                 // the first element that is met
  i64 body;                   // how many taps meet it for all results
  int head_first, head_last;  // how many results the first and the last tap of the head reach; it is empty if last is 0
  int tail_first, tail_last;  // the same of the tail, which is empty if first is 0
};

/// Evenly spaced results on the inner axis, which are summed in registers.
struct Block {
  i64 result;
  i64 repeats;  // how many such blocks follow each other, each further along the signal
  int size;
  int runs;  // how many of the sweep's runs are this block's
};

/// Evenly spaced results that meet the signal with the same taps.
struct Span {
  i64 result;
  i64 size;
  Meeting meeting;  // of the first
};

/// Which taps meet which elements of the signal along one axis. It has one of three lists.
struct Sweep {
  i64 count = 0;  // of meetings, spans or blocks
  const Meeting* meetings = nullptr;
  const Span* spans = nullptr;
  const Block* blocks = nullptr;
  const Run* runs = nullptr;
  i64 result_step = 1;
  i64 tap_step = 1;
  i64 signal_step = 1;  // from tap to tap
  i64 window_step = 1;  // in the signal, from result to result of a span
};

/// The memory of the next tile, which a kernel asks for while it sums, so that the two overlap.
struct Lookahead {
  CacheLines* next = nullptr;  // the kernel takes lines off this one, and then moves on
  CacheLines* end = nullptr;
  i64 rate = 0;  // lines for each line of taps that a block sums
};

struct Correlation {
  Sweep sweeps[3];  // the inner axis is last, here and in the grids
  Grid taps;
  Grid signal;
  Grid result;
  const std::byte* start = nullptr;  // a vector that each sum starts from, in place of zero
  bool add = false;                  // to what the result holds
  bool any_order = false;            // whether the order of a sum may depend on the size of its block
  Lookahead* ahead = nullptr;        // only for `correlate`
  /// Only for the kernels that slide: how many vectors of each pixel to take, and the bytes between their filters.
  i64 groups = 1;
  i64 group_step = 0;
  /// Only with regions: how many bytes after a packed vector its labels are, and whether the taps have them in place of
  /// the result.
  i64 label_distance = 0;
  bool labelled_taps = false;
};

/// For one type of sum.
struct Kernels : LaneKernels {
  int largest_block;
  /// Takes meetings on the outer axes, and blocks on the inner one.
  void (*correlate)(const Correlation&);
  /// Takes meetings on the two inner axes, and adds only the products whose labels agree.
  void (*correlate_regions)(const Correlation&);
  /// These take meetings on the first axis, and on the others spans of at most three taps. The second adds to a weight
  /// gradient, by the sweeps of the forward pass.
  void (*slide)(const Correlation&);
  void (*slide_gradient)(const Correlation&);
};

using Target = TargetOf<Kernels>;
extern const Target baseline, avx2, avx512;

}  // namespace chanwise::depthwise::vector
