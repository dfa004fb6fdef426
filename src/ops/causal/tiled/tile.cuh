// A block's tiles in shared memory, and their way from and to tensors of any layout.
//
// Constants: ALONG_STEPS  whether neighbouring lanes move neighbouring steps, rather than channels
//            GRAIN        how many of those are one access
#pragma once

#include "device/vector.cuh"
#include "ops/causal/common.cuh"
#include "ops/causal/tiled/tiled_parameters.h"

namespace chanwise::causal::tiled {

inline constexpr Tile tile{TAPS, LINES, RUNS, SPACING};
inline constexpr int tile_threads = tile.threads();
inline constexpr int tile_steps = tile.steps();
inline constexpr int reach = tile.reach();
inline constexpr int chunks = tile.chunks();
inline constexpr int neighbours = tile.neighbours();

// A thread moves patches of some lines by some steps. The lines of a patch lie `line_groups` apart, so that its
// neighbours' fall into other banks.
inline constexpr int patch_lines = ALONG_STEPS ? 1 : GRAIN;
inline constexpr int patch_steps = ALONG_STEPS ? GRAIN : 4;
inline constexpr int patch_size = patch_lines * patch_steps;
inline constexpr int patches = run / patch_size;
inline constexpr int line_groups = LINES / patch_lines;
static_assert(run % patch_size == 0 && LINES % 8 == 0);

/// Which of its block's channels a line holds.
__device__ inline int channel_of(int line) { return line % line_groups * patch_lines + line / line_groups; }

/// The latest `Steps` steps of each line, as floats. No step lies more than three times that before 0.
template <int Offset, int Steps>
struct Ring {
  template <int Count, int Spacing = 1>
  __device__ static void read(float* to, int line, int step) {
    using Piece = Vector<float, Spacing == 1 ? lesser(Count, 4) : 1>;
    const int address = address_of(line, step);
#pragma unroll
    for (int first = 0; first < Count; first += Piece::count) {
      const auto piece = load_shared<Piece>(address + first * Spacing * 4);
#pragma unroll
      for (int index = 0; index < Piece::count; ++index) to[first + index] = piece[index];
    }
  }

  template <int Count, int Spacing = 1>
  __device__ static void write(const float* from, int line, int step) {
    using Piece = Vector<float, Spacing == 1 ? lesser(Count, 4) : 1>;
    const int address = address_of(line, step);
#pragma unroll
    for (int first = 0; first < Count; first += Piece::count) {
      store_shared(address + first * Spacing * 4, Piece::rounded(from + first));
    }
  }

 private:
  __device__ static int address_of(int line, int step) {
    return Offset + line * Tile::pitch_of(Steps) + static_cast<int>(static_cast<u32>(step + 3 * Steps) % Steps * 4);
  }
};

using Taps = Ring<0, chunks * run>;  // by their lag
using Inputs = Ring<tile.input_offset(), tile_steps + reach>;
using Results = Ring<tile.result_offset(), tile_steps>;

/// A segment of a row, in a block's channels. Steps count along the row.
struct Segment {
  const March& march;
  int first_channel;
  int image;
  int phase;
  int steps;  // of the row
  int first_tile;
  int end_tile;

  __device__ Segment(const March& all, int group, int number) : march(all), first_channel(group * LINES) {
    first_tile = all.row_segments.take_from(number) * all.segment_tiles;
    end_tile = lesser(first_tile + all.segment_tiles, all.row_tiles);
    phase = all.phases.take_from(number);
    image = number;
    steps = all.phases.quotient(static_cast<int>(all.shape.steps) - 1 - phase) + 1;
  }

  [[nodiscard]] __device__ i64 image_step(int step) const { return phase + i64{step} * march.phases.value; }
};

/// One of a thread's patches of the tile that starts at some step. Its values count the steps fastest.
class Patch {
 public:
  using Access = Vector<Element, GRAIN>;
  static constexpr int accesses = patch_size / GRAIN;

  struct Values {
    Access vectors[accesses] = {};

    __device__ float operator[](int index) const { return vectors[index % accesses].widened(index / accesses); }
  };

  __device__ Patch(const Segment& segment, int first_step, int index) : segment_(segment) {
    // A lane's two 16-byte pieces of a line would share banks with its neighbours', so lanes alternate between lines.
    constexpr u32 across = ALONG_STEPS ? ceil_div(GRAIN, 4) : line_groups;
    constexpr u32 along = tile_steps / patch_steps;
    const u32 number = thread_index() + index * tile_threads;
    line_ = static_cast<int>(number % across + (ALONG_STEPS ? number / (across * along) * across : 0));
    step_ = first_step + static_cast<int>(number / across % along) * patch_steps;
  }

  /// Zeros outside the tensor, and if it is not `Used`. `Prefetches` asks the L2 cache for the same patch of the tile
  /// before.
  template <bool Used = true, bool Prefetches = false>
  [[nodiscard]] __device__ Values load(const Element* tensor, const Signal& signal) const {
    Values values;
    if constexpr (!Used) return values;
    const Element* address = first_in(tensor, signal);
#pragma unroll
    for (int access = 0; access < accesses; ++access, address += pitch_in(signal)) {
      values.vectors[access] = Access::load(address, has(access));
      if (Prefetches) prefetch_if(has(access - tile_steps), address - pitch_in(signal) * tile_steps);
    }
    return values;
  }

