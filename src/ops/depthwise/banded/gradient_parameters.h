#pragma once

#include "ops/depthwise/banded/tiling_parameters.h"
#include "ops/depthwise/geometry_parameters.h"

namespace chanwise::depthwise {

/// A warp sums the diagonals of a row of 8x8 products in a scratch matrix of 8 rows, each shifted so that a diagonal
/// becomes a column. There are this many, for blocks that lie `stride` diagonals apart.
constexpr int scratch_columns(int blocks, int stride) { return stride * (blocks * block_columns - 1) + block_columns; }
constexpr int scratch_bytes(int blocks, int stride) { return 8 * 4 * scratch_columns(blocks, stride); }

struct BandedGradient {
  PartialSums sums;  // of the unfolded problem
  Geometry geometry;
  Tiling tiling;
  TileLayout input;
  TileLayout gradient;
  int run = 1;  // tiles per block
  int strip_rows = 0;
  int groups = 0;      // in a tile
  Divisor tap_groups;  // sets of 2 * JOB_PAIRS rows in a plane of the filter
  Divisor splits;      // jobs that share a channel's filter rows, each taking some of the groups
  Divisor warps;
  Divisor results;  // of a filter

  int first_diagonal = 0;
  int last_diagonal = 0;
  int diagonal_sets = 0;  // of JOB_DIAGONALS each

  /// Shared memory holds totals[channel][split][slot] as floats: a slot per tap, then one per tap group for the bias.
  int totals = 0;
  int slots = 0;
};

}  // namespace chanwise::depthwise
