// The filters' tables in shared memory. A channel has one for each plane of its filter and each phase of its rows.
// Where the band has no tap, a table holds -0, which no tap is: so the two can be told apart.
#pragma once

#include "device/non_finite.cuh"
#include "ops/depthwise/banded/pipeline/work.cuh"

namespace chanwise::depthwise::pipeline {

inline constexpr int planes = SUMMANDS * SLICE_TAPS;
inline constexpr int entry_rows = table_rows(STEPS * SECTIONS);  // which lie together

/// From the start of the group's slot.
__device__ inline int table_offset(const Pipeline& p, int channel, int plane, int phase, int entry) {
  return (((channel * planes + plane) * tap_step + phase) * p.entries.value + entry) * entry_rows * entry_bytes;
}

inline constexpr int word_taps = band.word_columns();

/// How far the entry's `index`-th tap lies from its leftmost.
constexpr int tap_place(int index) {
  return COLUMN_SPREAD * (index % word_taps) + (index < word_taps ? COLUMN_STRIDE : 0);
}
inline constexpr int tap_places = tap_place(word_taps - 1) + 1;

constexpr bool is_tap_place(int place) {
  for (int index = 0; index < 2 * word_taps; ++index) {
    if (tap_place(index) == place) return true;
  }
  return false;
}

/// A thread fills this many rows of an entry at a time.
inline constexpr int table_walk = even_part(entry_rows, 36 / lesser(tap_places, 2 * word_taps));
inline constexpr int table_walks = ceil_div(entry_rows, table_walk);

__device__ inline void fill_entry(const Pipeline& p, const Element* filter, int phase, int entry, int first_row,
                                  int offset) {
  const Geometry& geometry = p.geometry;
  const int first_tap_row = phase + (first_row - 1) * tap_step;
  Packet<1, Unit> taps[table_walk][tap_places];
  u32 absent[tap_places];  // a bit for each row
#pragma unroll
  for (int place = 0; place < tap_places; ++place) {
    if (!is_tap_place(place)) continue;
    const u32 position = 2 * entry + place + block_columns * p.first_diagonal - (block_columns - 1) * COLUMN_STRIDE +
                         static_cast<int>(geometry.axes[2].pad);
    const u32 column = position / COLUMN_DILATION;
    int first = -first_tap_row, end = static_cast<int>(geometry.axes[1].taps) + first;
    if constexpr (FOLDED) {
      const int tap = first_tap_row * fold_columns + column + fold_origin(p.unfolded.axes[2], geometry.axes[1]);
      first = greater(first, ceil_div(-tap, fold_columns));
      end = lesser(end, ceil_div(static_cast<int>(p.unfolded.axes[2].taps) - tap, fold_columns));
    }
    if (position % COLUMN_DILATION != 0 || column >= geometry.axes[2].taps) end = 0;
    const auto rows_from = [](int row) { return ~0U << lesser(greater(ceil_div(row, tap_step), 0), table_walk); };
    absent[place] = ~rows_from(first) | rows_from(end);
    const Element* tap = filter + first_tap_row * geometry.weight.spatial[1] + column * geometry.weight.spatial[2];
#pragma unroll
    for (int row = 0; row < table_walk; ++row, tap += tap_step * geometry.weight.spatial[1])
      taps[row][place] = load_global_if<1, Unit>((absent[place] >> row & 1) == 0, tap);
  }
#pragma unroll
  for (int row = 0; row < table_walk; ++row) {
    Packet<2 * word_taps, Unit> elements{};
#pragma unroll
    for (int i = 0; i < 2 * word_taps; ++i) elements.put(i, taps[row][tap_place(i)].get(0));
    if constexpr (!quantized) {
#pragma unroll
      for (int word = 0; word < 2; ++word) {
        const u32 gaps = (absent[tap_place(2 * word)] & 0xffff) | absent[tap_place(2 * word + 1)] << 16;
        elements.words[word] = with_gaps(elements.words[word], gaps << (15 - row));
      }
    }
    store_shared_if(first_row + row < entry_rows, offset + row * entry_bytes, elements);
  }
}

/// Fills the tables of some of a run's groups of channels.
__device__ __forceinline__ void fill_tables(const Pipeline& p, const Run& run, const Element* weight, Interval groups,
                                            Crew crew) {
  const Strides& strides = p.geometry.weight;
  const int walks = groups.size * p.group_channels.value * planes * tap_step * table_walks * p.entries.value;
#pragma unroll 1
  for (int index = crew.member; index < walks; index += crew.size) {
    int rest = index;
    const int entry = p.entries.take_from(rest);
    const int first_row = take_from(rest, table_walks) * table_walk;
    const int phase = take_from(rest, tap_step);
    const int plane = take_from(rest, planes);
    const int channel = p.group_channels.take_from(rest);
    const int group = groups.first + rest;
    const int filter = run.place_of(group) * p.group_channels.value + channel;
    if (filter >= p.tiling.extent[channel_axis]) continue;
    fill_entry(p,
               weight + p.geometry.first_tap + (filter * SUMMANDS + plane / SLICE_TAPS) * strides.channel +
                   plane % SLICE_TAPS * strides.spatial[0],
               phase, entry, first_row,
               p.tables[group].offset + table_offset(p, channel, plane, phase, entry) + first_row * entry_bytes);
  }
}

}  // namespace chanwise::depthwise::pipeline
