// How the kernels for small filters with the channels last cut a problem, in the terms that they share with their
// planner.
//
// The batch is laid out as one *sheet*: `across` images side by side, and the others below them, with as many rows of
// zeros between as the filter needs. A *piece* is 8 columns of the sheet's outputs, and a *strip* is up to 8 pieces:
// the same neighbouring ones in each of a few images. A block marches down a band of the rows of two strips, so it
// streams through small images as through one tall image.
#pragma once

#include "device/arithmetic.h"
#include "device/tensor_map.h"
#include "ops/depthwise/geometry_parameters.h"

namespace chanwise::depthwise::last {

inline constexpr int strips = 2;
inline constexpr int strip_pieces = 8;
inline constexpr int pieces = strips * strip_pieces;
inline constexpr int piece_columns = 8;

inline constexpr int warps = 8;
inline constexpr int packet_channels = 8;  // of a copy
inline constexpr int most_taps = 13;       // along either axis, for the registers

/// What the size of the filter settles.
struct Form {
  int warp_channels;  // 4 for up to 7 by 8 taps, and otherwise 2
  int reach;          // into how many further pieces the windows of a piece reach: 1 for up to 9 taps, and otherwise 2

  [[nodiscard]] constexpr int block_channels() const { return warps * warp_channels; }

  // In shared memory a strip's row is dense, with its channels innermost, and swizzled. The second strip starts half a
  // piece out of step, which spreads a matrix's lanes over the banks.
  [[nodiscard]] constexpr int pixel_bytes() const { return 2 * block_channels(); }
  [[nodiscard]] constexpr int piece_bytes() const { return piece_columns * pixel_bytes(); }
  [[nodiscard]] constexpr int strip_bytes(int held_pieces) const {
    return held_pieces * piece_bytes() + piece_bytes() / 2;
  }
};

/// The barriers come first. Each stage of the ring has a row of the output or of its gradient, and one of the input.
inline constexpr int ring_offset = 512;

/// In the end, a row of the filter has 8 terms of each of its taps in shared memory, and then room for the bias's.
inline constexpr int bias_terms = piece_columns * piece_columns;
inline constexpr int products_bytes = (bias_terms + piece_columns) * 4;

/// A march's tensor maps. Their axes are channels, columns, rows and images.
inline constexpr int input_map = 0, output_map = 1, residual_map = 2;

struct March {
  PartialSums sums;  // only its geometry, unless it is a weight gradient
  int across = 1;
  int strip_images = 1;
  Divisor output_pieces;  // that a strip has in one image
  Divisor input_pieces;   // and with those that their windows reach
  Divisor image_strips;   // side by side in an image
  Divisor image_rows;     // from one image of the sheet to the next
  Divisor channel_groups;
  Divisor strip_groups;
  int rows = 0;  // of the sheet's outputs
  int band = 0;
  int input_strip_bytes = 0;
  int stage_bytes = 0;
  bool has_bias = false;
};

/// A kernel has one march or both. The gradient's maps then follow the filter's two.
struct Marches {
  TensorMap maps[4];
  March filter;
  March gradient;
};

}  // namespace chanwise::depthwise::last
