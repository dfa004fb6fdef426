// The arguments of the tiled lookup's kernels, and their maps of shared memory.
#pragma once

#include "ops/lookup/definition.h"

namespace chanwise::lookup::tiled {

/// So that 64 pixels of a smooth flow look at a square.
inline constexpr int strip_rows = 8;
/// The keys that one block sorts.
inline constexpr int first_run = 256;
/// The strips in which one block of the pyramid's gradient finds its pixels.
inline constexpr int most_strips = 32;
/// A warp's product has this many columns: positions in the forward pass, and channels in the backward pass.
inline constexpr int warp_columns = 32;
inline constexpr int own_columns = 8;  // of a lane

struct Sorting {
  Extents extents;
  Strides coords;
  Order order;
};

struct Merging {
  int pixels = 0;
  int run = 0;  // a length of sorted keys
  int ways = 0;
};

struct Forward {
  Geometry geometry;
  int levels_per_block = 0;
};

/// A level's gradient is cut into tiles, and the pixels that look at a tile into parts.
struct LevelTiles {
  u32 first_block = 0;
  int across = 0;
  int tiles = 0;
  int parts = 1;
  i64 first_partial = 0;  // in rows of an image's partial sums
};

/// The first image's blocks come first, and then those of the levels from the coarsest on.
struct Backward {
  Geometry geometry;
  Order order;
  u32 first_blocks = 0;
  int slabs = 0;         // of channels
  int summed_level = 0;  // From this one on, blocks write partial sums.
  i64 partials = 0;      // rows for each image
  i64 partial_pitch = 0;
  LevelTiles levels[most_levels];
};

constexpr int tile_width(bool stereo, int rows) { return stereo ? rows : 8; }

/// An odd pitch spreads pixels over the banks.
constexpr int pitch_of(int values) { return values | 1; }

/// Byte offsets. The first image's channels start at 0.
struct ForwardMemory {
  int aims;
  int centres;
  int pixels;
  int products;
  int end;

  static constexpr ForwardMemory of(Reach reach, int rows, int row_bytes, int sum_bytes) {
    const int aims = rows * row_bytes, centres = aims + 16 * rows, pixels = centres + 8 * rows;
    const int products = pixels + 8 * rows;
    return {aims, centres, pixels, products, products + rows * pitch_of(reach.corners()) * sum_bytes};
  }
};

/// The same. The weights start at 0.
struct BackwardMemory {
  int rows;
  int terms;
  int term_offsets;
  int bounds;
  int end;

  static constexpr BackwardMemory of(int row_count, int batch, int sum_bytes) {
    const int rows = row_count * batch * sum_bytes, terms = rows + 16 * row_count, offsets = terms + 16 * batch;
    return {rows, terms, offsets, offsets + 8 * batch, offsets + 8 * batch + 8 * most_strips};
  }
};

}  // namespace chanwise::lookup::tiled
