// The CPU's kernels, of which each instruction set has a table. The lanes of a vector are neighbouring channels.
// Only plain data crosses this interface: see simd/simd.h.
#pragma once

#include <cstddef>

#include "device/types.h"
#include "simd/rows.h"

namespace chanwise::dense_conv {

/// The kernels take whole blocks of channels.
inline constexpr int block_channels = 16;

/// results[row][column] += the sum over the depth of a[row][depth] * b[depth][column], on sums in scratch memory.
/// Columns are contiguous. The lists give the offsets of the other indices in bytes, and so do the gathering.
struct Product {
  const std::byte* a;
  const std::byte* b;
  std::byte* results;
  const i64* a_rows;
  const i64* result_rows;
  i64 rows;
  const i64* a_depths;
  const i64* b_depths;
  i64 depth;
  i64 columns;
};

struct Kernels {
  void (*multiply)(const Product&);
  /// max(scale * value + bias, 0) of each channel of dense pixels, rounded to the element type.
  void (*rectify)(std::byte* pixels, i64 count, i64 channels, const std::byte* scales, const std::byte* biases);
  /// sums = alpha * sums + beta * others
  void (*blend)(std::byte* sums, double alpha, const std::byte* others, double beta, i64 count);
};

struct Target {
  const simd::Rows& rows;
  Kernels kernels[4];  // by the floating-point DType
};

extern const Target baseline, avx2, avx512;

}  // namespace chanwise::dense_conv
