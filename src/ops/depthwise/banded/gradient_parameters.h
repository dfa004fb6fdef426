#pragma once

#include "ops/depthwise/banded/tiling_parameters.h"
#include "ops/depthwise/partial_sums_parameters.h"

namespace chanwise::depthwise {

/// A warp sums the diagonals of a product in a scratch matrix of 8 rows and this many floats.
constexpr int folded_columns(int stride) { return block_columns * (2 + stride); }
/// Its pitch, in floats, is an odd number of blocks so that rows fall in different banks.
constexpr int folded_pitch(int stride) { return folded_columns(stride) | block_columns; }
constexpr int scratch_bytes(int stride) { return 8 * 4 * folded_pitch(stride); }

struct BandedGradient {
  PartialSums sums;
  Tiling tiling;
  TileLayout input;
  TileLayout gradient;
  int strip_rows = 0;
  int groups = 0;      // in a tile
  Divisor tap_groups;  // sets of JOB_TAPS filter rows
  Divisor splits;      // jobs that share a channel's filter rows, each taking some of the groups

  /// A chunk of the gradient meets this many chunks of the input, the first this many columns from its own start.
  int diagonals = 0;
  int first_diagonal = 0;

  /// Shared memory holds totals[channel][split][slot] as floats: a slot per tap, then one per tap group for the bias.
  int totals = 0;
  int slots = 0;
};

}  // namespace chanwise::depthwise
