// What filter.cu shares with its planner.
#pragma once

#include "device/ring.h"
#include "device/tensor_map.h"
#include "device/tile.h"
#include "ops/depthwise/geometry_parameters.h"

namespace chanwise::depthwise::planes {

inline constexpr int job_pieces = 8;
inline constexpr int most_slots = 4;
inline constexpr int resident_warps = 16;

/// Shared memory starts with the barriers of both rings. Zeros follow, which stand for what lies outside a tile.
inline constexpr int first_zero = 2 * most_slots * Ring::barrier_bytes;
inline constexpr int first_table = first_zero + bank_bytes;

/// A *step* takes two rows of the input to two of the output. A channel's table has a word for each step and each
/// distance between an input's column and an output's: the taps of two rows. The odd pitch avoids bank conflicts.
constexpr int table_pitch(int steps) { return 4 * (steps | 1); }
constexpr int table_columns(int diagonals) { return block_columns * (diagonals + 1) - 1; }

/// With so many steps, a halo is deep enough to be worth code that skips it.
inline constexpr int least_skipping_steps = 7;

/// The extent of a tile of inputs or of results. A *cell* is a block of 8 columns, with all the tile's channels.
struct Cells {
  Divisor blocks;
  Divisor rows;
  int count = 0;
};

struct Parameters {
  TensorMap input;
  TensorMap output;
  Geometry geometry;  // with the batch as its first axis
  Ring inputs;
  Ring results;
  int spare = 0;  // the offset of 16 bytes for each thread
  Cells input_cells;
  Cells result_cells;

  // A thread block keeps to one group of channels, and takes every `sharers`-th of its tiles. Those are numbered by
  // columns first, and by images last.
  int channels = 0;
  Divisor groups;
  int sharers = 0;
  int tiles = 0;
  Divisor tiles_across;
  Divisor tiles_down;

  // A tile's pieces are numbered by images first, then by blocks and by strips.
  Divisor images;
  int pieces = 0;

  int first_column = 0;  // at which the first block of results starts to read
  int diagonals = 0;
  Divisor row_dilation;
  Divisor column_dilation;
  bool has_bias = false;
};

}  // namespace chanwise::depthwise::planes
