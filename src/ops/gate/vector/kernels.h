// The CPU's kernels, of which each instruction set has a table. Only plain data crosses this interface: see
// simd/simd.h.
#pragma once

#include "ops/shared/matrix/block.h"
#include "simd/rows.h"

namespace chanwise::gate {

/// Operands that are absent are null. With `input_gradient` it is the backward pass.
template <class T>
struct Block {
  matrix::BlockSize size;
  matrix::Lines<T> input;
  matrix::Lines<T> gate;
  matrix::Lines<T> residual;
  matrix::Lines<T> output;  // or its gradient
  matrix::Lines<T> input_gradient;
  matrix::Lines<T> gate_gradient;
};

template <class T>
struct Kernels {
  void (*elementwise)(const Block<T>&, int activation);
  /// The gate is one line, which is activated already: a factor for each line of the block, or else for each place
  /// along them. Backward, the factors' gradients are added to the line of `gate_gradient`.
  void (*broadcast)(const Block<T>&, bool per_line);
};

struct Target {
  const simd::Rows& rows;
  Kernels<float> narrow;
  Kernels<double> wide;
};

extern const Target baseline, avx2, avx512;

}  // namespace chanwise::gate
