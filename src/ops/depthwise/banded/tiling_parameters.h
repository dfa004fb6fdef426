// What the banded kernels share with their planners: how a problem is cut into tiles, and a tile into pieces.
//
// A matrix has 16 rows. Each is a *piece* of one channel: a strip of a few rows of one image. They are 16 images, or
// 16 strips of one image, or anything between; only the lanes' addresses differ.
#pragma once

#include "device/axis.h"
#include "device/tile.h"

namespace chanwise::depthwise {

inline constexpr int pieces = 16;

/// A chunk is the two blocks of columns that one matrix load covers.
inline constexpr int chunk_columns = 2 * block_columns;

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

struct Interval {
  int first;
  int size;
};

/// The inputs that these outputs read, widened to multiples of `unit` and cut to the image.
constexpr Interval inputs_read(const Axis& axis, Pace pace, Interval outputs, int unit) {
  const int low = outputs.first * pace.stride - static_cast<int>(axis.pad);
  const int high = low + (outputs.size - 1) * pace.stride + (static_cast<int>(axis.taps) - 1) * pace.dilation;
  const int first = greater(ceil_div(low, pace.spread), 0) / unit * unit;
  const int end = lesser(round_up(floor_div(high, pace.spread) + 1, unit), static_cast<int>(axis.input));
  return {first, greater(end - first, 0)};
}

/// A block takes a few channels and a run of their tiles, columns first, then rows, then images.
struct Tiling {
  int size[tile_axes] = {};  // of a tile of the output
  Divisor count[tile_axes];  // tiles along each axis
  int tiles = 0;             // of one channel
  int run = 1;               // tiles per block
  int stages = 1;            // with two, a tile is loaded while the one before is used
  int first_stage = 0;       // its offset in shared memory
  int stage_bytes = 0;

  /// A *group* is 16 pieces: 2^image_bits images, and of each the strips that make up a band of rows. Strips take
  /// every `output_step`-th row, so a band has that many groups, its phases.
  int image_bits = 0;
  Divisor row_groups;  // bands times phases in a tile
};

}  // namespace chanwise::depthwise
