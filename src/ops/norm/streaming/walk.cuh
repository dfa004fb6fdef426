// A thread's walk down the rows of its lane. walk_parameters.h has the terms.
//
// Constants: THREADS, RESIDENT_BLOCKS
//            GRAIN        elements in a lane
//            WIDTH        GRAIN, or 1 if a lane has one channel
//            CONSECUTIVE  whether a lane's channels are consecutive, so that their numbers load as aligned vectors
//            UNROLL       rows that a thread loads before it uses one
//            PLANAR       a bit for each stream that is
//            BRANCH       whether there is a second input
#pragma once

#include "device/index.cuh"
#include "device/vector.cuh"
#include "ops/norm/definition.h"
#include "ops/norm/streaming/block_sums.cuh"

namespace chanwise::norm {

inline constexpr int sides = BRANCH ? 2 : 1;

using Piece = Vector<Element, GRAIN>;

/// The column of a lane's element.
constexpr int column_of(int element) { return WIDTH == 1 ? 0 : element; }

/// A number for each of a lane's columns.
struct PerColumn {
  Sum values[WIDTH] = {};

  __device__ Sum operator[](int element) const { return values[column_of(element)]; }
};

/// The rows that a thread loads together.
struct Batch {
  Index first, step, rows;
  int image, pixel;  // of the first, with both layouts

  [[nodiscard]] __device__ Index row(int index) const { return first + index * step; }
  [[nodiscard]] __device__ bool has(int index) const { return PLANAR != 0 || row(index) < rows; }
};

/// One lane of a batch.
struct Pieces {
  Piece rows[UNROLL];
};

/// One lane of an operand.
template <class T, int Stream>
class Lane {
 public:
  __device__ Lane(T* first, const Steps& steps)
      : first_(first), steps_(steps), row_bytes_(static_cast<Index>(steps.row * i64{sizeof(T)})) {}

  [[nodiscard]] __device__ Pieces load(const Batch& batch) const {
    Pieces pieces;
    if constexpr (is_planar) {
      Run runs[GRAIN];
#pragma unroll
      for (int column = 0; column < GRAIN; ++column) runs[column] = Run::load(run_address(batch, column));
      transpose(runs, pieces.rows);
    } else {
#pragma unroll
      for (int i = 0; i < UNROLL; ++i) pieces.rows[i] = Piece::load(row_address(batch.row(i)), batch.has(i));
    }
    return pieces;
  }

  /// Takes a batch's rows in their order.
  __device__ void store(const Batch& batch, int index, const Piece& piece) {
    if constexpr (is_planar) {
      waiting_.rows[index] = piece;
      if (index < UNROLL - 1) return;
      Run runs[GRAIN];
      transpose(waiting_.rows, runs);
#pragma unroll
      for (int column = 0; column < GRAIN; ++column) runs[column].store(run_address(batch, column));
    } else {
      piece.store(row_address(batch.row(index)));
    }
  }

 private:
  using Run = Vector<Element, UNROLL>;
  static constexpr bool is_planar = (PLANAR >> Stream & 1) != 0;

  // One instruction, if the compiler cannot widen the factors beforehand.
  [[nodiscard]] __device__ T* row_address(Index row) const {
    using Byte = Choose<is_same<T, Element>, char, const char>;
    return reinterpret_cast<T*>(reinterpret_cast<Byte*>(first_) + i64{opaque(row)} * opaque(row_bytes_));
  }
  [[nodiscard]] __device__ T* run_address(const Batch& batch, int column) const {
    return opaque(first_ + batch.image * steps_.image + batch.pixel) + column * steps_.column;
  }

