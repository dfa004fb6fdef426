// The implicit matrix product: results[row][column] = sum over the depth of a[row][depth] * b[column][depth].
//
// A block sums 64 of the depth in a step. A step's operands lie in shared memory as panels of 64 lines, and a line is
// 64 neighbouring channels of one pixel or one filter tap. Whether the depth runs along a panel's lines or across them
// depends on the pass. The tensor cores take either, so nothing is ever transposed.
#pragma once

#include "device/arithmetic.h"

namespace chanwise::dense_conv::gemm {

inline constexpr int panel_side = 64;
inline constexpr int line_bytes = 128;
inline constexpr int panel_bytes = panel_side * line_bytes;
inline constexpr int piece_bytes = 16;    // what one thread copies at once
inline constexpr int channel_grain = 8;   // the kernels' operands have a multiple of so many channels
inline constexpr int team_threads = 128;  // four warps, each with 16 rows of a panel
inline constexpr int patch_side = 16;     // a warp's results are handled in square patches
inline constexpr int flush_steps = 8;     // tensor cores truncate as they add, so longer sums are made in runs
inline constexpr int most_adding_warps = 16;

enum class Engine : u8 { scalar, warp, warpgroup };  // FFMA, mma.sync and wgmma

struct Shape {
  int teams = 1;
  int team_panels = 1;  // of rows; every team takes all columns
  int column_panels = 1;
  int ahead = 1;   // steps whose copies are in flight
  int lag = 0;     // steps whose products may be
  int planes = 1;  // a panel of float32 takes two

  [[nodiscard]] constexpr int threads() const { return teams * team_threads; }
  [[nodiscard]] constexpr int row_panels() const { return teams * team_panels; }
  [[nodiscard]] constexpr int panels() const { return row_panels() + column_panels; }
  [[nodiscard]] constexpr int rows() const { return row_panels() * panel_side; }
  [[nodiscard]] constexpr int columns() const { return column_panels * panel_side; }
  [[nodiscard]] constexpr int patches() const { return rows() / patch_side * (columns() / patch_side); }
  [[nodiscard]] constexpr int plane_bytes() const { return panels() * panel_bytes; }
  [[nodiscard]] constexpr int stage_bytes() const { return planes * plane_bytes(); }
  [[nodiscard]] constexpr int stages() const { return ahead + 1 + lag; }
  /// The lines of a panel that each thread copies a piece of.
  [[nodiscard]] constexpr int turns() const { return planes * panel_bytes / piece_bytes / threads(); }
};

/// Block number = part * tiles + tile. With several parts, the workspace holds sums[part][tile][patch][half][lane].
struct Division {
  Divisor tiles;
  Divisor column_tiles;  // these vary fastest in a tile's number, then the next
  Divisor row_tiles;
  int parts = 1;
  int depth = 0;  // what the parts share out evenly: blocks of channels in a filter pass, or else steps
  float alpha = 1;
  float beta = 0;
};

/// One spatial axis of the forward pass or the input gradient.
///
/// Result `place * phases + phase` reads the source at `place * source_step + shift`. Those of one phase use the same
/// taps. A cell is the places that are, or lie nearest to, one tile of the output.
struct Course {
  int results = 0;
  int sources = 0;
  int taps = 0;
  int pad = 0;
  int source_step = 1;
  Divisor phases;
  Divisor cells;
  int cell_length = 0;
  Divisor tile_length;
  i64 result_stride = 0;
  i64 source_stride = 0;
  i64 tile_stride = 0;
  i64 tap_stride = 0;
};

struct Strides {
  i64 result = 0;
  i64 source = 0;
  i64 weight = 0;
};

/// Rows are pixels, the images varying fastest; columns are the results' channels.
struct Filtering {
  Division division;
  Course courses[2];
  Divisor images;
  int source_channels = 0;
  int result_channels = 0;
  Strides group;
  Strides image;
  i64 first_tap = 0;
  i64 line_stride = 0;  // in the weight, between input channels
};

/// A number for each of the two tensors that a weight gradient reads.
struct Offsets {
  i64 input = 0;
  i64 output = 0;
};

/// One spatial axis of the weight gradient.
struct Sweep {
  int inputs = 0;
  Divisor taps;
  int pad = 0;
  int stride = 1;
  int dilation = 1;
  Divisor tiles;
  Divisor tile_length;
  Offsets strides;
  i64 tile_stride = 0;
  i64 tap_stride = 0;
  int advance = 0;  // of a line's input coordinate in a step, before any carry
  Offsets carry;    // what its offsets gain when that passes the tile's end
};

/// The depth is the pixels of one tile, image after image. One side is features, which are pairs of a tap and an input
/// channel, and the other is output channels. The columns are the side that is contiguous in the weight.
struct Correlating {
  Division division;
  Sweep sweeps[2];
  int pixels = 0;
  Divisor inputs;
  int features = 0;
  int outputs = 0;
  int factors = 0;  // the input channels that have a scale and a bias; the rest are padding
  Offsets group;
  Offsets image;
  Offsets advance;  // of a line's offsets in a step
  i64 weight_group = 0;
  i64 first_tap = 0;
  i64 row_stride = 0;  // in the weight, between the channels that are rows
  i64 scale_stride = 0;
  i64 bias_stride = 0;
};

}  // namespace chanwise::dense_conv::gemm
