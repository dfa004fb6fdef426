// A thread that walks along the steps of CHANNELS neighbouring channels, DEPTH steps at a time.
#pragma once

#include "ops/shared/streaming/filter.cuh"

namespace chanwise::streaming {

using Channels = Vector<Element, CHANNELS>;

__device__ inline int first_channel(const Stream& stream, const WorkRange& share) {
  return ((share.group << stream.lane_bits) + (thread_index() & ((1 << stream.lane_bits) - 1))) * CHANNELS;
}

/// A dilated filter splits an image into phases that never meet, and is dense within each. Steps count along a phase.
struct Phase {
  int image;
  int first = 0;  // step in the image
  int dilation = 1;
  int length = 0;

  /// `index` counts the phases of all images.
  __device__ static Phase of(const Stream& stream, int index) {
    if constexpr (!DILATED) return {index};
    const Divisor& dilation = stream.dilation;
    const int first = dilation.take_from(index);
    return {index, first, dilation.value, dilation.quotient(stream.input.steps - 1 - first) + 1};
  }

  [[nodiscard]] __device__ int steps_of(const Track& track) const { return DILATED ? length : track.steps; }
};

/// A place in a tensor, which moves on by one step with each access.
template <class T>
class Cursor {
 public:
  __device__ Cursor(T* tensor, const Track& track, const Phase& phase, int channel, int step)
      : track_(track),
        phase_(phase),
        address_(tensor + track.offset(phase.image, channel, phase.first + i64{step} * phase.dilation)),
        step_(step) {}

  /// Zeros outside the row.
  template <class Value = Channels>
  __device__ Value load() {
    const bool present = is_within(step_, phase_.steps_of(track_));
    return Value::load(advance(), present);
  }

  /// Only to steps in [begin, end).
  __device__ void store(const float (&values)[CHANNELS], int begin, int end) {
    const Channels rounded = Channels::rounded(values);
    const bool wanted = is_within(step_ - begin, end - begin);
    T* address = advance();
    if (wanted) rounded.store(address);
  }

 private:
  // Returns the address that it leaves.
  __device__ T* advance() {
    T* address = opaque(address_);
    address_ = address + track_.step * phase_.dilation;
    ++step_;
    return address;
  }

  const Track& track_;
  Phase phase_;
  T* address_;
  int step_;
};

__device__ inline u32 next_mask(Cursor<const TapMask>& masks) {
  return MASKED ? masks.load<Vector<TapMask, 1>>()[0] : all_taps;
}

/// A signal under a batch of DEPTH steps, after its history. That stays packed, in half the registers.
template <bool Used>
class ColumnWindow {
 public:
  /// `cursor` is `history` steps before the first batch.
  __device__ explicit ColumnWindow(const Cursor<const Element>& cursor) : cursor_(cursor) {
#pragma unroll
    for (int step = 0; Used && step < history; ++step) steps_[DEPTH + step] = cursor_.load();
  }

  __device__ void load_batch() {
    if constexpr (!Used) return;
#pragma unroll
    for (int step = 0; step < history; ++step) steps_[step] = steps_[DEPTH + step];
#pragma unroll
    for (int step = 0; step < DEPTH; ++step) steps_[history + step] = cursor_.load();
  }

  [[nodiscard]] __device__ float widened(int step, int channel) const {
    return Used ? steps_[step].widened(channel) : 0;
  }

 private:
  Cursor<const Element> cursor_;
  Channels steps_[history + DEPTH];
};

struct InputWindow {
  ColumnWindow<true> input;
  ColumnWindow<INPUT_GATE> gate;

  __device__ InputWindow(const Stream& stream, const Element* inputs, const Element* gates, const Phase& phase,
                         int channel, int step)
      : input({inputs, stream.input, phase, channel, step}), gate({gates, stream.input_gate, phase, channel, step}) {}

  __device__ void load_batch() {
    input.load_batch();
    gate.load_batch();
  }

  __device__ void widen_into(float (&x)[TAPS], int step, int channel) const {
#pragma unroll
    for (int tap = 0; tap < TAPS; ++tap) {
      x[tap] = InputStage{}(input.widened(step + tap, channel), gate.widened(step + tap, channel));
    }
  }
};

/// Calls `load()` and then `compute(first)` for each batch in [begin, end), which is not empty. The loads close the
/// loop's body. At its start, the assembler saves registers by delaying some until others have come back.
template <class Load, class Compute>
__device__ inline void walk(int begin, int end, Load load, Compute compute) {
  load();
#pragma unroll 1
  for (int first = begin;; load()) {
    compute(first);
    first += DEPTH;
    if (first >= end) break;
  }
}

}  // namespace chanwise::streaming
