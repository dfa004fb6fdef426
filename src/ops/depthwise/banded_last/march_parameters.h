// How the kernels for small filters with the channels last cut a problem, in the terms that they share with their
// planner.
//
// The batch is laid out as one *sheet*: `across` images side by side, and the others below them, with as many rows of
// zeros between as the filter needs. A *piece* is 8 columns of the sheet's outputs. A block marches down a band of the
// rows of 16 neighbouring pieces, so it streams through small images as through one tall image.
#pragma once

#include "device/arithmetic.h"
#include "ops/depthwise/geometry_parameters.h"

namespace chanwise::depthwise::last {

inline constexpr int pieces = 16;
inline constexpr int piece_columns = 8;

inline constexpr int warps = 8;
inline constexpr int warp_channels = 4;
inline constexpr int block_channels = warps * warp_channels;
inline constexpr int packet_channels = 8;  // of a copy

/// In shared memory a row keeps its channels innermost. Gaps after every two pixels and after every piece spread a
/// matrix's lanes over the banks.
constexpr int pixel_offset(int column) { return column / 2 * 160 + column % 2 * 2 * block_channels; }
inline constexpr int piece_bytes = pixel_offset(piece_columns) + 16;
inline constexpr int output_row_bytes = pieces * piece_bytes;

/// A row is copied while the three before it are multiplied. More rows in flight make the kernels slower.
inline constexpr int stages_in_ring = 4;

/// In the end, a row of the filter has 8 terms of each of its taps in shared memory, and then room for the bias's.
inline constexpr int bias_terms = piece_columns * piece_columns;
inline constexpr int products_bytes = (bias_terms + piece_columns) * 4;

struct March {
  PartialSums sums;  // only its geometry, unless it is a weight gradient
  int across = 1;
  Divisor image_rows;     // from one image of the sheet to the next
  Divisor output_pieces;  // of an image
  Divisor input_pieces;   // one more, since a window reaches into the next piece
  Divisor channel_groups;
  Divisor piece_groups;
  int rows = 0;  // of the sheet's outputs
  int band = 0;
  int input_row_pieces = 0;  // the most that a block reads
  bool has_bias = false;
};

}  // namespace chanwise::depthwise::last
