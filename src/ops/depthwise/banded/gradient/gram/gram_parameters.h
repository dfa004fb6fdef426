// What the kernels of the Gram product share with their planner.
#pragma once

#include "device/ring.h"
#include "ops/depthwise/banded/tiling_parameters.h"
#include "ops/shared/partial_sums_parameters.h"

namespace chanwise::depthwise::gradient::gram {

inline constexpr int loaders = 4;  // warps, which follow the multipliers

/// Of a thread. With the channels innermost, the loaders transpose in registers.
constexpr int loader_registers(bool channels_last) { return channels_last ? 88 : 56; }
constexpr int multiplier_registers(bool channels_last, int multipliers) {
  const int groups = multipliers / 4, at_launch = 512 / (groups + 1) & -8;
  return (at_launch * (groups + 1) - loader_registers(channels_last)) / groups & -8;
}

/// Shared memory holds a block of zeros, the ring's barriers, the totals, and then the ring's slots.
inline constexpr int most_slots = 8;
inline constexpr int totals_offset = block_bytes + most_slots * Ring::barrier_bytes;

/// The columns of the input that a warp's product takes.
inline constexpr int span_columns = 2 * block_columns;

/// The rows or the columns. Output i meets the input at a *distance* of tap - pad from i.
struct Reach {
  int input;
  int output;
  int taps;
  int pad;

  /// Of the taps that meet anything.
  [[nodiscard]] constexpr int first() const { return greater(-pad, 1 - output); }
  [[nodiscard]] constexpr int last() const { return lesser(taps - pad, input) - 1; }
  [[nodiscard]] constexpr int count() const { return last() - first() + 1; }

  /// The same, in units of two.
  [[nodiscard]] constexpr Reach in_pairs() const {
    const int before = -floor_div(first(), 2);
    return {input / 2, output / 2, before + ceil_div(last(), 2) + 1, before};
  }
};

/// A *job* is every `sets`-th distance between the *lines* of one channel's operands. A line is a row, or for a
/// warpgroup a pair of rows.
struct Job {
  Reach rows;
  Reach columns;
  int sets;
  bool paired;

  [[nodiscard]] constexpr int warps() const { return paired ? 4 : 1; }
  [[nodiscard]] constexpr Reach lines() const { return paired ? rows.in_pairs() : rows; }
  [[nodiscard]] constexpr int distances() const { return ceil_div(lines().count(), sets); }

  [[nodiscard]] constexpr int spans() const { return ceil_div(columns.input, span_columns); }
  /// Of a line of the gradient.
  [[nodiscard]] constexpr int blocks() const { return ceil_div((paired ? 2 : 1) * columns.output, block_columns); }

  /// How many lines of the input a warpgroup has room for. The assembler keeps its factors and sums above register 23.
  [[nodiscard]] constexpr int held_lines(int registers, int terms) const {
    return (registers - 24 - 4 * distances() * blocks()) / (4 * terms);
  }

  /// A warp has totals for each row of each of its lines: `diagonals` blocks of 8 distances from this one on. In the
  /// gradient's second row, they are as far from a multiple of 8 as the row's start is.
  [[nodiscard]] constexpr int first_total(int row) const {
    return columns.first() - ((columns.first() - row * columns.output) & (block_columns - 1));
  }
  [[nodiscard]] constexpr int diagonals() const {
    return (columns.last() - lesser(first_total(0), first_total(paired ? 1 : 0))) / block_columns + 1;
  }
  [[nodiscard]] constexpr int bias_offset() const {
    return 4 * block_columns * (paired ? 2 : 1) * distances() * diagonals();
  }
  [[nodiscard]] constexpr int total_bytes() const { return bias_offset() + 4; }
};

/// With the columns innermost, a warp copies so many vectors of 16 bytes of each image at a time.
inline constexpr int unit_vectors = 8;

/// A tile has two halves, each with a block of 16 bytes for each pixel of each channel.
struct Operand {
  i64 image_stride = 0;
  int pixel_stride = 0;
  int offset = 0;  // in a slot
  int half_pitch = 0;
};

/// An *item* is a few channels, over a run of tiles. Items are numbered by their channels, then by their part.
struct Parameters {
  FilterSums sums;
  Operand input;
  Operand gradient;
  Ring ring;
  int line_pitch = 0;  // of the gradient
  int images = 0;
  int items = 0;
  Divisor channel_groups;
  int run = 0;       // of images
  int kept_run = 0;  // the most tiles whose sums stay in registers
  Divisor crews;     // of loaders, which take the tiles in turn
  int crew_warps = 0;
};

}  // namespace chanwise::depthwise::gradient::gram
