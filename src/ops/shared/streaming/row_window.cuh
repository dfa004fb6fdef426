// Whole aligned vectors in and out of rows that start anywhere.
//
// A thread's run of steps is aligned in the tensor that it writes. What it reads comes as the aligned vectors that
// cover it, shifted into place in registers. With ALIGNED, every row starts and ends on a vector, so the shift is known
// and costs nothing.
#pragma once

#include "ops/shared/streaming/filter.cuh"

namespace chanwise::streaming {

inline constexpr int run = 16 / sizeof(Element);

/// How many elements `step` of a row lies past the start of a vector.
template <class T>
__device__ inline int phase_of(const T* row, int step) {
  return static_cast<int>((static_cast<u32>(reinterpret_cast<u64>(row)) / sizeof(T) + step) % run);
}

/// One channel's row in each image.
template <class T>
class Rows {
 public:
  __device__ Rows(T* tensor, const Track& track, int channel)
      : track_(track), tensor_(tensor), first_(opaque(tensor + track.offset(0, channel))) {}

  __device__ T* operator[](u32 image) const { return first_ + image * track_.image; }
  [[nodiscard]] __device__ int steps() const { return track_.steps; }

  /// Whether these addresses lie between the tensor's first and last element.
  [[nodiscard]] __device__ bool spans(const T* address, int count) const {
    return address >= tensor_ + track_.lowest && address <= tensor_ + (track_.highest + 1 - count);
  }

 private:
  const Track& track_;
  T* tensor_;
  T* first_;
};

/// A thread's steps of its channel.
struct Run {
  int image;
  int start;

  /// Aligned in `written`, if there is such a tensor. Segments past the end repeat the last, so that their loads need
  /// no test.
  __device__ static Run of(const Stream& stream, int segment, const Rows<Element>& written) {
    int image = lesser(segment, stream.segments - 1);
    const int start = stream.segments_per_image.take_from(image) * run;
    return {image, start - (ALIGNED || !WRITES_STEPS ? 0 : phase_of(written[image], 0))};
  }
};

/// `Count` steps of a row, from `Offset` past the start of a run. Those outside the row are zero, and all are unless
/// the window is `Used`.
template <class T, int Offset, int Count, bool Used = true>
class RowWindow {
 public:
  /// Only starts the loads, so that those of several windows are in flight together.
  __device__ void request(const Rows<const T>& rows, const Run& at) {
    if constexpr (!Used) return;
    const T* row = rows[at.image];
    steps_ = rows.steps();
    first_ = at.start + Offset;
    shift_ = ALIGNED ? most_shift : phase_of(row, first_);
    const int first_loaded = first_ - shift_;
    const T* address = row + first_loaded;
    if (ALIGNED || rows.spans(address, vector_count * run)) {
#pragma unroll
      for (int index = 0; index < vector_count; ++index) {
        const bool present = !ALIGNED || is_within(first_loaded + index * run, steps_);
        vectors_[index] = Piece::load(address + index * run, present);
      }
    } else {
      load_one_by_one(row);
    }
  }

  /// Puts the elements in place.
  __device__ void settle() {
    if constexpr (Used && !ALIGNED) {
      shift_by<run / 2>();
      if (first_ < 0 || first_ + Count > steps_) clear_outside();
    }
  }

  __device__ T operator[](int index) const { return vectors_[place_of(index) / run][place_of(index) % run]; }
  [[nodiscard]] __device__ float widened(int index) const {
    return vectors_[place_of(index) / run].widened(place_of(index) % run);
  }

 private:
  using Piece = Vector<T, run>;
  static constexpr int most_shift = ALIGNED ? Offset - floor_div(Offset, run) * run : run - 1;
  static constexpr int vector_count = ceil_div(most_shift + Count, run);
  static constexpr int per_word = run / Piece::word_count;

  static constexpr int place_of(int index) { return ALIGNED ? index + most_shift : index; }
  __device__ auto& word(int index) { return vectors_[index / Piece::word_count].words[index % Piece::word_count]; }