  /// Stores `value_of(index)`.
  template <class ValueOf>
  __device__ void store(Element* tensor, const Signal& signal, const ValueOf& value_of) const {
    Element* address = first_in(tensor, signal);
#pragma unroll
    for (int access = 0; access < accesses; ++access, address += pitch_in(signal)) {
      float values[GRAIN];
#pragma unroll
      for (int index = 0; index < GRAIN; ++index) values[index] = value_of(index * accesses + access);
      if (has(access)) Access::rounded(values).store(address);
    }
  }

  template <class From>
  __device__ void read(float (&values)[patch_size]) const {
#pragma unroll
    for (int line = 0; line < patch_lines; ++line) {
      From::template read<patch_steps>(values + line * patch_steps, line_ + line * line_groups, step_);
    }
  }

  template <class To>
  __device__ void write(const float (&values)[patch_size]) const {
#pragma unroll
    for (int line = 0; line < patch_lines; ++line) {
      To::template write<patch_steps>(values + line * patch_steps, line_ + line * line_groups, step_);
    }
  }

 private:
  [[nodiscard]] __device__ int channel() const { return segment_.first_channel + line_ * patch_lines; }
  [[nodiscard]] __device__ bool has(int later) const {
    return static_cast<u32>(step_ + later) < static_cast<u32>(segment_.steps) &&
           channel() < static_cast<int>(segment_.march.shape.channels);
  }
  [[nodiscard]] __device__ i64 pitch_in(const Signal& signal) const {
    return ALONG_STEPS && GRAIN > 1 ? 1 : signal.step * segment_.march.phases.value;
  }
  template <class T>
  [[nodiscard]] __device__ T* first_in(T* tensor, const Signal& signal) const {
    const i64 step = ALONG_STEPS && GRAIN > 1 ? step_ : segment_.image_step(step_) * signal.step;
    return opaque(tensor + signal.offset(segment_.image, channel()) + step);
  }

  const Segment& segment_;
  int line_;
  int step_;
};

/// A tile of a signal, times its gate if it is `Gated`, on its way to shared memory.
template <bool Gated>
class Incoming {
 public:
  /// Only starts the loads, so that those of several signals are in flight together.
  __device__ Incoming(const Segment& segment, int first_step, const Element* tensor, const Signal& signal,
                      const Element* gate, const Signal& gate_signal)
      : segment_(segment), first_step_(first_step) {
#pragma unroll
    for (int index = 0; index < patches; ++index) {
      const Patch patch(segment, first_step, index);
      values_[index] = patch.load<true, true>(tensor, signal);
      gates_[index] = patch.load<Gated, true>(gate, gate_signal);
    }
  }

  template <class To>
  __device__ void write() const {
#pragma unroll
    for (int index = 0; index < patches; ++index) {
      float values[patch_size];
#pragma unroll
      for (int i = 0; i < patch_size; ++i) values[i] = Store<float, Gated>{}(values_[index][i], gates_[index][i]);
      Patch(segment_, first_step_, index).write<To>(values);
    }
  }

 private:
  const Segment& segment_;
  int first_step_;
  Patch::Values values_[patches];
  Patch::Values gates_[patches];
};

/// Puts the initial states in place of the zeros before a row, in the tile of x that has just been written. All
/// threads call it.
__device__ inline void write_states(const Segment& segment, int first_step, const State* states) {
  if (!STATES || first_step >= 0) return;
  const Convolution& shape = segment.march.shape;
  sync_block();
  const int line = thread_index() % LINES;
  const int channel = segment.first_channel + channel_of(line);
  const int end =
      channel < shape.channels && shape.initial_states.present ? lesser(first_step + tile_steps, 0) : -reach;
#pragma unroll 4
  for (int step = greater(first_step, (1 - TAPS) * SPACING) + thread_index() / LINES; step < end;
       step += tile_threads / LINES) {
    const i64 slot = shape.history + segment.image_step(step);
    const float state = value_at(states, shape.initial_states.offset(segment.image, channel, slot));
    Inputs::write<1>(&state, line, step);
  }
}

/// Copies the block's filters to shared memory.
__device__ inline void write_taps(const Convolution& shape, int group, const Weight* weight) {
#pragma unroll 4
  for (int index = thread_index(); index < LINES * chunks * run; index += tile_threads) {
    const int line = index / (chunks * run);
    const int lag = index % (chunks * run);
    const int channel = group * LINES + channel_of(line);
    const bool exists = lag < TAPS && channel < shape.channels;
    const float tap = exists ? value_at(weight, shape.filters.offset(channel, TAPS - 1 - lag)) : 0;
    Taps::write<1>(&tap, line, lag);
  }
}

}  // namespace chanwise::causal::tiled
