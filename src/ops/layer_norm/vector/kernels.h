// The CPU's kernels, of which each instruction set has a table. The lanes of a vector are neighbouring channels if the
// matrix is row-major, and else neighbouring pixels. Only plain data crosses this interface: see simd/simd.h.
#pragma once

#include "ops/shared/matrix/block.h"
#include "simd/rows.h"

namespace chanwise::layer_norm {

/// Some pixels with all their channels.
template <class T>
struct Block {
  matrix::BlockSize size;
  matrix::Lines<T> input;
  matrix::Lines<T> output;  // or its gradient
  matrix::Lines<T> input_gradient;
  const T* weight;
  const T* bias;
  // The backward pass adds to these. They have a sum for each channel, or a vector of them if the lanes are pixels.
  T* weight_sums;
  T* bias_sums;
  T epsilon;
};

template <class T>
struct Kernels {
  int lanes;
  void (*run[2][2])(const Block<T>&);  // by whether it is row-major, then by whether it is the backward pass
};

struct Target {
  const simd::Rows& rows;
  Kernels<float> narrow;
  Kernels<double> wide;
};

extern const Target baseline, avx2, avx512;

}  // namespace chanwise::layer_norm
