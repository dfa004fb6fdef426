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

  [[nodiscard]] i64 bytes(int channels) const { return i64{channels} * channel + (channels - 1) / 8 * channel_gap; }
};

/// The most compact pitches of those with the fewest bank conflicts.
Pitches pitches_of(const TiledTensor& tensor, const TileSizes& size, MatrixRows rows);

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
    return loose ? loose_grain : can_be_asynchronous() ? any_grain : layout.grain;
  }
  [[nodiscard]] int step_packets() const { return packets_in_step(innermost, compiled_grain()); }
};

/// `size` is that of the largest tile. Tiles start at multiples of a block or of their width, and of their channel
/// count.
TileCopy tile_copy(const TiledTensor& tensor, const TileSizes& size, const Pitches& pitches, int threads,
                   Direction direction);

Demand demand_of(const TileCopy& copy, const TileSizes& size, int threads, CostWeights weights);

}  // namespace chanwise
