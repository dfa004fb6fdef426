// What the banded kernels share: the walk over a block's tiles, and the place of a piece in a tile.
#pragma once

#include "device/tile.cuh"
#include "ops/depthwise/banded/tiling_parameters.h"
#include "ops/depthwise/definition.cuh"

namespace chanwise::depthwise {

inline constexpr Pace rows{ROW_STRIDE, ROW_DILATION, ROW_SPREAD};
inline constexpr Pace columns{COLUMN_STRIDE, COLUMN_DILATION, COLUMN_SPREAD};
inline constexpr int output_step = rows.output_step();
inline constexpr int tap_step = rows.tap_step();
inline constexpr int input_step = rows.input_step();

__device__ inline int lane_index() { return thread_index() % 32; }
__device__ inline int warp_index() { return first_lane(thread_index() / 32); }
__device__ inline bool is_finite(float value) { return value * 0 == 0; }

/// This block's channels and tiles.
struct Share {
  int channel_group;
  int part;
  int first_tile;
  int end_tile;

  __device__ explicit Share(const Tiling& tiling) : part(static_cast<int>(block_index())) {
    channel_group = tiling.count[channel_axis].take_from(part);
    first_tile = part * tiling.run;
    end_tile = lesser(first_tile + tiling.run, tiling.tiles);
  }
};

struct Tile {
  int index;
  Box output;
  Box input;

  __device__ Tile(const Geometry& geometry, const Tiling& tiling, const Share& share, int number) : index(number) {
    const i64 extent[tile_axes] = {geometry.axes[2].output, geometry.axes[1].output, geometry.channels,
                                   geometry.images};
    const int column = tiling.count[column_axis].take_from(number);
    const int row = tiling.count[row_axis].take_from(number);
    const int at[tile_axes] = {column, row, share.channel_group, number};
#pragma unroll
    for (int axis = 0; axis < tile_axes; ++axis) {
      output.first[axis] = at[axis] * tiling.size[axis];
      output.size[axis] = lesser(tiling.size[axis], static_cast<int>(extent[axis]) - output.first[axis]);
    }
    input = output;
    read_through(column_axis, geometry.axes[2], columns, block_columns);
    read_through(row_axis, geometry.axes[1], rows, 1);
  }

 private:
  __device__ void read_through(int axis, const Axis& window, Pace pace, int unit) {
    const Interval read = inputs_read(window, pace, {output.first[axis], output.size[axis]}, unit);
    input.first[axis] = read.first;
    input.size[axis] = read.size;
  }
};

/// Calls `load(tile, stage)` and later `use(tile, stage)` for each of the block's tiles. `prepare()` runs once, while
/// the first tile is on its way.
template <class Prepare, class Load, class Use>
__device__ inline void for_each_tile(const Geometry& geometry, const Tiling& tiling, const Share& share,
                                     Prepare prepare, Load load, Use use) {
  const int ahead = tiling.stages - 1;
  const auto stage_of = [&](int index) { return tiling.first_stage + (index & ahead) * tiling.stage_bytes; };
#pragma unroll 1
  for (int next = share.first_tile; next < share.end_tile + ahead; ++next) {
    if (next < share.end_tile) load(Tile(geometry, tiling, share, next), stage_of(next));
    commit_copies();
    if (next == share.first_tile) prepare();
    if (next - ahead < share.first_tile) continue;
    if (ahead == 0) wait_copies<0>();
    wait_copies<1>();
    sync_block();
    use(Tile(geometry, tiling, share, next - ahead), stage_of(next - ahead));
    sync_block();
  }
}

/// The 16 pieces that one matrix holds, in the coordinates of the output's tile.
struct Group {
  int first_image;
  int first_row;
  int image_bits;
  int strip_rows;  // each `output_step` apart

  __device__ Group(const Tiling& tiling, int index, int strip_rows)
      : image_bits(tiling.image_bits), strip_rows(strip_rows) {
    const int row_group = tiling.row_groups.take_from(index);
    first_image = index << image_bits;
    first_row = row_group / output_step * band_rows() * output_step + row_group % output_step;
  }

  [[nodiscard]] __device__ int band_rows() const { return (pieces >> image_bits) * strip_rows; }
  [[nodiscard]] __device__ int image_of(int piece) const { return first_image + (piece & ((1 << image_bits) - 1)); }
  /// How many steps below the group's first row the piece starts.
  [[nodiscard]] __device__ int steps_to(int piece) const { return (piece >> image_bits) * strip_rows; }
  /// How many of the band's rows lie in the box.
  [[nodiscard]] __device__ int rows_in(const Box& box) const {
    return first_image < box.size[image_axis]
               ? lesser(ceil_div(box.size[row_axis] - first_row, output_step), band_rows())
               : 0;
  }
};

/// Of `count` steps down the input, each of which reads `depth` rows from `row` on, those that meet the box.
__device__ inline Interval steps_inside(const Box& input, int row, int depth, int count) {
  row -= input.first[row_axis];
  const int first = greater(ceil_div(-row, input_step) - (depth - 1), 0);
  return {first, lesser(ceil_div(input.size[row_axis] - row, input_step), count) - first};
}

__device__ inline bool chunk_meets(const Box& box, int column) {
  return column + chunk_columns > box.first[column_axis] && column < box.first[column_axis] + box.size[column_axis];
}

}  // namespace chanwise::depthwise
