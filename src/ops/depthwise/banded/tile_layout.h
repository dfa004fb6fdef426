// Lays a tile out in shared memory, shares its copy among threads, and says what that copy costs.
#pragma once

#include <array>

#include "device/tile.h"
#include "ops/shared/cost.h"

namespace chanwise {

using TileSizes = std::array<int, tile_axes>;

/// A tensor as its tiles see it.
struct TiledTensor {
  std::array<i64, tile_axes> stride;
  TileSizes extent;
  int parts;  // units in an element
  int unit_bytes;
  int grain;  // a power of two that divides the offset, in elements, of every volume

  [[nodiscard]] int block_width() const { return block_bytes / unit_bytes; }
  [[nodiscard]] int element_bytes() const { return parts * unit_bytes; }
  /// The axis of least stride, other than the slices.
  [[nodiscard]] int innermost() const;
};

/// How the 16 rows of a matrix lie in a tile: 2^slice_bits slices, then strips, each so far apart.
struct MatrixRows {
  int slice_bits;
  int slice_distance;
  int strip_distance;
};

/// The pitches of one channel of a tile.
struct Pitches {
  int row;
  int slice;
  int part;
  int channel;
  int conflicts;        // passes through shared memory for one 8x8 matrix
  int channel_gap = 0;  // after every 8 channels
  int block = block_bytes;

  [[nodiscard]] i64 bytes(int channels) const { return i64{channels} * channel + (channels - 1) / 8 * channel_gap; }
};

/// The most compact pitches of those with the fewest bank conflicts.
Pitches pitches_of(const TiledTensor& tensor, const TileSizes& size, MatrixRows rows);
/// The same, where each block of columns has its rows together.
Pitches column_pitches_of(const TiledTensor& tensor, const TileSizes& size, MatrixRows rows);

/// The elements in each packet of such tiles.
int grain_of(const TiledTensor& tensor, const TileSizes& size, int innermost);

/// How many elements of a tile are neighbours in global memory.
double run_length(const TiledTensor& tensor, const TileSizes& size);

enum class Direction : bool { load, store };

struct TileCopy {
  Direction direction = Direction::load;
  int innermost = column_axis;
  int parts = 1;
  int element_bytes = 2;
  bool loose = false;
  TileLayout layout;

  [[nodiscard]] bool can_be_asynchronous() const {
    return is_asynchronous(innermost, layout.grain * element_bytes, parts);
  }
  [[nodiscard]] int compiled_grain() const {
    const bool in_words =
        innermost == column_axis && layout.stride[innermost] == 1 && layout.grain * element_bytes >= 4;
    return loose ? loose_grain : in_words ? any_grain : layout.grain;
  }
  [[nodiscard]] int step_packets() const { return packets_in_step(innermost, compiled_grain()); }
};

/// `size` is that of the largest tile. Tiles start at multiples of a block or of their width, and of their channel
/// count. `in_rounds` gives a thread fewer and longer walks, which suits a few threads with a large tile.
TileCopy tile_copy(const TiledTensor& tensor, const TileSizes& size, const Pitches& pitches, int threads,
                   Direction direction, bool in_rounds = true);

Demand demand_of(const TileCopy& copy, const TileSizes& size, int threads, CostWeights weights);

}  // namespace chanwise
