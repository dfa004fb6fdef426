// Copies between a tensor and its tile. Layouts differ only here.
// `Innermost` is the axis along which `Grain` elements move as one packet; the planner guarantees their alignment.
#pragma once

#include "device/tile.cuh"

namespace chanwise {

/// The threads that share a copy, and this one's place among them.
struct Crew {
  int member = thread_index();
  int size = thread_count();
};

/// One thread's run of steps. A step is one packet, or one for each of a few columns.
template <class T>
struct Walk {
  T* address;
  int offset;
  int steps;         // that lie in the tile, where they may be its padding
  int columns;       // of the tensor, from the walk's first on
  int last_columns;  // at its last step
  int turn;          // which packet it is along the innermost axis
  int first_column;  // counted as the box's are
  int first_channel;
  int rows;  // of the box, from the walk's first on

  [[nodiscard]] __device__ T* address_of(const TileLayout& layout, int step, int column = 0) const {
    return reinterpret_cast<T*>(reinterpret_cast<u64>(address) + i64{step} * layout.step_bytes) +
           column * layout.stride[column_axis];
  }
  [[nodiscard]] __device__ int offset_of(const TileLayout& layout, int step) const {
    return offset + step * layout.step_pitch;
  }
  [[nodiscard]] __device__ int columns_at(int step) const {
    return step + 1 < steps ? columns : step < steps ? last_columns : 0;
  }

