// A channel's filter as the right factor. A matrix depends only on the distance between the rows that it joins, so
// those of one product overlap with those of the next, and a table holds each once.
#pragma once

#include "ops/depthwise/banded/warpgroup/job.cuh"

namespace chanwise::depthwise::warpgroup {

inline constexpr int gap_rows = gap_rows_of(GROUP_ROWS, ROW_STRIDE, ROW_SPREAD);
inline constexpr int part_pitch = (ROW_TAPS + gap_rows) * matrix_bytes;
inline constexpr int diagonal_pitch = parts * part_pitch;

/// From the start of a home. A row of taps up to `gap_rows` outside the filter is zeros.
__device__ inline int matrix_offset(int diagonal, int tap_row) {
  return table_start + diagonal * diagonal_pitch + (gap_rows + ROW_TAPS - 1 - tap_row) * matrix_bytes;
}

/// The filter's column that joins these columns of a matrix, or -1.
__device__ inline int tap_column(const Parameters& p, int diagonal, int input, int output) {
  const Window& columns = p.columns;
  input += columns.first + diagonal * block_columns;
  return columns.source_of(input * columns.spread + columns.pad - output * columns.stride);
}

__device__ inline void clear_table(const Team& team) {
#pragma unroll 1
  for (int at = table_start + member_index() * block_bytes; at < matrix_offset(DIAGONALS, ROW_TAPS - 1);
       at += team_threads * block_bytes)
    store_shared(team.home + at, Packet<block_columns>{});
}

/// A warp writes a matrix at a time, and waits for the loads of many together.
__device__ __forceinline__ void fill_table(const Parameters& p, const Team& team, const Element* weight, int channel) {
  constexpr int warps = team_warps, rows = (ROW_TAPS - 1) / ROW_DILATION + 1;
  constexpr int walk = even_part(ceil_div(rows, warps), greater(2 * strip_rows / DIAGONALS, 2));
  const Geometry& geometry = p.geometry;
  const auto row_stride = static_cast<int>(geometry.weight.spatial[1]);
  weight += geometry.first_tap + channel * geometry.weight.channel;
  const Element* columns[DIAGONALS][2];
  u32 masks[DIAGONALS] = {};
#pragma unroll
  for (int i = 0; i < 2 * DIAGONALS; ++i) {
    const int column = tap_column(p, i / 2, lane_index() % 4 * 2 + i % 2, lane_index() / 4);
    columns[i / 2][i % 2] = opaque(weight + greater(column, 0) * geometry.weight.spatial[2]);
    masks[i / 2] |= column < 0 ? 0 : 0xffffU << i % 2 * 16;
  }
  team.sync();
#pragma unroll 1
  for (int top = warp_index() & (warps - 1); top < rows; top += warps * walk) {
    Pair pairs[walk][DIAGONALS];
#pragma unroll
    for (int i = 0; i < walk * DIAGONALS; ++i) {
      const int offset = lesser(top + i / DIAGONALS * warps, rows - 1) * row_stride;
      const auto tap = [&](int half) -> u32 {
        return load_global(reinterpret_cast<const Packet<parts>*>(columns[i % DIAGONALS][half] + offset)).words[0];
      };
      pairs[i / DIAGONALS][i % DIAGONALS] = pair_of(tap(0), tap(1));
    }
#pragma unroll
    for (int i = 0; i < walk * DIAGONALS; ++i) {
      const int row = top + i / DIAGONALS * warps, diagonal = i % DIAGONALS;
      Packet<2> words[parts];
      Split<Element>::split(pairs[i / DIAGONALS][diagonal], words);
      const int offset = team.home + matrix_offset(diagonal, row * ROW_DILATION) + 4 * lane_index();
#pragma unroll
      for (int part = 0; part < parts; ++part)
        store_shared_if(row < rows, offset + part * part_pitch, Packet<2>{words[part].words[0] & masks[diagonal]});
    }
  }
  publish_shared();
  team.sync();
}

}  // namespace chanwise::depthwise::warpgroup
