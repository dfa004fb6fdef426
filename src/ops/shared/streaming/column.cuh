// A thread that walks along the steps of CHANNELS neighbouring channels, DEPTH steps at a time.
#pragma once

#include "ops/shared/streaming/filter.cuh"

namespace chanwise::streaming {

using Channels = Vector<Element, CHANNELS>;

__device__ inline int first_channel(const Stream& stream, const WorkRange& share) {
  return ((share.group << stream.lane_bits) + (thread_index() & ((1 << stream.lane_bits) - 1))) * CHANNELS;
}

/// A place in a tensor, which moves on by one step with each access.
template <class T>
class Cursor {
 public:
  __device__ Cursor(T* tensor, const Track& track, int image, int channel, int step)
      : track_(track), address_(tensor + track.offset(image, channel, step)), step_(step) {}

  /// Zeros outside the row.
  template <class Value = Channels>
  __device__ Value load() {
    const bool present = is_within(step_, track_.steps);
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
    address_ = address + track_.step;
    ++step_;
    return address;
  }

  const Track& track_;
  T* address_;
  int step_;
};

__device__ inline u32 next_mask(Cursor<const TapMask>& masks) {
  return MASKED ? masks.load<Vector<TapMask, 1>>()[0] : all_taps;
}

/// The input under a batch of DEPTH steps. Its history stays packed, in half the registers.
class InputWindow {
 public:
  /// `cursor` is `history` steps before the first batch.
  __device__ explicit InputWindow(const Cursor<const Element>& cursor) : cursor_(cursor) {
#pragma unroll
    for (int step = 0; step < history; ++step) steps_[DEPTH + step] = cursor_.load();
  }

  __device__ void load_batch() {
#pragma unroll
    for (int step = 0; step < history; ++step) steps_[step] = steps_[DEPTH + step];
#pragma unroll
    for (int step = 0; step < DEPTH; ++step) steps_[history + step] = cursor_.load();
  }

  __device__ void widen_into(float (&x)[TAPS], int step, int channel) const {
#pragma unroll
    for (int tap = 0; tap < TAPS; ++tap) x[tap] = steps_[step + tap].widened(channel);
  }

 private:
  Cursor<const Element> cursor_;
  Channels steps_[history + DEPTH];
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
