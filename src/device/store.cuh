// What a kernel does with a result between its epilogue and its store: a gate, and sums for a neighbouring batch norm.
// Moments are of the rounded results, which are what the norm's other passes read.
#pragma once

#include "device/activation.cuh"

namespace chanwise {

/// result * gate, and the gradients of both from that of the product. `Store<T>` does nothing.
template <class T, bool Gated = false>
struct Store {
  __device__ T operator()(T result, T gate = 1) const { return Gated ? result * gate : result; }

  [[nodiscard]] __device__ T result_gradient(T change, T gate = 1) const { return Gated ? change * gate : change; }
  [[nodiscard]] __device__ T gate_gradient(T change, T result) const { return change * result; }
};

/// Of some of a channel's elements. Unlike a sum of squares, these lose nothing to a large mean.
template <class T>
struct Moments {
  T count = 0;
  T mean = 0;
  T squares = 0;  // of the distances from the mean

  __device__ void merge(const Moments& other) {
    const T total = count + other.count;
    const T distance = other.mean - mean;
    const T share = count > 0 ? other.count * reciprocal(total) : 1;
    squares += other.squares + distance * share * count * distance;
    mean += distance * share;
    count = total;
  }
};

/// A thread's way to the moments of a channel: sums of the distances from a pivot, which is one of the elements.
template <class T>
struct ShiftedSums {
  T pivot = 0;
  T sum = 0;
  T squares = 0;

  __device__ void add(T value) {
    const T distance = value - pivot;
    sum += distance;
    squares += distance * distance;
  }

  [[nodiscard]] __device__ Moments<T> moments(int count) const {
    if (count == 0) return {};
    const T distance = sum * reciprocal(static_cast<T>(count));
    const T spread = squares - distance * sum;
    return {static_cast<T>(count), pivot + distance, spread < 0 ? 0 : spread};
  }
};

/// Backward: what a batch norm needs of the gradient of its result.
template <class T>
struct GradientSums {
  T sum = 0;
  T centered = 0;  // each term times its input's distance from the mean

  __device__ void add(T gradient, T distance) {
    sum += gradient;
    centered += gradient * distance;
  }

  __device__ void add(const Flow<T>& gradient, T distance) {
    multiply_add_if(gradient.passes, sum, gradient.value, T{1}, sum);
    multiply_add_if(gradient.passes, centered, gradient.value, distance, centered);
  }

  __device__ void merge(const GradientSums& other) {
    sum += other.sum;
    centered += other.centered;
  }
};

}  // namespace chanwise