  // For the two ends of the tensor, where a whole vector would reach outside it.
  __device__ void load_one_by_one(const T* row) {
    shift_ = 0;
#pragma unroll
    for (int index = 0; index < Count; ++index) {
      if (!is_within(first_ + index, steps_)) continue;
      if constexpr (Piece::per_word == 2) {
        word(index / 2) |= u32{load_global(reinterpret_cast<const u16*>(row) + first_ + index)} << index % 2 * 16;
      } else {
        word(index) = load_global(row + first_ + index);
      }
    }
  }

  // A barrel shifter: one round of selections for each bit of the shift.
  template <int Distance>
  __device__ void shift_by() {
    constexpr int last = vector_count * Piece::word_count - 1;
#pragma unroll
    for (int index = 0; index < ceil_div(Count + Distance - 1, per_word); ++index) {
      if constexpr (Distance < per_word) {
        word(index) = static_cast<u32>((u64{word(lesser(index + 1, last))} << 32 | word(index)) >> (shift_ & 1) * 16);
      } else {
        word(index) = (shift_ & Distance) != 0 ? +word(lesser(index + Distance / per_word, last)) : +word(index);
      }
    }
    if constexpr (Distance > 1) shift_by<Distance / 2>();
  }

  __device__ void clear_outside() {
#pragma unroll
    for (int index = 0; index < Count; ++index) {
      if (is_within(first_ + index, steps_)) continue;
      if constexpr (Piece::per_word == 2) {
        word(index / 2) &= 0xffff0000U >> index % 2 * 16;
      } else {
        word(index) = 0;
      }
    }
  }

  Piece vectors_[vector_count] = {};
  int steps_ = 0;
  int first_ = 0;
  int shift_ = 0;
};

/// With DILATED, the taps are further apart than a run is long, so a window has a piece of the row for each. Otherwise
/// SPACING is the dilation.
__device__ inline int dilation_of(const Stream& stream) { return DILATED ? stream.dilation.value : SPACING; }

/// How many steps this place in a TapWindow lies past its first.
__device__ inline int distance_of(const Stream& stream, int index) {
  return DILATED ? index / run * dilation_of(stream) + index % run : index;
}

/// What a run's taps meet. `First` is the offset of the first, and `Further` how many follow, in dilations.
template <class T, int First, int Further, bool Used = true>
class TapWindow {
 public:
  __device__ void request(const Stream& stream, const Rows<const T>& rows, const Run& at) {
#pragma unroll
    for (int index = 0; index < piece_count; ++index) {
      pieces_[index].request(rows, {at.image, at.start + (DILATED ? (First + index) * dilation_of(stream) : 0)});
    }
  }

  __device__ void settle() {
#pragma unroll
    for (auto& piece : pieces_) piece.settle();
  }

  __device__ T operator[](int index) const { return pieces_[index / piece_steps][index % piece_steps]; }
  [[nodiscard]] __device__ float widened(int index) const {
    return pieces_[index / piece_steps].widened(index % piece_steps);
  }

 private:
  static_assert(!DILATED || SPACING == run);
  static constexpr int piece_count = DILATED ? Further + 1 : 1;
  static constexpr int piece_steps = DILATED ? run : run + Further * SPACING;

  RowWindow<T, DILATED ? 0 : First * SPACING, piece_steps, Used> pieces_[piece_count];
};

/// Writes the part of a run that lies in its row. `Leads` tells whether these are the rows that runs are aligned in.
template <bool Leads = true>
__device__ inline void store_run(const Rows<Element>& rows, const Run& at, const float (&values)[run]) {
  const auto vector = Vector<Element, run>::rounded(values);
  Element* row = rows[at.image];
  if (ALIGNED || (at.start >= 0 && at.start + run <= rows.steps() && (Leads || phase_of(row, at.start) == 0))) {
    vector.store(row + at.start);
  } else {
#pragma unroll
    for (int index = 0; index < run; ++index) {
      if (is_within(at.start + index, rows.steps())) store_global(row + at.start + index, vector[index]);
    }
  }
}

}  // namespace chanwise::streaming
