// Rows of an operand on their way to and from rows of sums in scratch memory.
#pragma once

#include <cstddef>

#include "chanwise/tensor.h"
#include "device/types.h"
#include "simd/instruction_set.h"

namespace chanwise::simd {

/// Evenly spaced elements.
struct Row {
  std::byte* data;
  i64 step;  // in bytes
};

/// For one type of element. Its sums are float32, float64 for float64, and for an integer its own type, which wraps.
struct RowKernels {
  int sum_bytes;
  void (*load)(Row sums, Row elements, i64 count);
  void (*add)(Row sums, Row elements, i64 count);
  void (*store)(Row sums, Row elements, i64 count);
};

struct Rows {
  InstructionSet set;
  RowKernels (*of)(DType dtype);
};

extern const Rows baseline, avx2, avx512;

}  // namespace chanwise::simd
