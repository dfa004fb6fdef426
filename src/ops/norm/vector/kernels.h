// The CPU's kernels, of which each instruction set has a table. Each takes one segment: up to a thousand neighbouring
// elements, as sums, with a number from each per-channel table for each of them. So no kernel knows of layouts.
// Only plain data crosses this interface: see simd/simd.h.
#pragma once

#include "device/types.h"
#include "simd/rows.h"

namespace chanwise::norm {

/// The kernels round a count up to a multiple of this.
inline constexpr int segment_grain = 16;

/// Of the activation's argument. The second input and the residual may be null.
template <class T>
struct Terms {
  const T* inputs[2];
  const T* scales[2];
  const T* shift;
  const T* residual;
  int activation;
};

template <class T>
struct Kernels {
  /// Adds the input's distances from the pivots, and their squares.
  void (*add_deviations)(const T* input, const T* pivots, T* sums, T* squares, i64 count);
  void (*activate)(const Terms<T>& terms, T* output, i64 count);
  /// The gradient of the argument, from that of the output plus `from_mean`, which may be null.
  void (*differentiate)(const Terms<T>& terms, const T* change, const T* from_mean, T* gradient, i64 count);
  /// Adds that, and its products with the input's distances from the means.
  void (*add_gradient)(const T* gradient, const T* input, const T* means, T* sums, T* centered, i64 count);
  /// gradient * scale + input * slope + offset, or only the first term if `input` is null.
  void (*correct)(const T* gradient, const T* scales, const T* input, const T* slopes, const T* offsets, T* result,
                  i64 count);
};

struct Target {
  const simd::Rows& rows;
  Kernels<float> narrow;
  Kernels<double> wide;
};

extern const Target baseline, avx2, avx512;

}  // namespace chanwise::norm
