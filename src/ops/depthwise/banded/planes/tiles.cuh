// Where a tile lies in the tensors, and how its cells are turned from pixels into planes and back.
#pragma once

#include "device/pipeline.cuh"
#include "device/warp.cuh"
#include "ops/depthwise/banded/planes/planes_parameters.h"

namespace chanwise::depthwise::planes {

inline constexpr int pixel_bytes = 2 * CHANNELS;
inline constexpr int cell_bytes = block_columns * pixel_bytes;

struct Tile {
  int image;
  int top;  // of the results
  int left;
  // The inputs that are loaded start so many rows and blocks into the first window, as it may lie in the padding.
  int absent_rows;
  int absent_blocks;

  __device__ Tile(const Parameters& p, int number) {
    left = p.tiles_across.take_from(number) * p.result_cells.blocks.value * block_columns;
    top = p.tiles_down.take_from(number) * p.result_cells.rows.value;
    image = number * p.images.value;
    absent_rows = greater(ROW_LEAD - top, 0);
    absent_blocks = greater(-(left + p.first_column), 0) >> 3;
  }

  [[nodiscard]] __device__ int input_top() const { return top - ROW_LEAD + absent_rows; }
  [[nodiscard]] __device__ int input_left(const Parameters& p) const {
    return left + p.first_column + absent_blocks * block_columns;
  }
};

/// Where a turned cell has a channel's 8 columns. Neighbouring pieces have them in different banks.
__device__ inline int place_in_cell(const Parameters& p, int channel, int image, int block) {
  return ((channel & -8) | ((channel + block * p.images.value + image) & 7)) * block_bytes;
}

/// That of the block in the tile's first row.
__device__ inline int place_in_tile(const Parameters& p, const Cells& cells, int channel, int image, int block) {
  return (image * cells.rows.value * cells.blocks.value + block) * cell_bytes + place_in_cell(p, channel, image, block);
}

/// Transposes each cell where it lies. All warps take part. A slot has room for whole loads of four matrices.
template <bool ToPlanes>
__device__ inline void turn_cells(const Parameters& p, const Cells& cells, int slot) {
  constexpr int cell_matrices = CHANNELS / 8, together = 4 / cell_matrices, batch = 4;
  const int octet = lane_index() / 8 % cell_matrices, line = lane_index() % 8;
  const int own_cell = lane_index() / 8 / cell_matrices, step = (thread_count() >> 5) * together;
  const int in_pixels = swizzled(line * pixel_bytes + octet * block_bytes, CHANNELS > 8 ? pixel_bytes : 0);
#pragma unroll 1
  for (int first = warp_index() * together; first < cells.count; first += batch * step) {
    u32 matrices[batch][4];
    int places[batch];
#pragma unroll
    for (int i = 0; i < batch; ++i) {
      int rest = (first + i * step < cells.count ? first + i * step : first) + own_cell;
      const int cell = slot + rest * cell_bytes, block = cells.blocks.take_from(rest);
      const int in_planes = place_in_cell(p, 8 * octet + line, cells.rows.quotient(rest), block);
      load_matrices<true>(matrices[i], cell + (ToPlanes ? in_pixels : in_planes));
      places[i] = cell + (ToPlanes ? in_planes : in_pixels);
    }
    sync_warp();
#pragma unroll
    for (int i = 0; i < batch; ++i) {
      if (first + i * step < cells.count) store_matrices<false>(places[i], matrices[i]);
    }
  }
  publish_shared();
}

}  // namespace chanwise::depthwise::planes
