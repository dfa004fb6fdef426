// The CPU's kernels, of which each instruction set has a table. The lanes of a vector are independent convolutions
// of one shape, most often neighbouring channels. So kernels never shuffle while they sum, and skip padding exactly.
//
// All three passes are one correlation, result[o] = sum over k of taps[k] * signal[o * stride + k * dilation - pad].
// In the weight gradient the taps are the output's gradient. Only plain data crosses this interface: see simd/simd.h.
#pragma once

#include <cstddef>

#include "chanwise/epilogue.h"
#include "chanwise/tensor.h"
#include "device/types.h"
#include "simd/instruction_set.h"

namespace chanwise::depthwise::vector {

inline constexpr int most_lanes = 16;

/// Vectors on three axes, in scratch memory or in an operand whose channels are adjacent.
struct Grid {
  std::byte* data = nullptr;
  i64 steps[3] = {};  // in bytes
};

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

struct Correlation {
  Sweep sweeps[3];  // the inner axis is last, here and in the grids
  Grid taps;
  Grid signal;
  Grid result;
  const std::byte* start = nullptr;  // a vector that each sum starts from, in place of zero
  bool add = false;                  // to what the result holds
  bool any_order = false;            // whether the order of a sum may depend on the size of its block
  /// Only for the kernels that slide: how many vectors of each pixel to take, and the bytes between their filters.
  i64 groups = 1;
  i64 group_step = 0;
  /// Only with regions: how many bytes after a packed vector its labels are, and whether the taps have them in place of
  /// the result.
  i64 label_distance = 0;
  bool labelled_taps = false;
};

/// A box of an operand's elements for each lane, and its place in scratch memory.
struct Transfer {
  std::byte* memory;
  DType dtype;
  int lanes;                // the others are read as zero, and not written
  bool adjacent;            // whether the lanes fill a vector and lie side by side, so that they need no offsets
  i64 offsets[most_lanes];  // of the lanes, in bytes
  i64 sizes[3];
  i64 strides[3];  // in bytes
  Grid packed;
};

/// The epilogue of `count` vectors of sums, in place. Absent operands are null.
struct Finish {
  Epilogue epilogue;
  std::byte* sums;
  i64 count;
  const std::byte* bias;
  bool full_bias;  // else it is one vector
  const std::byte* residual;
  /// Only in int8: a vector of what turns a sum and its bias into a result, and the real value of a result of 1.
  const std::byte* scales;
  double step;
};

/// Consecutive steps of a causal convolution, packed. The first `taps` - 1 vectors of the signal are their history.
struct Steps {
  i64 count;
  i64 taps;
  Activation activation;
  const std::byte* filter;  // the taps, then the bias
  std::byte* signal;
  std::byte* outputs;
  const int* ids = nullptr;  // the `seq_idx` of each vector of the signal, and of a history's worth after it

  // Only for the backward pass. It takes the outputs' gradient, with zeros for a history's worth on either side,
  // adds to `sums`, and replaces the history and the steps of the signal by their gradient.
  i64 ahead = 0;              // how many later steps follow in the signal and the outputs, in place of zeros
  i64 padding = 0;            // how many of the signal's first vectors are zero padding
  std::byte* sums = nullptr;  // the gradient of `filter`
};

/// For one type of sum.
struct Kernels {
  DType dtype;
  int lanes;
  int vector_bytes;
  int largest_block;
  /// Takes meetings on the outer axes, and blocks on the inner one.
  void (*correlate)(const Correlation&);
  /// Takes meetings on the two inner axes, and adds only the products whose labels agree.
  void (*correlate_regions)(const Correlation&);
  /// These take meetings on the first axis, and on the others spans of at most three taps. The second adds to a weight
  /// gradient, by the sweeps of the forward pass.
  void (*slide)(const Correlation&);
  void (*slide_gradient)(const Correlation&);
  void (*filter_steps)(const Steps&);
  void (*differentiate_steps)(const Steps&);
  void (*pack)(const Transfer&);  // uint8 and uint32 are labels, which stay integers
  void (*unpack)(const Transfer&);
  void (*finish)(const Finish&);
  /// Adds `parts` consecutive arrays of `count` vectors into the first, and there each lane l to lane l % `width`.
  void (*total)(std::byte* sums, i64 count, i64 parts, int width);
};

struct Target {
  simd::InstructionSet set;
  Kernels float32;  // for the 16-bit types too
  Kernels float64;
};

extern const Target baseline, avx2, avx512;

}  // namespace chanwise::depthwise::vector
