// Where the sequences of a causal convolution lie, and which taps stay within one.
#pragma once

#include "ops/causal/common.cuh"

namespace chanwise::causal {

/// A step, counted from the start of its sequence. A negative one is among the initial states.
struct Place {
  i64 sequence;
  i64 image;
  i64 begin;  // of the sequence in its image
  i64 length;
  i64 step;

  [[nodiscard]] __device__ bool is_inside() const { return step >= 0 && step < length; }
  [[nodiscard]] __device__ Place at(i64 other) const { return {sequence, image, begin, length, other}; }
  [[nodiscard]] __device__ i64 offset_in(const Signal& signal, i64 channel) const {
    return signal.offset(image, channel, begin + step);
  }
};

struct Sequences {
  const Convolution& shape;
  const void* seq_idx;
  const void* cu_seqlens;

  /// Whatever cu_seqlens holds, the sequence lies within the input.
  [[nodiscard]] __device__ Place start_of(i64 sequence) const {
    if (!shape.cu_seqlens.present) return {sequence, sequence, 0, shape.steps, 0};
    const i64 begin = bound(sequence);
    return {sequence, 0, begin, greater<i64>(bound(sequence + 1) - begin, 0), 0};
  }

  /// For a step that no sequence holds, a place that is not inside.
  [[nodiscard]] __device__ Place locate(i64 image, i64 step) const {
    if (!shape.cu_seqlens.present) return start_of(image).at(step);
    if (shape.sequences == 0) return {0, 0, 0, 0, step};
    i64 low = 0;
    for (i64 high = shape.sequences; high - low > 1;) {
      const i64 middle = (low + high) / 2;
      (bound(middle) <= step ? low : high) = middle;
    }
    const Place start = start_of(low);
    return start.at(step - start.begin);
  }

  /// Whether there is an output here, rather than padding.
  [[nodiscard]] __device__ bool has_output(const Place& place) const { return place.is_inside() && id_of(place) >= 0; }

  /// Whether an output has the id of this earlier step. The initial states have that of step 0.
  [[nodiscard]] __device__ bool shares_id(const Place& output, i64 step) const {
    return id_of(output.at(greater<i64>(step, 0))) == id_of(output);
  }

  /// Whether that step adds a term to the output.
  [[nodiscard]] __device__ bool sees(const Place& output, i64 step) const {
    return (step >= 0 || shape.initial_states.present) && shares_id(output, step);
  }

 private:
  [[nodiscard]] __device__ i64 bound(i64 index) const {
    return lesser(greater<i64>(load_index(cu_seqlens, shape.cu_seqlens.is_int64, index * shape.cu_seqlens.step), 0),
                  shape.steps);
  }
  [[nodiscard]] __device__ i64 id_of(const Place& place) const {
    return shape.seq_idx.present ? load_index(seq_idx, shape.seq_idx.is_int64, place.offset_in(shape.seq_idx, 0)) : 0;
  }
};

}  // namespace chanwise::causal
