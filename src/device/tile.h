// A tile: a box of a 16-bit tensor, copied to shared memory where rows can be read as matrices.
#pragma once

#include "device/arithmetic.h"

namespace chanwise {

enum TileAxis : int { column_axis, row_axis, channel_axis, image_axis, tile_axes };

/// Matrix loads read rows in blocks of 8 columns, so a tile's rows are padded with zeros to whole blocks.
inline constexpr int block_columns = 8;
inline constexpr int block_bytes = 16;

/// Kernels keep this many zeros at the start of shared memory, to stand for whatever lies outside a tile.
inline constexpr int zero_bytes = 128;

/// A thread moves up to this many packets for each set of coordinates that it works out.
inline constexpr int longest_walk = 8;

struct Box {
  int first[tile_axes];
  int size[tile_axes];
};

/// The order of a tensor's axes in global memory, given the innermost: `place` 0 is that one, and 3 the outermost.
constexpr int axis_in_place(int innermost, int place) {
  if (place == 0 || place == image_axis) return place == 0 ? innermost : image_axis;
  return place <= innermost ? place - 1 : place;
}

/// The outer of the two spatial axes.
constexpr int outer_spatial_axis(int innermost) { return innermost == row_axis ? column_axis : row_axis; }

/// Where a tile's elements lie on both sides, and how threads share the copy.
///
/// A packet is a few neighbours along the innermost axis. A thread takes one packet and walks from it, at a fixed
/// step, along the images or along the outer spatial axis. `starts` counts the packets that begin a walk.
struct TileLayout {
  i64 stride[tile_axes] = {};  // in global memory, in elements
  int pitch[tile_axes] = {};   // in shared memory, in bytes
  int offset = 0;              // of the tile in its stage of shared memory
  Divisor starts[tile_axes];
  int walks = 0;  // the product of `starts`
  bool walks_images = false;
  int step = 1;
};

}  // namespace chanwise
