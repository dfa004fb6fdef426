// The band's zeros spread a NaN or Inf beyond its window. So a job whose sums are not finite makes them again, with
// such inputs left out of the products and counted apart.
#pragma once

#include "device/non_finite.cuh"
#include "device/pipeline.cuh"
#include "device/split.cuh"
#include "ops/depthwise/definition.cuh"

namespace chanwise::depthwise {

/// A lane's four sums of one matrix product after another. All lanes take part.
template <class T>
class CarefulSums {
 public:
  /// Takes a bit for each sum that is a result.
  __device__ explicit CarefulSums(u32 wanted) : wanted_(wanted), is_open_(lanes_where(wanted != 0) != 0) {}

  /// Whether the warp has a result that is not NaN yet.
  [[nodiscard]] __device__ bool is_open() const { return is_open_; }

  /// The taps are `with_gaps`.
  template <int Taps, int Inputs>
  __device__ void add(const u32 (&taps)[Taps], u32 (&inputs)[Inputs], int term = 0) {
    if (lanes_where(any_non_finite<T>(inputs)) != 0) {
      if (term == Split<Element>::terms - 1) found_.add(taps, inputs);
      u32 open = wanted_;
#pragma unroll
      for (int i = 0; i < 4; ++i) open &= ~(u32{found_.is_nan(i)} << i);
      is_open_ = lanes_where(open != 0) != 0;
      // A float's remainder is infinite only if the float is finite, and too large to split. That must show.
#pragma unroll
      for (u32& word : inputs) word &= ~(left_part<Element>(term) == 1 ? nans<T>(word) : non_finite<T>(word));
    }
    add_finite(taps, inputs);
  }

  template <int Taps, int Inputs>
  __device__ void add_finite(const u32 (&taps)[Taps], const u32 (&inputs)[Inputs]) {
    multiply_words<T>(sums_, taps, inputs);
  }

  __device__ void finish(float (&sums)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] = sums_[i] + found_.sum(i);
  }

  /// A sum that splitting a float has spoilt is taken from the definition, at `position_of(index)`.
  template <class PositionOf>
  __device__ void finish(float (&sums)[4], const Geometry& geometry, const Element* input, const Element* weight,
                         const PositionOf& position_of) const {
    finish(sums);
    u32 spoilt = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (Split<Element>::parts > 1 && !is_finite(sums_[i])) spoilt |= wanted_ & 1U << i;
    }
#pragma unroll 1
    for (int index = 0; spoilt >> index != 0; ++index) {
      if ((spoilt >> index & 1) == 0) continue;
      const float sum = filter_at(geometry, input, weight, position_of(index));
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[i] = i == index ? sum : sums[i];
    }
  }

 private:
  u32 wanted_;
  bool is_open_;
  float sums_[4] = {};
  NonFiniteTerms<T> found_;
};

}  // namespace chanwise::depthwise
