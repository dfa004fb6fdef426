// What the banded kernels share: the place of a tile in the tensors, and of a piece in a tile.
#pragma once

#include "device/non_finite.cuh"
#include "device/tile_copy.cuh"
#include "device/warp.cuh"
#include "ops/depthwise/banded/tiling_parameters.h"
#include "ops/depthwise/definition.cuh"

namespace chanwise::depthwise {

using Part = Split<Element>::Part;
using Unit = UnitOf<Element>;
inline constexpr int block_width = block_bytes / sizeof(Unit);  // of the input
inline constexpr int parts = Split<Element>::parts;
inline constexpr int terms = Split<Element>::terms;

inline constexpr Pace slices{SLICE_STRIDE, SLICE_DILATION, SLICE_SPREAD};
inline constexpr Pace rows{ROW_STRIDE, ROW_DILATION, ROW_SPREAD};
inline constexpr Pace columns{COLUMN_STRIDE, COLUMN_DILATION, COLUMN_SPREAD};
inline constexpr int output_step = rows.output_step();
inline constexpr int tap_step = rows.tap_step();
inline constexpr int input_step = rows.input_step();

/// Jobs at an image's edge are shorter. Turning them by this much spreads that over a multiprocessor's four schedulers.
__device__ inline int job_rotation() { return static_cast<int>(block_index() / 2); }

struct Tile {
  int volume = 0;
  Box output;
  Box input;

  __device__ Tile(const Geometry& geometry, const Geometry& unfolded, const Tiling& tiling, int channel_group,
                  int index) {
    const int column = tiling.count[column_axis].take_from(index);
    const int row = tiling.count[row_axis].take_from(index);
    const int slice = VOLUMES ? tiling.count[slice_axis].take_from(index) : index;
    if (VOLUMES) volume = index;
    const int at[tile_axes] = {column, row, channel_group, slice};
#pragma unroll
    for (int axis = 0; axis < tile_axes; ++axis) {
      output.first[axis] = at[axis] * tiling.size[axis];
      output.size[axis] = lesser(tiling.size[axis], tiling.extent[axis] - output.first[axis]);
    }
    input = output;
    read_through(column_axis, geometry.axes[2], columns, block_width);
    read_through(row_axis, geometry.axes[1], rows, 1);
    if (VOLUMES) read_through(slice_axis, geometry.axes[0], slices, 1);
    input.first[channel_axis] = output.first[channel_axis] * SUMMANDS / MULTIPLIER;
    input.size[channel_axis] *= SUMMANDS;
    if (FOLDED) {
      input.missing = end_of(input) - static_cast<int>(unfolded.axes[2].input);
      output.missing = end_of(output) - static_cast<int>(unfolded.axes[2].output);
    }
  }

  /// The slice of the input's tile that this slice of the output's meets through this tap; negative if there is none.
  [[nodiscard]] __device__ int input_slice(const Geometry& geometry, int slice, int tap) const {
    if (!VOLUMES) return slice;
    const int position = (output.first[slice_axis] + slice) * SLICE_STRIDE - static_cast<int>(geometry.axes[0].pad) +
                         tap * SLICE_DILATION;
    return position % SLICE_SPREAD == 0 ? position / SLICE_SPREAD - input.first[slice_axis] : -1;
  }

  /// The block of the input's tile where this column of the output's starts, before padding.
  [[nodiscard]] __device__ int input_block(int column) const {
    return floor_div((output.first[column_axis] + column) * COLUMN_STRIDE / COLUMN_SPREAD - input.first[column_axis],
                     block_width);
  }

  /// Of `count` steps down the input's tile, each of which reads `depth` rows from `row` on, those that meet it.
  [[nodiscard]] __device__ Interval steps_inside(int row, int depth, int count) const {
    const int first = greater(ceil_div(-row, input_step) - (depth - 1), 0);
    return {first, lesser(ceil_div(input.size[row_axis] - row, input_step), count) - first};
  }

  /// The place of an output in the unfolded problem.
  [[nodiscard]] __device__ Position<int> position(int channel, int slice, int row, int column) const {
    row += output.first[row_axis];
    column += output.first[column_axis];
    return {volume,
            output.first[channel_axis] + channel,
            {output.first[slice_axis] + slice, FOLDED ? 0 : row, FOLDED ? row * fold_columns + column : column}};
  }

 private:
  static __device__ int end_of(const Box& box) {
    return (box.first[row_axis] + box.size[row_axis] - 1) * fold_columns + box.first[column_axis] +
           box.size[column_axis];
  }

  __device__ void read_through(int axis, const Axis& window, Pace pace, int unit) {
    const Interval read = inputs_read(window, pace, {output.first[axis], output.size[axis]}, unit);
    input.first[axis] = read.first;
    input.size[axis] = read.size;
  }
};

__device__ inline bool has_block(const Box& box, int block) {
  return static_cast<u32>(block * block_width) < static_cast<u32>(box.size[column_axis]);
}

/// The 16 pieces that one matrix holds, in the coordinates of the output's tile.
struct Group {
  int first_slice;
  int first_row;
  int slice_bits;
  int strip_rows;  // each `output_step` apart

  __device__ Group(const Tiling& tiling, int index, int strip_rows)
      : slice_bits(tiling.slice_bits), strip_rows(strip_rows) {
    const u32 row_group = tiling.row_groups.take_from(index);
    first_slice = index << slice_bits;
    first_row = row_group / output_step * band_rows() * output_step + row_group % output_step;
  }

  [[nodiscard]] __device__ int band_rows() const { return (pieces >> slice_bits) * strip_rows; }
  [[nodiscard]] __device__ int slice_of(int piece) const { return first_slice + (piece & ((1 << slice_bits) - 1)); }
  /// How many steps below the group's first row the piece starts.
  [[nodiscard]] __device__ int steps_to(int piece) const { return (piece >> slice_bits) * strip_rows; }
  /// How many of the band's rows lie in the box.
  [[nodiscard]] __device__ int rows_in(const Box& box) const {
    return first_slice < box.size[slice_axis]
               ? lesser(ceil_div(box.size[row_axis] - first_row, output_step), band_rows())
               : 0;
  }
};

}  // namespace chanwise::depthwise
