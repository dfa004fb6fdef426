// What the kernels that filter share: filters staged in shared memory, and a row's products.
#pragma once

#include "ops/depthwise/direct/operands.cuh"

namespace chanwise::depthwise::direct {

constexpr int layers = SUMMANDS * DEPTH_TAPS;

// A lane's filters lie in shared memory as sums, FILTER_LAYER of them from one layer to the next.
constexpr int filter_sums = layers * FILTER_LAYER;
constexpr int lane_bytes = filter_pitch(filter_sums * sizeof(Sum));

constexpr int staged_place(int row, int column, int channel) {
  return row * FILTER_ROW + (column * CHANNELS + channel) * FILTER_COLUMN;
}

/// Copies the block's filters to shared memory. Neighbouring threads read neighbouring taps, whereas each thread
/// reading its own filter would touch a cache line per lane and tap.
__device__ inline void stage_filters(const Geometry& geometry, const Division& division, const Element* weight,
                                     const ThreadPosition& position) {
  constexpr int taps = CHANNELS * layers * ROW_TAPS * COLUMN_TAPS;
  const int lanes = lesser(division.lanes.value, division.groups - position.first_group);
  const int teams = greater(thread_count() / taps, 1);
  const i64 lane_stride = summand_channel<SUMMANDS>(division, CHANNELS, 0) * geometry.weight.channel;
#pragma unroll 1
  for (int job = thread_index(); job < teams * taps; job += thread_count()) {
    u32 rest = job;
    const int column = take_from(rest, COLUMN_TAPS);
    const int row = take_from(rest, ROW_TAPS);
    const int layer = take_from(rest, layers);
    const int channel = take_from(rest, CHANNELS);
    const int team = rest;
    const Position<int> tap{.channel = summand_channel<SUMMANDS>(
                                division, (position.first_group + team) * CHANNELS + channel, layer / DEPTH_TAPS),
                            .spatial = {layer % DEPTH_TAPS, row, column}};
    const Element* from = weight + geometry.first_tap + offset_of(geometry.weight, tap);
    const int to = (layer * FILTER_LAYER + staged_place(row, column, channel)) * sizeof(Sum);
    constexpr int batch = 8;  // loads in flight
#pragma unroll 1
    for (int lane = team; lane < lanes; lane += batch * teams) {
      Element values[batch] = {};
#pragma unroll
      for (int i = 0; i < batch; ++i, from += teams * lane_stride) {
        if (lane + i * teams < lanes) values[i] = load_global(from);
      }
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        if (lane + i * teams < lanes) store_shared(to + (lane + i * teams) * lane_bytes, widen(values[i]));
      }
    }
  }
  sync_block();
}

/// `Count` staged sums from `first` on, which must lie on a 16-byte boundary.
template <int Count>
struct Taps {
  static constexpr int per_read = 16 / sizeof(Sum);
  struct alignas(16) Read {
    Sum at[per_read];
  };

  Sum at[round_up(Count, per_read)];

  __device__ __forceinline__ Taps(const ThreadPosition& position, int first) {
#pragma unroll
    for (int tap = 0; tap < Count; tap += per_read) {
      const auto read = load_shared<Read>(position.lane * lane_bytes + (first + tap) * sizeof(Sum));
#pragma unroll
      for (int i = 0; i < per_read; ++i) at[tap + i] = read.at[i];
    }
  }
};

constexpr int open_rows = row_pace.open_outputs();

/// Adds a row of a step to the open rows. An instruction reads one register from each of two banks and can keep a third
/// from its predecessor. So an input stays while its products pass, and a filter's rows alternate between the banks,
/// which leaves the other bank to their sums.
__device__ __forceinline__ void add_window(Values<COLUMNS> (&sums)[open_rows], const Window& window, int row,
                                           const Sum* taps) {
#pragma unroll
  for (int input = 0; input < window_columns * CHANNELS; ++input) {
#pragma unroll
    for (int output = 0; output < open_rows * COLUMNS; ++output) {
      const int slot = output / COLUMNS;
      const int column = output % COLUMNS;
      const int channel = input % CHANNELS;
      const int row_tap = row_pace.tap_between(slot - lag * ROW_SPREAD, row);
      const int column_tap = column_pace.tap_between(column, input / CHANNELS);
      if (row_tap < 0 || column_tap < 0) continue;
      add_product(sums[slot].at[column * CHANNELS + channel], window.at[input],
                  taps[staged_place(row_tap, column_tap, channel)], window.labels[input / CHANNELS],
                  sums[slot].labels[column]);
    }
  }
}

}  // namespace chanwise::depthwise::direct
