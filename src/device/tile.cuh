// Copies between a tensor and its tile, and matrix loads from the tile. Layouts differ only here.
// `Innermost` is the axis along which `Grain` elements move as one packet; the planner guarantees their alignment.
#pragma once

#include "device/ptx.cuh"
#include "device/tile.h"

namespace chanwise {

__device__ inline void store_zeros(int offset, int bytes) {
  for (int at = thread_index() * block_bytes; at < bytes; at += thread_count() * block_bytes) {
    store_shared(offset + at, Packet<block_columns>{});
  }
}

/// One thread's run of packets. Distances are in elements along the walk's axis.
template <class T>
struct Walk {
  T* address;
  int offset;
  int in_tensor;  // packets nearer than this lie in the tensor
  int in_tile;    // and those nearer than this in the tile, where they may be its padding
  int step;
  i64 address_step;
  int offset_step;

  [[nodiscard]] __device__ bool reaches_tensor(int packet) const { return packet * step < in_tensor; }
  [[nodiscard]] __device__ bool reaches_tile(int packet) const { return packet * step < in_tile; }
  __device__ void advance() {
    address += address_step;
    offset += offset_step;
  }
};

template <int Innermost, int Grain, class T, class Visit>
__device__ inline void for_each_walk(const TileLayout& layout, const Box& box, T* tensor, int stage, Visit visit) {
  constexpr int outer = outer_spatial_axis(Innermost);
  const int padded_columns = round_up(box.size[column_axis], block_columns);
#pragma unroll
  for (int axis = 0; axis < tile_axes; ++axis) tensor += box.first[axis] * layout.stride[axis];
  const i64 address_step = layout.step * (layout.walks_images ? layout.stride[image_axis] : layout.stride[outer]);
  const int offset_step = layout.step * (layout.walks_images ? layout.pitch[image_axis] : layout.pitch[outer]);
#pragma unroll 1
  for (int index = thread_index(); index < layout.walks; index += thread_count()) {
    Walk<T> walk{tensor, stage + layout.offset, 0, 0, layout.step, address_step, offset_step};
    int left[tile_axes];
    int rest = index;
    bool in_box = true;
#pragma unroll
    for (int place = 0; place < tile_axes; ++place) {
      const int axis = axis_in_place(Innermost, place);
      const int at = (axis == image_axis ? rest : layout.starts[axis].take_from(rest)) * (place == 0 ? Grain : 1);
      walk.address += at * layout.stride[axis];
      walk.offset += at * layout.pitch[axis];
      left[axis] = (axis == column_axis ? padded_columns : box.size[axis]) - at;
      in_box = in_box && left[axis] > 0;
    }
    if (!in_box) continue;
    const int real_columns = left[column_axis] - padded_columns + box.size[column_axis];
    walk.in_tile = layout.walks_images ? left[image_axis] : left[outer];
    walk.in_tensor = real_columns > 0 ? walk.in_tile : 0;
    if (outer == column_axis && !layout.walks_images) walk.in_tensor = real_columns;
    visit(walk);
  }
}

/// Fills the tile. It is complete after `commit_copies`, `wait_copies` and `sync_block`.
template <int Innermost, int Grain, class T>
__device__ inline void load_tile(const TileLayout& layout, const Box& box, const T* tensor, int stage) {
  for_each_walk<Innermost, Grain>(layout, box, tensor, stage, [&](Walk<const T> walk) {
    if constexpr (Innermost == column_axis && Grain > 1) {
#pragma unroll 1
      for (int packet = 0; walk.reaches_tile(packet); ++packet, walk.advance()) {
        copy_async<2 * Grain>(walk.offset, walk.address, walk.in_tensor > 0);
      }
    } else {
      // All loads go first, so that their latencies overlap.
      Packet<Grain> packets[longest_walk] = {};
#pragma unroll
      for (int packet = 0; packet < longest_walk; ++packet, walk.address += walk.address_step) {
        if (walk.reaches_tensor(packet))
          packets[packet] = load_global(reinterpret_cast<const Packet<Grain>*>(walk.address));
      }
#pragma unroll
      for (int packet = 0; packet < longest_walk; ++packet, walk.offset += walk.offset_step) {
        if (!walk.reaches_tile(packet)) break;
#pragma unroll
        for (int i = 0; i < Grain; ++i) store_shared(walk.offset + i * layout.pitch[Innermost], packets[packet].get(i));
      }
    }
  });
}

template <int Innermost, int Grain, class T>
__device__ inline void store_tile(const TileLayout& layout, const Box& box, T* tensor, int stage) {
  for_each_walk<Innermost, Grain>(layout, box, tensor, stage, [&](Walk<T> walk) {
#pragma unroll 2
    for (int packet = 0; walk.reaches_tensor(packet); ++packet, walk.advance()) {
      Packet<Grain> values{};
      if constexpr (Innermost == column_axis) {
        values = load_shared<Packet<Grain>>(walk.offset);
      } else {
#pragma unroll
        for (int i = 0; i < Grain; ++i) values.put(i, load_shared<u16>(walk.offset + i * layout.pitch[Innermost]));
      }
      store_global(reinterpret_cast<Packet<Grain>*>(walk.address), values);
    }
  });
}

/// The offset in shared memory of the element at these coordinates of the tile.
__device__ inline int tile_offset(const TileLayout& layout, int stage, int channel, int image, int row, int column) {
  return stage + layout.offset + channel * layout.pitch[channel_axis] + image * layout.pitch[image_axis] +
         row * layout.pitch[row_axis] + column * 2;
}

/// Takes one lane down a column of blocks, `RowStep` rows at a time. Outside the box it reads zeros.
template <int RowStep>
class RowCursor {
 public:
  /// `channel` and `image` count from the box's first; `row` and `column` are the tensor's.
  __device__ RowCursor(const TileLayout& layout, const Box& box, int stage, int channel, int image, int row, int column)
      : row_(row - box.first[row_axis]), pitch_(RowStep * layout.pitch[row_axis]) {
    column -= box.first[column_axis];
    offset_ = tile_offset(layout, stage, channel, image, row_, column);
    rows_ = image < box.size[image_axis] && column >= 0 && column < box.size[column_axis] ? box.size[row_axis] : 0;
  }

  template <bool Transpose>
  __device__ void load_next(u32 (&matrices)[4]) {
    // The zeros are read from the bank that the row would have had, which keeps the lanes free of conflicts.
    load_matrices<Transpose>(matrices, static_cast<u32>(row_) < rows_ ? offset_ : offset_ & (zero_bytes - 1));
    row_ += RowStep;
    offset_ += pitch_;
  }

 private:
  int row_;
  int pitch_;
  int offset_;
  u32 rows_;
};

}  // namespace chanwise
