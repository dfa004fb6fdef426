// What the two kernels that filter share: the filters in shared memory, and the repair of results.
#pragma once

#include "ops/depthwise/banded/filter_parameters.h"
#include "ops/depthwise/banded/tiling.cuh"
#include "ops/depthwise/epilogue.cuh"

namespace chanwise::depthwise {

inline constexpr Band band{columns, FIRST_DIAGONAL, LAST_DIAGONAL, block_width};
inline constexpr int row_words = words_in_row(band);

/// The filters follow the zeros in shared memory, as SLICE_TAPS planes for each channel of the input's tile. FILTER_GAP
/// rows lie before each plane.
__device__ inline int filter_offset(const Geometry& geometry, int part, int plane, int row, int word) {
  const int rows_before = (plane * parts + part) * (static_cast<int>(geometry.axes[1].taps) + FILTER_GAP) + FILTER_GAP;
  return zero_bytes + 4 * ((rows_before + row) * row_words + word);
}

__device__ inline void load_filters(const BandedFilter& p, const Tile& tile, const Element* weight) {
  const Geometry& geometry = p.geometry;
  constexpr int together = words_together(band), word_taps = band.word_columns();
  constexpr int span = together + COLUMN_SPREAD * (word_taps - 1);
  const u32 walks = tile.input.size[channel_axis] * SLICE_TAPS * p.filter_walks.value * (row_words / together);
#pragma unroll 1
  for (u32 index = thread_index(); index < walks; index += thread_count()) {
    const int word = index % (row_words / together) * together;
    int plane = index / (row_words / together);
    const int first_row = p.filter_walks.take_from(plane) * filter_walk;
    const int rows_left = static_cast<int>(geometry.axes[1].taps) - first_row;
    const Position<u32> start{0,
                              static_cast<u32>(tile.output.first[channel_axis] * SUMMANDS + plane / SLICE_TAPS),
                              {static_cast<u32>(plane % SLICE_TAPS), static_cast<u32>(first_row), 0}};
    Packet<parts, Unit> taps[filter_walk][span];
#pragma unroll
    for (int place = 0; place < span; ++place) {
      if (place % COLUMN_SPREAD >= together) continue;
      const u32 position = word + place - word_of(band, 0, 0, 0) + static_cast<int>(geometry.axes[2].pad);
      const u32 column = position / COLUMN_DILATION;
      const int rows_present = position % COLUMN_DILATION == 0 && column < geometry.axes[2].taps ? rows_left : 0;
      const Element* tap =
          weight + geometry.first_tap + offset_of(geometry.weight, start) + column * geometry.weight.spatial[2];
      [[maybe_unused]] const u32 unfolded =
          first_row * fold_columns + column + fold_origin(p.unfolded.axes[2], geometry.axes[1]);
#pragma unroll
      for (int row = 0; row < filter_walk; ++row, tap += geometry.weight.spatial[1]) {
        const bool in_signal = !FOLDED || unfolded + row * fold_columns < static_cast<u32>(p.unfolded.axes[2].taps);
        taps[row][place] = load_global_if<parts, Unit>(row < rows_present && in_signal, tap);
      }
    }
#pragma unroll
    for (int row = 0; row < filter_walk; ++row) {
      Packet<together * word_taps * parts, Unit> words{};
#pragma unroll
      for (int i = 0; i < together * word_taps * parts; ++i) {
        words.put(i, taps[row][i / parts / word_taps + i / parts % word_taps * COLUMN_SPREAD].get(i % parts));
      }
      Packet<together * word_taps, Unit> split[parts];
      Split<Element>::split(words, split);
#pragma unroll
      for (int part = 0; part < parts; ++part)
        store_shared_if(row < rows_left, filter_offset(geometry, part, plane, first_row + row, word), split[part]);
    }
  }
}

__device__ inline Tile tile_of_block(const BandedFilter& p) {
  int index = static_cast<int>(block_index());
  const int channel_group = p.tiling.count[channel_axis].take_from(index);
  return {p.geometry, p.unfolded, p.tiling, channel_group, index};
}

/// The NaNs that the band makes must stay in sight of `repair`, and only a derivative can hide one.
__device__ inline Finished finished(const BandedFilter& p, const Finisher& finisher, Total sum, float bias = 0,
                                    float residual = 0) {
  return DERIVATIVE && !is_finite(sum) ? sum : finisher(p.geometry.scales, sum, bias, residual);
}

/// The band's zeros turn a NaN or Inf into NaNs beyond its window, so results that are not finite are made again.
/// The output's tile holds these rows of the block's.
__device__ __noinline__ void repair(const BandedFilter& p, const Element* input, const Element* weight,
                                    const Bias* bias, const Element* residual, Interval rows) {
  Tile tile = tile_of_block(p);
  tile.output = rows_of(tile.output, rows);
  const int* size = tile.output.size;
#pragma unroll 1
  for (int index = thread_index(); index < size[0] * size[1] * size[2] * size[3]; index += thread_count()) {
    int slice = index;
    const int column = take_from(slice, size[column_axis]);
    const int row = take_from(slice, size[row_axis]);
    const int channel = take_from(slice, size[channel_axis]);
    const int offset = tile_offset(p.output, channel, slice, row, column);
    if (column >= tile.columns_in(row) || is_finite(widen(load_shared<Part>(offset)))) continue;
    const Position<int> at = tile.position(channel, slice, row, column);
    const float result = finish_at(p.unfolded, filter_at(p.unfolded, input, weight, at), bias, residual, nullptr, at);
    Packet<2, Unit> fields[parts];
    Split<Element>::to_fields(result, 0, fields);
#pragma unroll
    for (int part = 0; part < parts; ++part) store_shared(offset + part * p.output.part_pitch, fields[part].get(0));
  }
  sync_block();
}

}  // namespace chanwise::depthwise
