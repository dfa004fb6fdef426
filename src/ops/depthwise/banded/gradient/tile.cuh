// Where the weight gradient's items and tiles lie in the tensors.
#pragma once

#include "device/pipeline.cuh"
#include "device/tile_copy.cuh"
#include "device/warp.cuh"
#include "ops/depthwise/banded/gradient/gradient_parameters.h"
#include "ops/depthwise/stage_parameters.h"

namespace chanwise::depthwise::gradient {

using Part = Split<Element>::Part;
using Block = Packet<block_columns>;

inline constexpr Taps taps{TAP_SLICES, TAP_ROWS, TAP_COLUMNS, TAP_MARGIN};
inline constexpr int terms = Split<Element>::terms;
inline constexpr Pace slice_pace{SLICE_STRIDE, SLICE_DILATION};
inline constexpr Pace row_pace{ROW_STRIDE, ROW_DILATION};

constexpr bool is_below(int index, int end) { return static_cast<u32>(index) < static_cast<u32>(end); }
__device__ inline bool is_finite(float value) { return value * 0 == 0; }

struct Pointers {
  const Element* input;
  const Element* gradient;
  // Of the stages.
  const Element* saved_output;
  const float* before;
  const float* after;
  const float* correction;
  Element* kept_gradient;
};

struct Item {
  int first_tap[3];  // along the slices, rows and columns
  int first_channel;
  int channels;
  int part;
  int first_tile;
  int end_tile;
  bool is_first_group;
  bool sums_bias;

  __device__ Item(const Parameters& p, int index) {
    const int column_group = p.columns.groups.take_from(index);
    const int row_group = p.rows.groups.take_from(index);
    const int slice_group = VOLUMES ? p.slices.groups.take_from(index) : 0;
    first_tap[0] = p.slices.first_tap(slice_pace, slice_group);
    first_tap[1] = p.rows.first_tap(row_pace, row_group);
    first_tap[2] = column_group * TAP_COLUMNS - p.columns.lead;
    first_channel = p.channel_groups.take_from(index) * p.channels;
    channels = lesser(p.channels, static_cast<int>(p.sums.filters) - first_channel);
    part = index;
    first_tile = part * p.run;
    end_tile = lesser(first_tile + p.run, p.tiles);
    is_first_group = column_group + row_group + slice_group == 0;
    sums_bias = is_first_group && p.sums.results > p.sums.taps;
  }

  /// Whether this one of a warp's taps is one of the filter's.
  [[nodiscard]] __device__ bool has_tap(const Parameters& p, int slice, int row, int column) const {
    return (!VOLUMES || slice < p.slices.taps_from(slice_pace, first_tap[0])) &&
           row < p.rows.taps_from(row_pace, first_tap[1]) && is_below(first_tap[2] + column, p.columns.taps);
  }
};

/// One operand of a tile. Its box starts at `origin`, but for its channels and columns.
struct Side {
  Box box{};
  i64 origin = 0;

  [[nodiscard]] __device__ i64 offset_of(const TileLayout& layout, int channel, const int (&at)[tile_axes]) const {
    return origin + (box.first[channel_axis] + channel) * layout.stride[channel_axis] +
           at[slice_axis] * layout.stride[slice_axis] + at[row_axis] * layout.stride[row_axis] +
           (box.first[column_axis] + at[column_axis]) * layout.stride[column_axis];
  }
  /// For a place in the box: only a folded signal may end before its last row does.
  [[nodiscard]] __device__ bool has(const int (&at)[tile_axes]) const {
    return !FOLDED || at[row_axis] + 1 < box.size[row_axis] || at[column_axis] < box.size[column_axis] - box.missing;
  }
};

/// In the boxes' coordinates, the gradient's element i meets the input's i + k + `distance` through the item's tap k.
/// Along the columns, i and k count as far as the stride and the dilation say.
struct Tile {
  Side input;
  Side gradient;
  int distance[tile_axes] = {};
  int halo[tile_axes] = {};  // the gradient's first slices and rows, which an earlier tile has too

  __device__ Tile(const Parameters& p, const Item& item, int index) {
    cut_columns(p.columns, item.first_tap[2], p.columns.tiles.take_from(index));
    const int row = p.rows.tiles.take_from(index);
    cut<row_axis>(p, item.first_tap[1], take_from(index, row_pace.output_step()), row);
    if constexpr (VOLUMES) {
      const int slice = p.slices.tiles.take_from(index);
      cut<slice_axis>(p, item.first_tap[0], take_from(index, slice_pace.output_step()), slice);
      input.origin += index * p.input.volume_stride;
      gradient.origin += index * p.gradient.volume_stride;
    } else {
      const int image = index * p.slices.tile;
      input.box.size[slice_axis] = gradient.box.size[slice_axis] = lesser(p.slices.tile, p.slices.output - image);
      input.origin += image * p.input.slice_stride;
      gradient.origin += image * p.gradient.slice_stride;
    }
    input.box.first[channel_axis] = item.first_channel / MULTIPLIER;
    input.box.size[channel_axis] = item.channels / MULTIPLIER;
    gradient.box.first[channel_axis] = item.first_channel;
    gradient.box.size[channel_axis] = item.channels;
  }

