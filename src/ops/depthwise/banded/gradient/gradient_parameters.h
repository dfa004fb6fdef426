// What the weight gradient's kernels share with their planner: their products, and how a problem is cut into tiles.
#pragma once

#include "device/ring.h"
#include "ops/depthwise/banded/tiling_parameters.h"
#include "ops/depthwise/geometry_parameters.h"

namespace chanwise::depthwise::gradient {

/// The group of taps that a block sums at once, and their totals in shared memory, which end with that of the bias.
struct Taps {
  int slices;
  int rows;
  int columns;
  int margin;  // rows before and after each slice, for sums that are no taps

  [[nodiscard]] constexpr int total_pitch() const { return 4 * (columns + 2); }
  [[nodiscard]] constexpr int total_offset(int slice, int row, int column) const {
    return (slice * (rows + 2 * margin) + margin + row) * total_pitch() + 4 * column;
  }
  [[nodiscard]] constexpr int bias_offset() const { return total_offset(slices, -margin, 0); }
  [[nodiscard]] constexpr int total_bytes() const { return bias_offset() + 8; }
};

/// The products of band.cu. The gradient's block j meets the input's stride * j + first + d on diagonal d. Those of the
/// filter's diagonals that the image is too narrow for are left out.
struct Band {
  int input_blocks;
  int gradient_blocks;
  int stride;
  int first;
  int diagonals;
  int left_out;  // before diagonal 0

  /// Negative if there is none.
  [[nodiscard]] constexpr int input_block(int block, int diagonal) const {
    const int met = stride * block + first + diagonal;
    return met < input_blocks ? met : -1;
  }
};

/// The products of shifts.cu. Their 16 rows are `rows` of the input, each shifted by 16 / `rows` different taps, and
/// their 8 columns are rows of the gradient. A *step* takes those rows of the input through all shifts and a window of
/// the gradient. So more of them mean fewer loads for each product, but more registers for each tap.
struct Shape {
  int rows;
  int pairs;   // of neighbouring shifts in a lane
  int blocks;  // of 8 rows in the window
  int slices;  // that each have a window

  /// Whether a tall window stays in registers from one step to the one 8 rows further down.
  [[nodiscard]] constexpr bool slides() const { return slices == 1 && blocks > 2; }
  [[nodiscard]] constexpr int lanes_across() const { return 8 / rows; }
  [[nodiscard]] constexpr Taps taps() const {
    return {slices, 8 * blocks - rows + 1, 2 * pairs * lanes_across(), rows - 1};
  }
};

/// How a lane reads a row of the input: in aligned packets, from `offset` columns before the first that it needs.
struct Reading {
  int packet;
  int offset;

  /// The column that a lane's shift brings to one of a block's 8.
  [[nodiscard]] constexpr int column(Pace pace, int shift, int in_block) const {
    return offset + shift * pace.dilation + in_block * pace.stride;
  }
  [[nodiscard]] constexpr int packets(Pace pace, Shape shape) const {
    return column(pace, 2 * shape.pairs - 1, block_columns - 1) / packet + 1;
  }
  [[nodiscard]] constexpr bool needs(Pace pace, Shape shape, int index) const {
    for (int i = 0; i < 2 * shape.pairs * block_columns; ++i) {
      if (column(pace, i / block_columns, i % block_columns) / packet == index) return true;
    }
    return false;
  }
};

/// The slices or the rows. Every `tap_step`-th tap and every `output_step`-th output make a convolution of their own,
/// with no stride or dilation, over every `period`-th input: there, output i meets input i + k through tap k.
struct Lines {
  int input = 1;
  int output = 1;
  int taps = 1;
  int pad = 0;
  int group_taps = 1;  // of such a convolution that one block sums
  int group_step = 1;  // from one group's first to the next's
  Divisor groups;
  int tile = 1;   // of its inputs
  Divisor tiles;  // of each phase of the outputs

  [[nodiscard]] constexpr int first_tap(Pace pace, int group) const {
    return group % pace.tap_step() + group / pace.tap_step() * group_step * pace.tap_step();
  }
  [[nodiscard]] constexpr int taps_from(Pace pace, int first_tap) const {
    return lesser(group_taps, ceil_div(taps - first_tap, pace.tap_step()));
  }
};

/// One such convolution. Its tiles share out the inputs, and go on to wherever there are outputs for the bias to sum.
struct Phase {
  int taps;
  int outputs;
  int origin;  // where its input 0 would lie
  int begin;   // of the inputs that exist and meet an output
  int end;

  constexpr Phase(const Lines& lines, Pace pace, int first_tap, int phase)
      : taps(lines.taps_from(pace, first_tap)),
        outputs(ceil_div(lines.output - phase, pace.output_step())),
        origin(phase * pace.stride + first_tap * pace.dilation - lines.pad),
        begin(greater(ceil_div(-origin, pace.period()), 0)),
        end(lesser(ceil_div(lines.input - origin, pace.period()), outputs + taps - 1)) {}

  [[nodiscard]] constexpr int tiled_begin() const { return lesser(begin, taps - 1); }
  [[nodiscard]] constexpr int tiled_end() const { return greater(end, outputs); }
};

/// The tiles share out the gradient's columns.
struct Across {
  int input = 1;
  int output = 1;
  int taps = 1;
  int pad = 0;
  int lead = 0;  // shifts before tap 0, which align the lanes' packets
  Divisor groups;
  int tile = 1;
  Divisor tiles;
};

/// An operand's tiles.
struct Operand {
  TileLayout layout;
  BlockCounts counts;
  i64 row_stride = 0;  // of the tensor, where the layout has that of a phase
  i64 slice_stride = 0;
  i64 volume_stride = 0;
  int length = 0;  // of a folded signal
};

/// An *item* is a group of taps of a few channels, over a run of tiles. Items are numbered by the columns, rows and
/// slices of their taps, then by their channels and their part of the sums.
struct Parameters {
  FilterSums sums;
  Lines slices;
  Lines rows;
  Across columns;
  Operand input;
  Operand gradient;
  TileLayout kept;         // of the gradient, as a stage stores it
  int saved_distance = 0;  // from the gradient's tile to the saved output's
  Ring ring;
  int totals = 0;  // their offset
  int fold_origin = 0;

  int items = 0;
  int channels = 0;  // of an item
  Divisor channel_groups;
  int tiles = 0;  // of a channel
  int run = 0;

  int multipliers = 0;   // warps, which the loaders follow
  Divisor team;          // those of them that share channels
  Divisor splits;        // those of a team that share rows of taps
  Divisor row_splits;    // those of them that share a band's pieces, and take their rows in turn
  int piece_splits = 0;  // the quotient
  Divisor crews;         // of loaders, which take the tiles in turn
  int crew_warps = 0;
  int slice_bits = 0;  // of the 16 pieces of a band's product, so many bits tell the slice and the rest the strip
  Divisor strips;      // of a slice of a tile
  int strip_rows = 0;
};

}  // namespace chanwise::depthwise::gradient
