// The CPU's kernels for causal convolution, of which each instruction set has a table.
#pragma once

#include <cstddef>

#include "ops/shared/vector/kernels.h"

namespace chanwise::causal::vector {

using namespace packing;

/// Consecutive steps of a causal convolution, packed. The first `history` vectors of the signal are their history.
struct Steps {
  i64 count;
  i64 taps;
  i64 dilation;
  i64 history;
  Activation activation;
  const std::byte* filter;  // the taps, then the bias
  std::byte* signal;
  std::byte* outputs;
  const int* ids = nullptr;  // the `seq_idx` of each vector of the signal, and of a history's worth after it

  // Only for the backward pass. It takes the outputs' gradient, with zeros for a history's worth on either side,
  // adds to `sums`, and replaces the history and the steps of the signal by their gradient.
  i64 ahead = 0;              // how many later steps follow in the signal and the outputs, in place of zeros
  i64 padding = 0;            // how many of the signal's first vectors are zero padding
  std::byte* sums = nullptr;  // the gradient of `filter`
};

/// For one type of sum.
struct Kernels : LaneKernels {
  void (*filter_steps)(const Steps&);
  void (*differentiate_steps)(const Steps&);
  void (*multiply)(std::byte* vectors, const std::byte* factors, i64 count);
  void (*add)(std::byte* vectors, const std::byte* terms, i64 count);
};

using Target = TargetOf<Kernels>;
extern const Target baseline, avx2, avx512;

}  // namespace chanwise::causal::vector