 private:
  __device__ void cut_columns(const Across& columns, int first_tap, int index) {
    const int first = gradient.box.first[column_axis] = index * columns.tile;
    const int size = gradient.box.size[column_axis] = lesser(columns.tile, columns.output - first);
    const int low = first * COLUMN_STRIDE + first_tap * COLUMN_DILATION - columns.pad;
    const int high = low + (size - 1) * COLUMN_STRIDE + (TAP_COLUMNS - 1) * COLUMN_DILATION;
    const int begin = input.box.first[column_axis] = greater(low & -block_columns, 0);
    input.box.size[column_axis] = greater(lesser(round_up(high + 1, block_columns), columns.input) - begin, 0);
    distance[column_axis] = low - begin;
  }

  template <int Axis>
  __device__ void cut(const Parameters& p, int first_tap, int phase_index, int index) {
    constexpr bool of_rows = Axis == row_axis;
    constexpr Pace pace = of_rows ? row_pace : slice_pace;
    const Lines& lines = of_rows ? p.rows : p.slices;
    const Phase phase(lines, pace, first_tap, phase_index);
    const int start = phase.tiled_begin() + index * lines.tile;
    const int first_input = greater(start, phase.begin), end_input = lesser(start + lines.tile, phase.end);
    const int first_output = greater(start - phase.taps + 1, 0), end_output = lesser(start + lines.tile, phase.outputs);
    input.box.size[Axis] = greater(end_input - first_input, 0);
    gradient.box.size[Axis] = greater(end_output - first_output, 0);
    distance[Axis] = first_output - first_input;
    halo[Axis] = index == 0 ? 0 : start - first_output;
    input.origin +=
        (phase.origin + first_input * pace.period()) * (of_rows ? p.input.row_stride : p.input.slice_stride);
    gradient.origin +=
        (phase_index + first_output * pace.output_step()) * (of_rows ? p.gradient.row_stride : p.gradient.slice_stride);
    if constexpr (FOLDED && of_rows) {
      input.box.missing = (phase.origin + end_input) * fold_columns - p.input.length;
      gradient.box.missing = end_output * fold_columns - p.gradient.length;
    }
  }
};

/// A warp that multiplies. Its team sums WARP_CHANNELS channels of the item. The team's *splits* share out the tiles,
/// and each has totals of its own. A split's ROW_SETS members share out the pairs of rows of those.
struct Member {
  int team;
  int rank;
  int split;
  int row_set;

  __device__ Member(const Parameters& p, int warp)
      : team(warp), rank(p.team.take_from(team)), split(rank / ROW_SETS), row_set(rank % ROW_SETS) {}

  /// Counted in the item.
  [[nodiscard]] __device__ int channel(int own) const { return team * WARP_CHANNELS + own; }
  [[nodiscard]] __device__ bool sums_bias(const Item& item) const { return item.sums_bias && row_set == ROW_SETS - 1; }
  [[nodiscard]] __device__ int team_totals(const Parameters& p) const {
    return p.totals + team * p.splits.value * WARP_CHANNELS * taps.total_bytes();
  }
  [[nodiscard]] __device__ int totals(const Parameters& p, int own) const {
    return team_totals(p) + (split * WARP_CHANNELS + own) * taps.total_bytes();
  }
  /// This lane, among one member of each split.
  [[nodiscard]] __device__ Crew splits(const Parameters& p) const {
    return {32 * split + lane_index(), 32 * p.splits.value};
  }
  __device__ void sync_team(const Parameters& p) const {
    p.team.value == 1 ? sync_warp() : sync_warps(4 + team, p.team.value);
  }
};

/// Calls `use(at, offset, present)` for a warp's share of a channel's blocks of 8 columns, one to a lane.
template <class Use>
__device__ inline void for_each_block(const Operand& operand, const Box& box, int channel, Crew crew, const Use& use) {
  const int blocks = box.size[slice_axis] * operand.counts.rows.value * operand.counts.blocks.value;
#pragma unroll 1
  for (int first = crew.member - lane_index(); first < blocks; first += crew.size) {
    int at[tile_axes] = {};
    at[slice_axis] = first + lane_index();
    at[column_axis] = operand.counts.blocks.take_from(at[slice_axis]) * block_columns;
    at[row_axis] = operand.counts.rows.take_from(at[slice_axis]);
    use(at, tile_offset(operand.layout, channel, at[slice_axis], at[row_axis], at[column_axis]),
        at[slice_axis] < box.size[slice_axis] && at[row_axis] < box.size[row_axis] &&
            at[column_axis] < box.size[column_axis]);
  }
}

}  // namespace chanwise::depthwise::gradient
