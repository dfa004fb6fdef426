#pragma once

#include "ops/depthwise/banded/tiling_parameters.h"
#include "ops/depthwise/geometry_parameters.h"

namespace chanwise::depthwise {

/// The 8x8 blocks of a filter row's banded matrix that are not all zero. Input block b and output block j meet on
/// diagonal spread * b - stride * j.
struct Band {
  Pace pace;
  int first;
  int last;

  [[nodiscard]] constexpr int diagonal(int input_block, int output_block) const {
    return pace.spread * input_block - pace.stride * output_block;
  }
  [[nodiscard]] constexpr bool holds(int diagonal) const { return diagonal >= first && diagonal <= last; }

  /// A filter row is kept as one word for each position in the band: the two taps that neighbouring inputs meet there.
  /// Every lane's share of every block is then one aligned word, and no two lanes conflict.
  [[nodiscard]] constexpr int word(int diagonal, int input, int output) const {
    return block_columns * (diagonal - first) + pace.spread * input + pace.stride * (block_columns - 1 - output);
  }
  [[nodiscard]] constexpr int words() const { return word(last, block_columns - 2, 0) + 1; }

  /// The chunks that a job of this many output blocks reads, counted from the input of its first column.
  [[nodiscard]] constexpr int first_chunk() const { return floor_div(ceil_div(first, pace.spread), 2); }
  [[nodiscard]] constexpr int last_chunk(int blocks) const {
    return floor_div(last + pace.stride * (blocks - 1), 2 * pace.spread);
  }
};

struct BandedFilter {
  Geometry geometry;
  Tiling tiling;
  TileLayout input;
  TileLayout output;     // a channel's results overwrite its input
  Divisor column_jobs;   // across a tile
  Divisor jobs;          // per channel of a tile; one warp takes each
  int team_count = 1;    // channels that are worked on at once
  Divisor filter_walks;  // per column of a channel's filter
  bool has_bias = false;
};

}  // namespace chanwise::depthwise
