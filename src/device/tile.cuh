// Copies between a tensor and its tile, and matrix loads from the tile. Layouts differ only here.
// `Innermost` is the axis along which `Grain` elements move as one packet; the planner guarantees their alignment.
#pragma once

#include "device/split.cuh"
#include "device/tile.h"

namespace chanwise {

__device__ inline void store_zeros(int bytes, int offset = 0) {
#pragma unroll 1
  for (int at = thread_index() * block_bytes; at < bytes; at += thread_count() * block_bytes) {
    store_shared(offset + at, Packet<block_columns>{});
  }
}

template <class T>
using UnitOf = typename Split<T>::Unit;
/// The bytes from column to column in a tile.
template <class T>
inline constexpr int unit_bytes = sizeof(T) == 1 ? 1 : 2;

/// One thread's run of packets.
template <class T>
struct Walk {
  T* address;
  int offset;
  int in_tensor;  // how many of them lie in the tensor
  int in_tile;    // and in the tile, where they may be its padding
  int turn;       // which packet it is along the innermost axis

  [[nodiscard]] __device__ T* address_of(const TileLayout& layout, int packet) const {
    return reinterpret_cast<T*>(reinterpret_cast<u64>(address) + i64{packet} * layout.step_bytes);
  }
  [[nodiscard]] __device__ int offset_of(const TileLayout& layout, int packet) const {
    return offset + packet * layout.step_pitch;
  }

