// What the kernels of the causal problems share.
#pragma once

#include "device/epilogue.cuh"
#include "device/load.cuh"
#include "device/store.cuh"
#include "ops/causal/shape_parameters.h"
#include "ops/shared/partial_sums.cuh"

namespace chanwise::causal {

template <class T>
__device__ inline Sum value_at(const T* tensor, i64 offset) {
  return widen(load_global(tensor + offset));
}

using InputStage = Load<Sum, 0, false, INPUT_GATE>;
using OutputStage = Store<Sum, OUTPUT_GATE>;

/// An element of a signal that only some kernels have.
template <bool Present>
__device__ inline Sum value_if(const Element* tensor, i64 offset) {
  return Present ? value_at(tensor, offset) : 0;
}

__device__ inline i64 dilation_of(const Shape& shape) { return DILATED ? shape.dilation : 1; }

__device__ inline i64 load_index(const void* indices, bool is_int64, i64 offset) {
  if (is_int64) return load_global(static_cast<const i64*>(indices) + offset);
  return load_global(static_cast<const int*>(indices) + offset);
}

__device__ inline Sum bias_of(const Filters& filters, const Weight* bias, i64 channel) {
  return filters.has_bias ? value_at(bias, channel * filters.bias) : 0;
}

/// Takes a channel and a position out of a thread's index, so that neighbouring threads touch neighbouring memory.
__device__ inline i64 take_channel(const Shape& shape, i64& index, i64 positions) {
  if (shape.channels_last) return take_from(index, shape.channels);
  const i64 channel = index / positions;
  index -= channel * positions;
  return channel;
}

__device__ inline i64 first_thread() { return i64{block_index()} * block_threads + thread_index(); }
__device__ inline i64 grid_threads() { return i64{block_count()} * block_threads; }

}  // namespace chanwise::causal
