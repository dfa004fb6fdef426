// Lays a tile out in shared memory, shares its copy among threads, and says what that copy costs.
#pragma once

#include <array>

#include "device/tile.h"
#include "ops/cost.h"

namespace chanwise {

using TileSizes = std::array<int, tile_axes>;

/// A tensor as its tiles see it.
struct TiledTensor {
  std::array<i64, tile_axes> stride;
  TileSizes extent;
  int alignment;

  /// The axis of least stride, other than the images.
  [[nodiscard]] int innermost() const;
};

/// How the 16 rows of a matrix lie in a tile: 2^image_bits images, then strips this many rows apart.
struct MatrixRows {
  int image_bits;
  int strip_distance;
};

/// The pitches of one channel of a tile.
struct Plane {
  int row_pitch;
  int image_pitch;
  int bytes;
  int conflicts;  // passes through shared memory for one 8x8 matrix
};

/// The most compact pitches of those with the fewest bank conflicts.
Plane plane_of(const TileSizes& size, MatrixRows rows);

struct TileCopy {
  int innermost;
  int grain;
  TileLayout layout;

  [[nodiscard]] bool is_asynchronous() const { return innermost == column_axis && grain > 1; }
};

/// `size` is that of the largest tile. Tiles start at multiples of 8 columns and of their channel count.
TileCopy tile_copy(const TiledTensor& tensor, const TileSizes& size, const Plane& plane, int channel_pitch,
                   int threads);

enum class Direction : bool { load, store };

Demand demand_of(const TileCopy& copy, const TileSizes& size, int threads, Direction direction);

}  // namespace chanwise
