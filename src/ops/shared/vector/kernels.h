// What CPU kernels share whose lanes are channels: the moves between operands and packed vectors, and the epilogue.
// An operator's table of kernels extends these. Only plain data crosses this interface: see simd/simd.h.
#pragma once

#include <cstddef>

#include "chanwise/epilogue.h"
#include "chanwise/tensor.h"
#include "device/types.h"
#include "simd/instruction_set.h"

namespace chanwise::packing {

inline constexpr int most_lanes = 16;

/// Vectors on three axes, in scratch memory or in an operand whose channels are adjacent.
struct Grid {
  std::byte* data = nullptr;
  i64 steps[3] = {};  // in bytes
};

/// Evenly spaced addresses in an operand.
struct CacheLines {
  const std::byte* first;
  i64 step;
  i64 count;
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

/// For one type of sum.
struct LaneKernels {
  DType dtype;
  int lanes;
  int vector_bytes;
  void (*pack)(const Transfer&);  // uint8 and uint32 are labels, which stay integers
  void (*unpack)(const Transfer&);
  void (*finish)(const Finish&);
  /// Adds `parts` consecutive arrays of `count` vectors into the first, and there each lane l to lane l % `width`.
  void (*total)(std::byte* sums, i64 count, i64 parts, int width);
};

/// An operator's kernels for one instruction set.
template <class Kernels>
struct TargetOf {
  simd::InstructionSet set;
  Kernels float32;  // for the 16-bit types too
  Kernels float64;
};

}  // namespace chanwise::packing
