// The CPU's kernels, of which each instruction set has a table. Only plain data crosses this interface: see
// simd/simd.h.
#pragma once

#include "simd/rows.h"

namespace chanwise::lookup {

/// A *group* of pixels lies across the lanes of one cache line.
template <class T>
inline constexpr int group_size = 64 / sizeof(T);

/// A list for `multiply` is padded to a multiple of this.
inline constexpr int list_grain = 8;

/// Rows of channels, each with a weight.
template <class T>
struct WeightedRows {
  T* const* rows;
  const T* weights;
  i64 count;
};

template <class T>
struct Kernels {
  /// products[k][pixel] = sum over c of group[c][pixel] * rows[k][c]
  void (*multiply)(const T* group, T* const* rows, i64 count, i64 channels, T* products);
  /// sums[c] += sum over k of weights[k] * rows[k][c]
  void (*gather)(WeightedRows<T> list, i64 channels, T* sums);
  /// rows[k][c] += weights[k] * values[c]
  void (*scatter)(WeightedRows<T> list, i64 channels, const T* values);
};

struct Target {
  const simd::Rows& rows;
  Kernels<float> narrow;
  Kernels<double> wide;
};

extern const Target baseline, avx2, avx512;

}  // namespace chanwise::lookup