  __device__ void advance(const TileLayout& layout, int count) {
    address = address_of(layout, count);
    offset = offset_of(layout, count);
    steps -= count;
  }
};

template <int Innermost, int Grain, class T>
__device__ inline Walk<T> walk_of(const TileLayout& layout, const Box& box, T* tensor, int index) {
  const int padding = -box.size[column_axis] & (block_bytes / unit_bytes<T> - 1);
  Walk<T> walk{tensor, layout.offset};
  int left[tile_axes];
  bool in_box = true;
#pragma unroll
  for (int place = 0; place < tile_axes; ++place) {
    const int axis = axis_in_place(Innermost, place);
    int at = axis == slice_axis ? index : layout.starts[axis].take_from(index);
    if (place == 0) walk.turn = at;
    if (place == 0 && Grain != loose_grain) at *= Grain == any_grain ? layout.grain : Grain;
    if (axis == column_axis) at *= packets_in_step(Innermost, Grain);
    if (axis == column_axis) walk.first_column = box.first[axis] + at;
    if (axis == channel_axis) walk.first_channel = box.first[axis] + at;
    walk.address += static_cast<u32>(box.first[axis] + at) * (place == 0 && Grain != 1 ? 1 : layout.stride[axis]);
    walk.offset += axis == column_axis ? column_offset<T>(layout, at) : at * layout.pitch[axis];
    if (axis == channel_axis) walk.offset += gaps_before(layout, at);
    left[axis] = box.size[axis] - at + (axis == column_axis ? padding : 0);
    in_box = in_box && left[axis] > 0;
  }
  const int distance = !in_box ? 0 : layout.walks_slices ? left[slice_axis] : left[row_axis];
  walk.steps = layout.step.quotient(distance + layout.step.value - 1);
  walk.columns = walk.last_columns = left[column_axis] - padding;
  walk.rows = left[row_axis];
  if (box.missing > 0 && !layout.walks_slices && walk.rows == 1 + (walk.steps - 1) * layout.step.value)
    walk.last_columns -= box.missing;
  return walk;
}

/// Steps that a copy takes at a time, where they need no tests.
inline constexpr int even_steps = 4;

/// Calls `use(walk)` for each round of rows. A layout that has only one needs no registers for more.
template <bool InRounds = true, class T, class Use>
__device__ __forceinline__ void for_each_round(const TileLayout& layout, const Box& box, Walk<T> walk, const Use& use) {
#pragma unroll 1
  do {
    Walk<T> round = walk;
    if (box.missing > 0 && layout.walks_slices && walk.rows == 1) round.last_columns = round.columns -= box.missing;
    use(round);
    walk.address = reinterpret_cast<T*>(reinterpret_cast<u64>(walk.address) + layout.round_bytes);
    walk.offset += layout.round_pitch;
    walk.rows -= layout.round_rows;
  } while (InRounds && walk.rows > 0);
}

/// Calls `use.operator()<Count>(walk)` for batches of `Count` steps that are as wide as each other, largest first.
template <int Most, bool InRounds = true, class T, class Use>
__device__ __forceinline__ void for_each_batch(const TileLayout& layout, const Box& box, Walk<T> walk, const Use& use) {
  const int uneven = Most > 1 && box.missing > 0 && !layout.walks_slices ? 1 : 0;
#pragma unroll 1
  for (; walk.steps >= Most + uneven; walk.advance(layout, Most))
    for_each_round<InRounds>(layout, box, walk, [&](const Walk<T>& round) { use.template operator()<Most>(round); });
  if constexpr (Most > 1) for_each_batch<(Most > even_steps ? even_steps : 1), InRounds>(layout, box, walk, use);
}

// Packets that lie across the rows are turned into blocks of those, 8 pitches from the next packets' and so in the same
// banks. Neighbouring packets therefore start at different words. Channels have a gap instead.
template <int Innermost>
constexpr int rotation_of(u32 turn) {
  return Innermost == row_axis ? static_cast<int>(turn % 2 * 2 + turn / 2 % 2) : 0;
}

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

// Of the block that a rotated packet's element `index` goes to.
template <int Innermost, int Grain, class Unit>
__device__ inline int place_of(const TileLayout& layout, int index, u32 turn) {
  constexpr int per_word = 4 / sizeof(Unit);
  if (Grain == 4 * per_word)
    index = ((index / per_word + rotation_of<Innermost>(turn)) & 3) * per_word + index % per_word;
  return index * layout.pitch[Innermost] + (Innermost == channel_axis ? gaps_before(layout, index) : 0);
}

template <int Rows, int Columns, class Unit>
__device__ inline Packet<Rows, Unit> column_of(const Packet<Columns, Unit> (&rows)[Rows], int column) {
  Packet<Rows, Unit> packet{};
#pragma unroll
  for (int row = 0; row < Rows; ++row) {
    if constexpr (sizeof(Unit) == 1 || Rows == 1) {
      packet.put(row, rows[row].get(column));
    } else if (row % 2 == 0) {
      packet.put_pair(row, join_halves(rows[row].words[column / 2], rows[row + 1].words[column / 2], column % 2));
    }
  }
  return packet;
}

template <int Innermost, int Grain, class Unit, int Count>
__device__ inline void put_step(const TileLayout& layout, bool wanted, int offset, u32 turn,
                                Packet<Grain, Unit> (&packets)[Count]) {
  if constexpr (Count == 1) {
    store_shared_if(wanted, offset, packets[0]);
  } else {
#pragma unroll
    for (auto& packet : packets) packet = rotated(packet, rotation_of<Innermost>(turn));
#pragma unroll
    for (int i = 0; i < Grain; ++i)
      store_shared_if(wanted, offset + place_of<Innermost, Grain, Unit>(layout, i, turn), column_of(packets, i));
  }
}

template <int Innermost, int Grain, class Unit, int Count>
__device__ inline void get_step(const TileLayout& layout, int offset, u32 turn, Packet<Grain, Unit> (&packets)[Count]) {
  if constexpr (Innermost == column_axis) {
    packets[0] = load_shared_if<Grain, Unit>(true, offset);
  } else {
    Packet<Count, Unit> blocks[Grain];
#pragma unroll
    for (int i = 0; i < Grain; ++i)
      blocks[i] = load_shared_if<Count, Unit>(true, offset + place_of<Innermost, Grain, Unit>(layout, i, turn));
#pragma unroll
    for (int i = 0; i < Count; ++i) packets[i] = rotated(column_of(blocks, i), -rotation_of<Innermost>(turn));
  }
}

/// Calls `use.operator()<Grain>(walk)` for each of this thread's walks, with the size of the packets as a constant.
template <int Innermost, int Grain, class T, class Use>
__device__ __forceinline__ void for_each_walk(const TileLayout& layout, const Box& box, T* tensor, Crew crew, int slot,
                                              const Use& use) {
#pragma unroll 1
  for (int index = crew.member; index < layout.walks; index += crew.size) {
    Walk<T> walk = walk_of<Innermost, Grain>(layout, box, tensor, index);
    walk.offset += slot;
    if constexpr (Grain != any_grain) {
      use.template operator()<Grain>(walk);
    } else if (layout.grain * sizeof(T) == 16) {
      use.template operator()<16 / sizeof(T)>(walk);
    } else if (layout.grain * sizeof(T) == 8) {
      use.template operator()<8 / sizeof(T)>(walk);
    } else {
      use.template operator()<4 / sizeof(T)>(walk);
    }
  }
}

/// Stands in for a function from a channel to its `Load`.
struct NoStage {};

template <bool Wanted, class StageOf>
__device__ inline auto stage_if(const StageOf& stage_of) {
  if constexpr (Wanted) {
    return stage_of;
  } else {
    return NoStage{};
  }
}

// A packet's elements through the stage of their channel, which is the same for all if there is only one.
template <class T, class Stage, int Channels, int Count>
__device__ inline void apply_stage(const Stage (&stages)[Channels], Packet<Count>& packet, bool present) {
  constexpr int size = sizeof packet / sizeof(T);
  const auto staged = [&](int i, float element) { return stages[i % Channels].padded(element, present); };
#pragma unroll
  for (int i = 0; i < size; i += 4 / sizeof(T)) {
    auto& word = packet.words[i * sizeof(T) / 4];
    if constexpr (is_same<T, float>) {
      word = bits_of_float(staged(i, float_of_bits(word)));
    } else {
      word = narrow_pair<T>(staged(i, widen_field<T>(word, 0)), size > 1 ? staged(i + 1, widen_field<T>(word, 1)) : 0);
    }
  }
}

// Loads all the steps before it stores the first.
template <int Innermost, int Grain, int Margin, bool Exact, int Steps, class T, class StageOf>
__device__ __forceinline__ void load_steps(const TileLayout& layout, const Walk<const T>& walk,
                                           const StageOf& stage_of) {
  constexpr int parts = Split<T>::parts;
  constexpr int count = packets_in_step(Innermost, Grain);
  constexpr int size = Grain == loose_grain ? 1 : Grain;
  const auto present = [&](int step, int column) {
    return column < walk.columns_at(step) && (column >= Margin || walk.first_column >= Margin);
  };
  Packet<size * parts, UnitOf<T>> packets[Steps * count];
#pragma unroll
  for (int i = 0; i < Steps * count; ++i) {
    const int step = i / count, column = i % count;
    const T* address =
        Grain == loose_grain ? walk.address_of(layout, step) + column : walk.address_of(layout, step, column);
    packets[i] = load_global_if<size * parts, UnitOf<T>>(present(step, column), address);
  }
  if constexpr (!is_same<StageOf, NoStage>) {
    constexpr int channels = Innermost == channel_axis ? size : 1;
    decltype(stage_of(0)) stages[channels];
#pragma unroll
    for (int i = 0; i < channels; ++i) stages[i] = stage_of(walk.first_channel + i);
#pragma unroll
    for (int i = 0; i < Steps * count; ++i) apply_stage<T>(stages, packets[i], present(i / count, i % count));
  }
#pragma unroll
  for (int step = 0; step < Steps; ++step) {
    Packet<size, UnitOf<T>> by_part[parts][count];
#pragma unroll
    for (int i = 0; i < count; ++i) {
      Packet<size, UnitOf<T>> split[parts];
      Split<T>::template split<Exact>(packets[step * count + i], split);
#pragma unroll
      for (int part = 0; part < parts; ++part) by_part[part][i] = split[part];
    }
#pragma unroll
    for (int part = 0; part < parts; ++part) {
      put_step<Innermost>(layout, step == 0 || step < walk.steps,
                          walk.offset_of(layout, step) + part * layout.part_pitch, walk.turn, by_part[part]);
    }
  }
}

template <int Innermost, int Grain, int Margin, bool Exact, int Most, class T, class StageOf>
__device__ __forceinline__ void load_walk(const TileLayout& layout, const Box& box, Walk<const T> walk,
                                          const StageOf& stage_of) {
  constexpr int bytes = (Grain == loose_grain ? 1 : Grain) * sizeof(T);
  if constexpr (is_same<StageOf, NoStage> && Grain != loose_grain &&
                is_asynchronous(Innermost, bytes, Split<T>::parts)) {
    const bool inside = Margin == 0 || walk.first_column >= Margin;
    for_each_batch<Most>(layout, box, walk, [&]<int Count>(const Walk<const T>& batch) {
      const bool present = inside && (Count > 1 ? batch.columns : batch.columns_at(0)) > 0;
#pragma unroll
      for (int step = 0; step < Count; ++step)
        copy_async<bytes>(batch.offset_of(layout, step), batch.address_of(layout, step), present);
    });
  } else {
    constexpr int batch = packets_in_flight(bytes) / packets_in_step(Innermost, Grain);
#pragma unroll 1
    for (; walk.steps > 0; walk.advance(layout, batch)) {
      for_each_round(layout, box, walk, [&](const Walk<const T>& round) {
        load_steps<Innermost, Grain, Margin, Exact, batch>(layout, round, stage_of);
      });
    }
  }
}

/// Fills the tile with the elements' parts, or with their fields if `Exact`. It is complete after `wait_for_tiles`.
/// The box counts its columns from `Margin` zeros before the tensor's first. `slot` is added to the layout's offset.
template <int Innermost, int Grain, int Margin, bool Exact = false, int Most = even_steps, class T,
          class StageOf = NoStage>
__device__ inline void load_tile(const TileLayout& layout, const Box& box, const T* tensor, Crew crew = {},
                                 int slot = 0, const StageOf& stage_of = {}) {
  for_each_walk<Innermost, Grain>(layout, box, tensor - Margin * layout.stride[column_axis], crew, slot,
                                  [&]<int Size>(Walk<const T> walk) {
                                    load_walk<Innermost, Size, Margin, Exact, Most>(layout, box, walk, stage_of);
                                  });
}

__device__ inline void wait_for_tiles() {
  commit_copies();
  wait_copies<0>();
  sync_block();
}

// Shared memory is read for all the steps first, so that its latencies overlap.
template <int Innermost, int Grain, int Steps, class T>
__device__ __forceinline__ void store_steps(const TileLayout& layout, const Walk<T>& walk, int columns) {
  constexpr int parts = Split<T>::parts;
  constexpr int count = packets_in_step(Innermost, Grain);
  Packet<Grain, UnitOf<T>> by_part[Steps][parts][count];
#pragma unroll
  for (int i = 0; i < Steps * parts; ++i) {
    const int offset = walk.offset_of(layout, i / parts) + i % parts * layout.part_pitch;
    get_step<Innermost>(layout, offset, walk.turn, by_part[i / parts][i % parts]);
  }
#pragma unroll
  for (int i = 0; i < Steps * count; ++i) {
    Packet<Grain, UnitOf<T>> fields[parts];
#pragma unroll
    for (int part = 0; part < parts; ++part) fields[part] = by_part[i / count][part][i % count];
    store_global_if(i % count == 0 || i % count < columns, walk.address_of(layout, i / count, i % count),
                    Split<T>::from_fields(fields));
  }
}

/// Writes out a tile of the results' fields.
template <int Innermost, int Grain, int Most = even_steps, bool InRounds = true, class T>
__device__ inline void store_tile(const TileLayout& layout, const Box& box, T* tensor, Crew crew = {}, int slot = 0) {
  for_each_walk<Innermost, Grain>(layout, box, tensor, crew, slot, [&]<int Size>(Walk<T> walk) {
    if (walk.columns <= 0) return;
    for_each_batch<Innermost == column_axis ? Most : 1, InRounds>(
        layout, box, walk, [&]<int Count>(const Walk<T>& batch) {
          const int columns = Count > 1 ? batch.columns : batch.columns_at(0);
          if (columns > 0) store_steps<Innermost, Size, Count>(layout, batch, columns);
        });
  });
}

}  // namespace chanwise
