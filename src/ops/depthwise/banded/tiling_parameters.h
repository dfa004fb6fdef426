// What the banded kernels share with their planners: the band, and how a problem is cut into tiles and pieces.
//
// One side of every matrix product runs over 16 *pieces* of one channel. A piece is a strip of a few rows of one slice.
// The 16 are as many slices, or as many strips of one slice, or anything between; only the lanes' addresses differ.
#pragma once

#include "device/axis.h"
#include "device/tile.h"

namespace chanwise::depthwise {

inline constexpr int pieces = 16;

/// A signal can be *folded* into rows of this many columns, so that one of them has enough pieces. Its filter is then a
/// plane whose rows overlap: tap (r, s) is the signal's tap r * fold_columns + s + fold_origin, or zero if there is
/// none.
inline constexpr int fold_columns = 16;

constexpr int fold_origin(const Axis& signal, const Axis& rows) {
  return static_cast<int>(signal.pad - rows.pad * fold_columns) - (fold_columns - 1);
}

/// The part of an Axis that is compiled in.
struct Pace {
  int stride = 1;
  int dilation = 1;
  int spread = 1;

  /// Stepping the output by `output_step` moves the input as far as stepping the tap by `tap_step` does: by
  /// `input_step`. So one row in registers serves several outputs, each through another tap.
  [[nodiscard]] constexpr int period() const {
    int period = dilation;
    while (period % (stride * spread) != 0) period += dilation;
    return period;
  }
  [[nodiscard]] constexpr int output_step() const { return period() / stride; }
  [[nodiscard]] constexpr int tap_step() const { return period() / dilation; }
  [[nodiscard]] constexpr int input_step() const { return period() / spread; }
};

/// A filter row is a banded matrix from input columns to output columns. Input block b and output block j meet on
/// diagonal block_step * b - stride * j; these are the diagonals whose blocks are not all zero.
struct Band {
  Pace pace;
  int first;
  int last;
  int width = block_columns;  // of an input block, which in int8 is twice that of an output block

  [[nodiscard]] constexpr int block_step() const { return pace.spread * width / block_columns; }
  /// The inputs in a word.
  [[nodiscard]] constexpr int word_columns() const { return width / 4; }
  [[nodiscard]] constexpr int diagonal(int input_block, int output_block) const {
    return block_step() * input_block - pace.stride * output_block;
  }
  [[nodiscard]] constexpr bool holds(int diagonal) const { return diagonal >= first && diagonal <= last; }
};

struct Interval {
  int first;
  int size;
};

/// The inputs that these outputs read, widened to multiples of `unit` and cut to the image.
constexpr Interval inputs_read(const Axis& axis, Pace pace, Interval outputs, int unit) {
  const int low = outputs.first * pace.stride - static_cast<int>(axis.pad);
  const int high = low + (outputs.size - 1) * pace.stride + (static_cast<int>(axis.taps) - 1) * pace.dilation;
  const int first = floor_div(greater(ceil_div(low, pace.spread), 0), unit) * unit;
  const int end = lesser(round_up(floor_div(high, pace.spread) + 1, unit), static_cast<int>(axis.input));
  return {first, greater(end - first, 0)};
}

/// Tiles are numbered by columns first, then rows, slices and volumes.
struct Tiling {
  int extent[tile_axes] = {};  // of the output
  int size[tile_axes] = {};    // of its tiles
  Divisor count[tile_axes];    // of tiles
  int tiles = 0;               // of one channel

  /// A *group* is 16 pieces: 2^slice_bits slices, and of each the strips that make up a band of rows. Strips take
  /// every `output_step`-th row, so a band has that many groups, its phases.
  int slice_bits = 0;
  Divisor row_groups;  // bands times phases in a tile
};

}  // namespace chanwise::depthwise
