// Loads a tile whose channels are innermost in two steps, so that all of it is in flight at once. Packets first go as
// they are to the blocks that they will make up, and are then transposed there.
#pragma once

#include "device/tile_copy.cuh"

namespace chanwise {

// Where the packet of one of a block's columns waits.
template <int Grain, class T>
__device__ inline int waiting_place(const TileLayout& layout, u32 column) {
  const u32 at = column * Grain * sizeof(T), block = at / block_bytes;
  return static_cast<int>(block % Grain * layout.pitch[channel_axis] + block / Grain * layout.part_pitch +
                          at % block_bytes);
}

/// Eight lanes share a walk, so `layout` is that of a copy by an eighth of the crew.
template <int Grain, class T>
__device__ inline void start_tile(const TileLayout& layout, const Box& box, const T* tensor, Crew crew, int slot) {
  constexpr int bytes = Grain * sizeof(T);
  const int column = crew.member % 32 / 4;
  const Crew eighth{crew.member / 32 * 4 + crew.member % 4, crew.size / block_columns};
  const auto start = [&](Walk<const T> walk) {
#pragma unroll 2
    for (; walk.steps > 1; walk.advance(layout, 1)) copy_async<bytes>(walk.offset, walk.address, column < walk.columns);
    if (walk.steps > 0) copy_async<bytes>(walk.offset, walk.address, column < walk.last_columns);
  };
  for_each_walk<channel_axis, Grain>(
      layout, box, tensor + column * layout.stride[column_axis], eighth, slot + waiting_place<Grain, T>(layout, column),
      [&]<int Size>(const Walk<const T>& walk) { for_each_round(layout, box, walk, start); });
}

/// The crew must have waited for its copies, and for each other. It takes a channel's blocks as they lie, with the gaps
/// between rows, which costs less than to work their places out.
template <int Grain, class T>
__device__ inline void finish_tile(const TileLayout& layout, const Box& box, Crew crew, int slot) {
  constexpr int parts = Split<T>::parts;
  const int bytes = (box.size[slice_axis] - 1) * layout.pitch[slice_axis] + box.size[row_axis] * layout.pitch[row_axis];
  int at = crew.member * block_bytes;
#pragma unroll 1
  for (int channel = 0; channel < box.size[channel_axis]; channel += Grain, at -= greater(bytes, 0)) {
#pragma unroll 1
    for (; at < bytes; at += crew.size * block_bytes) {
      const int offset = slot + tile_offset(layout, channel, 0, 0, 0) + at;
      Packet<Grain> by_part[parts][block_columns];
#pragma unroll
      for (int column = 0; column < block_columns; ++column) {
        Packet<Grain> split[parts];
        Split<T>::split(load_shared_if<Grain * parts>(true, offset + waiting_place<Grain, T>(layout, column)), split);
#pragma unroll
        for (int part = 0; part < parts; ++part) by_part[part][column] = split[part];
      }
#pragma unroll
      for (int part = 0; part < parts; ++part)
        put_step<channel_axis>(layout, true, offset + part * layout.part_pitch, 0, by_part[part]);
    }
  }
}

}  // namespace chanwise