  __device__ void advance(const TileLayout& layout, int packets) {
    *this = {address_of(layout, packets), offset_of(layout, packets), in_tensor - packets, in_tile - packets, turn};
  }
};

template <int Innermost, int Grain, class T>
__device__ inline Walk<T> walk_of(const TileLayout& layout, const Box& box, T* tensor, int index) {
  constexpr int outer = outer_axis(Innermost);
  const int padding = -box.size[column_axis] & (block_bytes / unit_bytes<T> - 1);
  Walk<T> walk{tensor, layout.offset, 0, 0, 0};
  int left[tile_axes];
  bool in_box = true;
#pragma unroll
  for (int place = 0; place < tile_axes; ++place) {
    const int axis = axis_in_place(Innermost, place);
    int at = axis == slice_axis ? index : layout.starts[axis].take_from(index);
    if (place == 0) walk.turn = at, at *= Grain;
    walk.address += static_cast<u32>(box.first[axis] + at) * (place == 0 && Grain > 1 ? 1 : layout.stride[axis]);
    walk.offset += at * (axis == column_axis ? unit_bytes<T> : layout.pitch[axis]);
    if (axis == column_axis) walk.offset += static_cast<u32>(at) / block_columns * layout.block_gap;
    left[axis] = box.size[axis] - at + (axis == column_axis ? padding : 0);
    in_box = in_box && left[axis] > 0;
  }
  const auto packets_within = [&](int distance) { return layout.step.quotient(distance + layout.step.value - 1); };
  walk.in_tile = packets_within(!in_box ? 0 : layout.walks_slices ? left[slice_axis] : left[outer]);
  walk.in_tensor = left[column_axis] > padding ? walk.in_tile : 0;
  if (outer == column_axis && !layout.walks_slices && walk.in_tensor > 0)
    walk.in_tensor = packets_within(left[column_axis] - padding);
  if (box.missing > 0 && left[column_axis] - padding <= box.missing && walk.in_tensor > 0) {
    if (!layout.walks_slices || left[row_axis] == 1) walk.in_tensor = packets_within(left[row_axis] - 1);
  }
  return walk;
}

// A packet that lies across rows or channels is scattered over them, 8 pitches from the next packet and so in the
// same banks. Neighbouring packets therefore start at different words.
template <int Grain, class Unit>
__device__ inline Packet<Grain, Unit> rotated(Packet<Grain, Unit> packet, int words) {
  if constexpr (sizeof packet == 16) {
#pragma unroll
    for (int bit = 1; bit <= 2; ++bit) {
      const auto before = packet;
#pragma unroll
      for (int word = 0; word < 4; ++word)
        packet.words[word] = (words & bit) != 0 ? before.words[(word + bit) % 4] : before.words[word];
    }
  }
  return packet;
}
template <int Grain, class Unit>
__device__ inline int rotated_index(int index, int words) {
  constexpr int per_word = 4 / sizeof(Unit);
  return Grain == 4 * per_word ? (index / per_word + words) % 4 * per_word + index % per_word : index;
}

template <int Innermost, int Grain, class Unit>
__device__ inline void put_packet(const TileLayout& layout, bool wanted, int offset, int turn,
                                  Packet<Grain, Unit> packet) {
  if constexpr (Innermost == column_axis) {
    store_shared_if(wanted, offset, packet);
  } else {
    packet = rotated(packet, turn);
#pragma unroll
    for (int i = 0; i < Grain; ++i)
      store_shared_if(wanted, offset + rotated_index<Grain, Unit>(i, turn) * layout.pitch[Innermost],
                      Packet<1, Unit>{packet.get(i)});
  }
}

template <int Innermost, int Grain, class Unit>
__device__ inline Packet<Grain, Unit> get_packet(const TileLayout& layout, bool wanted, int offset, int turn) {
  if constexpr (Innermost == column_axis) {
    return load_shared_if<Grain, Unit>(wanted, offset);
  } else {
    Packet<Grain, Unit> packet{};
#pragma unroll
    for (int i = 0; i < Grain; ++i)
      packet.put(i,
                 load_shared_if<1, Unit>(wanted, offset + rotated_index<Grain, Unit>(i, turn) * layout.pitch[Innermost])
                     .words[0]);
    return rotated(packet, -turn);
  }
}

/// Fills the tile with the elements' parts, or with their fields if `Exact`. It is complete after `wait_for_tiles`.
/// The tile lies `shift` bytes from its layout's place.
template <int Innermost, int Grain, bool Exact = false, class T>
__device__ inline void load_tile(const TileLayout& layout, const Box& box, const T* tensor, int shift = 0) {
  constexpr int parts = Split<T>::parts;
  constexpr bool asynchronous = is_asynchronous(Innermost, Grain * sizeof(T), parts);
  constexpr int batch = asynchronous ? 1 : packets_in_flight(Grain * sizeof(T), Innermost == column_axis ? 1 : Grain);
#pragma unroll 1
  for (int index = thread_index(); index < layout.walks; index += thread_count()) {
    auto walk = walk_of<Innermost, Grain>(layout, box, tensor, index);
    walk.offset += shift;
#pragma unroll 1
    for (; walk.in_tile > 0; walk.advance(layout, batch)) {
      if constexpr (asynchronous) {
        copy_async<Grain * sizeof(T)>(walk.offset, walk.address, walk.in_tensor > 0);
      } else {
        Packet<Grain * parts, UnitOf<T>> packets[batch];
#pragma unroll
        for (int packet = 0; packet < batch; ++packet) {
          packets[packet] =
              load_global_if<Grain * parts, UnitOf<T>>(packet < walk.in_tensor, walk.address_of(layout, packet));
        }
#pragma unroll
        for (int packet = 0; packet < batch; ++packet) {
          Packet<Grain, UnitOf<T>> split[parts];
          Split<T>::template split<Exact>(packets[packet], split);
#pragma unroll
          for (int part = 0; part < parts; ++part) {
            put_packet<Innermost>(layout, packet < walk.in_tile,
                                  walk.offset_of(layout, packet) + part * layout.part_pitch, walk.turn, split[part]);
          }
        }
      }
    }
  }
}

__device__ inline void wait_for_tiles() {
  commit_copies();
  wait_copies<0>();
  sync_block();
}

/// Writes out a tile of the results' fields.
template <int Innermost, int Grain, class T>
__device__ inline void store_tile(const TileLayout& layout, const Box& box, T* tensor) {
  constexpr int parts = Split<T>::parts;
  // Shared memory is read for a few packets at a time, so that its latencies overlap.
  constexpr int batch = (Innermost == column_axis ? 8 : 4) / (Grain > 8 && Innermost != column_axis ? 4
                                                              : Grain > 2                           ? 2
                                                                                                    : 1);
#pragma unroll 1
  for (int index = thread_index(); index < layout.walks; index += thread_count()) {
#pragma unroll 1
    for (auto walk = walk_of<Innermost, Grain>(layout, box, tensor, index); walk.in_tensor > 0;
         walk.advance(layout, batch)) {
      Packet<Grain, UnitOf<T>> fields[batch][parts];
#pragma unroll
      for (int i = 0; i < batch * parts; ++i) {
        const int offset = walk.offset_of(layout, i / parts) + i % parts * layout.part_pitch;
        fields[i / parts][i % parts] =
            get_packet<Innermost, Grain, UnitOf<T>>(layout, i / parts < walk.in_tensor, offset, walk.turn);
      }
#pragma unroll
      for (int packet = 0; packet < batch; ++packet) {
        store_global_if(packet < walk.in_tensor, walk.address_of(layout, packet),
                        Split<T>::from_fields(fields[packet]));
      }
    }
  }
}

/// The offset in shared memory of the element at these coordinates of the tile.
template <class T = Float16>
__device__ inline int tile_offset(const TileLayout& layout, int channel, int slice, int row, int column) {
  return layout.offset + channel * layout.pitch[channel_axis] + slice * layout.pitch[slice_axis] +
         row * layout.pitch[row_axis] + column * unit_bytes<T>;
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
