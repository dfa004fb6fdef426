// Where a tile's elements lie in shared memory, and how matrix loads move down it.
#pragma once

#include "device/split.cuh"
#include "device/tile.h"

namespace chanwise {

__device__ inline void store_zeros(int bytes) {
#pragma unroll 1
  for (int at = thread_index() * block_bytes; at < bytes; at += thread_count() * block_bytes) {
    store_shared(at, Packet<block_columns>{});
  }
}

template <class T>
using UnitOf = typename Split<T>::Unit;
/// The bytes from column to column in a tile.
template <class T>
inline constexpr int unit_bytes = sizeof(T) == 1 ? 1 : 2;

__device__ inline int gaps_before(const TileLayout& layout, int channel) { return (channel >> 3) * layout.channel_gap; }

template <class T>
__device__ inline int column_offset(const TileLayout& layout, u32 column) {
  constexpr int width = block_bytes / unit_bytes<T>;
  return static_cast<int>(column / width * layout.block_pitch + column % width * unit_bytes<T>);
}

/// The offset in shared memory of the element at these coordinates of the tile.
template <class T = Float16>
__device__ inline int tile_offset(const TileLayout& layout, int channel, int slice, int row, int column) {
  return layout.offset + channel * layout.pitch[channel_axis] + gaps_before(layout, channel) +
         slice * layout.pitch[slice_axis] + row * layout.pitch[row_axis] + column_offset<T>(layout, column);
}

/// Takes one lane down a column of blocks, `RowStep` rows at a time. Above and below the box it points at zeros.
template <int RowStep>
class RowCursor {
 public:
  /// The coordinates are the tile's. A lane whose slice is outside the box has only zeros.
  __device__ RowCursor(const TileLayout& layout, const Box& box, int part, int channel, int slice, int row)
      : row_(row),
        pitch_(RowStep * layout.pitch[row_axis]),
        offset_(tile_offset(layout, channel, slice, row, 0) + part * layout.part_pitch),
        rows_(static_cast<u32>(slice) < static_cast<u32>(box.size[slice_axis]) ? box.size[row_axis] : 0) {}

  /// A cursor this many blocks to the right, which has only zeros unless `present`.
  [[nodiscard]] __device__ RowCursor moved(int blocks, bool present) const {
    RowCursor cursor = *this;
    cursor.offset_ += blocks * block_bytes;
    if (!present) cursor.rows_ = 0;
    return cursor;
  }

  __device__ int next() {
    // The zeros are read from the bank that the row would have had, which keeps the lanes free of conflicts.
    const int offset = static_cast<u32>(row_) < rows_ ? offset_ : offset_ & (bank_bytes - 1);
    row_ += RowStep;
    offset_ += pitch_;
    return offset;
  }

 private:
  int row_;
  int pitch_;
  int offset_;
  u32 rows_;
};

}  // namespace chanwise
