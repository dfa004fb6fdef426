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
  const std::byte* starts = nullptr;  // a row that all rows of the results start from, instead of their own values
};

struct Kernels {
  void (*multiply)(const Product&);
  /// max(scale * value + bias, 0) of each channel of dense pixels, rounded to the element type.
  void (*rectify)(std::byte* pixels, i64 count, i64 channels, const std::byte* scales, const std::byte* biases);
  /// sums = alpha * sums + beta * others
  void (*blend)(std::byte* sums, double alpha, const std::byte* others, double beta, i64 count);
};

/// One row of a depthwise layer, in float32. Weights and sums have `pitch` bytes for each tap and each pixel.
struct RowFilter {
  const std::byte* inputs;
  const std::byte* weights;
  std::byte* sums;
  const i64* tap_offsets;
  i64 taps;
  i64 pixels;
  i64 input_step;
  i64 channels;
  i64 pitch;
  bool gives_integers;
};

/// What a quantised convolution does with its sums. All rows have `pitch` bytes.
struct LayerFinish {
  std::byte* sums;
  const std::byte* addends;        // or null
  const std::byte* affines;        // the factors and the shifts of all three maps
  std::byte* const* destinations;  // of the pixels. If null, a pixel's results take the place of its sums.
  i64 pixels;
  i64 channels;
  i64 pitch;
  int activation;
  bool has_integers;
  bool rounds;
  bool gives_int8;  // or else float32
};

using Move = void (*)(simd::Row to, simd::Row from, i64 count);

struct LayerKernels {
  Move to_floats, to_shorts, to_bytes, to_offset_bytes;  // from int8; the last adds 128
  /// With int32 sums, and a word at each place in the depth: a pair of int16, or four bytes, of which a's are unsigned.
  void (*multiply_shorts)(const Product&);
  void (*multiply_bytes)(const Product&);  // null, or for a CPU that `has_byte_products`
  void (*filter)(const RowFilter&);
  void (*finish)(const LayerFinish&);
};

struct Target {
  const simd::Rows& rows;
  Kernels kernels[4];  // by the floating-point DType
  LayerKernels layers;
};

extern const Target baseline, avx2, avx512;

}  // namespace chanwise::dense_conv
