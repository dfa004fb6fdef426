// The CPU's kernels, of which each instruction set has a table. Only plain data crosses this interface: see
// simd/simd.h.
#pragma once

#include "ops/shared/matrix/block.h"
#include "simd/rows.h"

namespace chanwise::gate {

/// results = factors * values + addends. With `per_line`, each line has one factor.
template <class T>
struct Product {
  matrix::BlockSize size;
  matrix::Lines<T> results;
  matrix::Lines<T> factors;
  matrix::Lines<T> values;
  matrix::Lines<T> addends;  // or null
  bool per_line;
};

template <class T>
struct Kernels {
  /// Replaces the gates by their activations, and multiplies any `changes` by their slopes. It takes whole vectors.
  void (*activate)(int activation, T* gates, T* changes, i64 count);
  void (*multiply)(const Product<T>&);
  /// Sets the results' first line to the sums of the products: one for each line, or else those across the lines.
  void (*sum_products)(const Product<T>&);
};

struct Target {
  const simd::Rows& rows;
  Kernels<float> narrow;
  Kernels<double> wide;
};

extern const Target baseline, avx2, avx512;

}  // namespace chanwise::gate
