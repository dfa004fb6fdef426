// What filter.cu shares with its planner. Work comes in three sizes: a *tile* is loaded as one, a *box* of its outputs
// is stored as one, and a *job* is one warp's part of a box.
#pragma once

#include "device/ring.h"
#include "ops/depthwise/banded/tiling_parameters.h"
#include "ops/depthwise/geometry_parameters.h"
#include "ops/depthwise/stage_parameters.h"

namespace chanwise::depthwise::pipeline {

inline constexpr int job_piece_bits = 3;
inline constexpr int job_pieces = 1 << job_piece_bits;

/// A job has two blocks of output columns, this many apart, so that both meet the same diagonals of the band. Those in
/// between belong to the next jobs.
constexpr int block_distance(const Band& band) {
  int distance = 1;
  while (distance * band.pace.stride % band.block_step() != 0) ++distance;
  return distance;
}

/// In shared memory a filter is a *table*. An entry is two words: the taps through which a word of inputs meets two
/// neighbouring outputs. So each lane's share of a product is two entries, and no two lanes conflict.
inline constexpr int entry_bytes = 8;

/// Of a diagonal counted from the band's first, and an even output.
constexpr int entry_of(const Band& band, int diagonal, int input, int output) {
  return (block_columns * diagonal + band.pace.spread * input + band.pace.stride * (block_columns - 2 - output)) / 2;
}

/// A *step* takes two rows of the input to two of the output, so it spans three of the table, which starts at row -1.
constexpr int table_rows(int steps) { return 2 * steps + 1; }

/// The pairs of rows that a job reads above its own and below them, if its filter is centred. At an image's edge they
/// are skipped, unless they are too few to pay for a branch.
constexpr int halo_of(int steps) { return steps < 7 ? 0 : (steps - 1) / 2; }

/// Shared memory starts with the number of the next job, the barriers, and zeros that stand for absent rows.
inline constexpr int ticket_offset = 0;
inline constexpr int first_barrier = 8;
inline constexpr int most_slots = 12;
inline constexpr int first_zero = round_up(first_barrier + 2 * most_slots * Ring::barrier_bytes, bank_bytes);

constexpr int end_of_zeros(int steps, int pairs, Pace rows) {
  return round_up(first_zero + 2 * (steps + pairs) * rows.input_step() * block_bytes + bank_bytes, bank_bytes);
}

/// A tile's slot starts with a descriptor of each of its jobs.
inline constexpr int descriptor_bytes = 112;

struct Pipeline {
  Geometry geometry;
  Geometry unfolded;
  Tiling tiling;
  TileLayout input;
  TileLayout output;     // of a box
  TileLayout full_bias;  // these two follow it in its slot, and have its pitches
  TileLayout residual;
  Ring tiles;
  Ring boxes;
  Ring tables;  // a slot for each group of channels, and no barriers

  // The tiles, a group of channels after another, are dealt out in runs. Blocks whose channels share cache lines take
  // the same run of neighbouring groups.
  Divisor sharers;
  Divisor group_tiles;
  Divisor group_channels;
  Divisor deal_runs;  // A deal is of one group, or of all.
  int run = 0;
  int longer_runs = 0;  // the first ones of a deal have one more tile

  int box_size[tile_axes] = {};
  Divisor tile_boxes[tile_axes];
  Divisor box_jobs[tile_axes];
  int boxes_in_tile = 0;
  int jobs_in_box = 0;
  Divisor tile_jobs;
  int strip_rows = 0;

  int first_diagonal = 0;
  int last_diagonal = 0;
  Divisor entries;  // in a row of a table

  // The warps, in this order.
  int multipliers = 0;  // and then the scout
  int loaders = 0;
  Divisor crew_warps;  // that store a box together
  int crews = 0;

  bool has_bias = false;
  StageParameters stages;
};

}  // namespace chanwise::depthwise::pipeline