  T* first_;
  const Steps& steps_;
  Index row_bytes_;
  Pieces waiting_;
};

class Walker {
 public:
  __device__ explicit Walker(const Streams& streams) : streams_(streams), walk_(streams.walk), place_(walk_.block) {
    const Walk& walk = streams.walk;
    group_ = static_cast<int>(walk.descending ? block_count() - 1 - block_index() : block_index());
    tile_ = walk.tiles.take_from(group_);
    part_ = walk.parts.take_from(group_);
    lane_ = i64{tile_} * walk.block.lanes + place_.lane;
    is_idle_ = place_.lane >= walk.block.lanes || place_.level >= walk.block.depth || lane_ >= walk.lanes;
  }

  [[nodiscard]] __device__ int group() const { return group_; }

  template <int Stream, class T>
  [[nodiscard]] __device__ Lane<T, Stream> lane_of(T* operand) const {
    const Steps& steps = streams_.steps[Stream];
    return {opaque(operand + group_ * steps.group + lane_ * steps.lane), steps};
  }

  /// An idle thread gets a valid one too.
  [[nodiscard]] __device__ int channel(int column) const {
    if (CONSECUTIVE) return (is_idle_ ? 0 : static_cast<int>(lane_) * WIDTH) + column;
    int slot = tile_ * walk_.block.slots + walk_.block.span.quotient(place_.lane * WIDTH + column);
    return walk_.channels.take_from(slot);
  }

  /// From a row of the moments, or of a correction.
  [[nodiscard]] __device__ PerColumn numbers(const Sum* table, int row) const {
    constexpr int run = CONSECUTIVE ? lesser<int>(WIDTH, 16 / sizeof(Sum)) : 1;
    PerColumn numbers;
#pragma unroll
    for (int column = 0; column < WIDTH; column += run) {
      const auto vector = Vector<Sum, run>::load(table + i64{row} * walk_.channels.value + channel(column));
#pragma unroll
      for (int i = 0; i < run; ++i) numbers.values[column + i] = vector[i];
    }
    return numbers;
  }

  /// Calls `use(batch, index, load(batch))` for each of the thread's rows.
  template <class Fetch, class Use>
  __device__ void each_row(const Fetch& load, const Use& use) const {
    if (is_idle_) return;
    const auto rows = static_cast<Index>(walk_.rows), turns = static_cast<Index>(walk_.turns);
    const Index depth = walk_.block.depth, batch_rows = UNROLL * depth;
    Index step = (walk_.interleaved ? walk_.parts.value : 1) * batch_rows;
    Index first = (walk_.interleaved ? part_ : part_ * turns) * batch_rows + place_.level * (PLANAR != 0 ? UNROLL : 1);
    if (walk_.descending) first += (turns - 1) * step, step = -step;
#pragma unroll 1
    for (Index turn = 0; turn < turns; ++turn, first += step) {
      if (PLANAR != 0 && first >= rows) continue;
      Batch batch{first, PLANAR != 0 ? 1 : depth, rows, static_cast<int>(first), 0};
      if constexpr (PLANAR != 0) batch.pixel = walk_.pixels.take_from(batch.image);
      const auto loaded = load(batch);
#pragma unroll
      for (int i = 0; i < UNROLL; ++i) {
        if (batch.has(i)) use(batch, i, loaded);
      }
    }
  }

  /// Adds up the block's sums, and stores them as its part of (fields, groups, parts, slots).
  template <class Sums>
  __device__ void store_part(Sums (&own)[WIDTH], Sum* parts) const {
    const i64 field_step = i64{walk_.groups} * walk_.parts.value * walk_.slots;
    const int first = tile_ * walk_.block.slots;
    Sum* const part = parts + (i64{group_} * walk_.parts.value + part_) * walk_.slots + first;
    add_up_block<CONSECUTIVE>(walk_.block, own, [&](int slot, Sums total) {
      if (first + slot >= walk_.slots) return;
      each_field(total, [&](int field, Sum value) { store_global(part + field * field_step + slot, value); });
    });
  }

 private:
  const Streams& streams_;
  const Walk& walk_;
  Place place_;
  int tile_, part_, group_;
  i64 lane_;
  bool is_idle_;
};

}  // namespace chanwise::norm
