// The CPU's kernels, of which each instruction set has a table. The lanes of a vector are neighbouring columns.
// Only plain data crosses this interface: see simd/simd.h.
#pragma once

#include <cstddef>

#include "device/types.h"
#include "simd/rows.h"

namespace chanwise::correlation {

/// The kernels take whole blocks of columns and of channels.
inline constexpr int block_columns = 32;
inline constexpr int block_channels = 4;

/// One row of own pixels, with all that it meets, as sums in scratch memory. Steps and shifts count sums.
struct PackedRow {
  std::byte* own;
  const std::byte* other;
  std::byte* volume;
  std::byte* gradient;  // it lies as `own` does
  i64 own_step;         // from channel to channel
  i64 other_step;
  i64 volume_step;    // from entry to entry
  const i64* shifts;  // in `other`, of each entry
  i64 entries;
  i64 channels;
  i64 columns;
};

struct Kernels {
  void (*correlate)(const PackedRow&);  // adds to the volume
  void (*differentiate)(const PackedRow&);
  /// Takes whole vectors, and tells whether all their sums are finite.
  bool (*divide)(std::byte* sums, i64 count, double divisor);
};

struct Target {
  const simd::Rows& rows;
  Kernels kernels[2][2];  // by whether the sums are float64, then by Measure
};

extern const Target baseline, avx2, avx512;

}  // namespace chanwise::correlation
