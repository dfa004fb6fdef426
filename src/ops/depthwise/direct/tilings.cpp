// The ways to spread a tile over a problem: how tall a band is, and how a block's threads divide.
#include <algorithm>

#include "ops/depthwise/direct/task.h"

namespace chanwise::depthwise::direct {
namespace {

// A thread adds its terms one after another, so their number bounds the rounding error of a weight gradient.
constexpr int most_terms = 4096;
constexpr i64 most_blocks = 1 << 30;

void drop_repeats(std::vector<int>& values) {
  std::ranges::sort(values);
  values.erase(std::ranges::unique(values).begin(), values.end());
}

int phases_of(const Axis& axis, const Pace& pace) { return static_cast<int>(axis.dilation) / pace.dilation; }

Cut cut_of(const Axis& axis, const Pace& pace, int length) {
  const int phases = phases_of(axis, pace);
  return {.input = static_cast<int>(axis.input),
          .output = static_cast<int>(axis.output),
          .pad = static_cast<int>(axis.pad),
          .length = length,
          .phases = phases,
          .pieces = Divisor::of(static_cast<int>(ceil_div(axis.output, i64{phases} * length)))};
}

// Equal bands. Tall ones read fewer rows twice, and short ones give more threads.
std::vector<int> band_heights(const Task& task, const Tile& tile) {
  if (tile.rows > 0) return {tile.rows};
  const Axis& axis = task.geometry.axes[1];
  const int rows = ceil_div(static_cast<int>(axis.output), phases_of(axis, tile.row_pace));
  std::vector<int> heights;
  for (const int most : {1, 2, 4, 8, 16, 32, 64}) {
    if (most < 4 && !task.takes_short_bands) continue;
    heights.push_back(round_up(ceil_div(rows, ceil_div(rows, most)), tile.row_pace.spread));
  }
  drop_repeats(heights);
  return heights;
}

std::vector<int> lane_counts(const Task& task, const Tile& tile, int groups, int pieces) {
  std::vector<int> counts;
  if (task.channels_inner) {
    counts = {8, 16, 32, 64};
    for (const int most : {24, 48, 128}) counts.push_back(ceil_div(groups, ceil_div(groups, most)));
    // A sector that two blocks write at different times goes to device memory twice.
    const int sector_lanes = task.writes_images ? ceil_div(32, tile.channels * task.element_bytes) : 1;
    // On an H100, prefetching shorter runs than these was slower than not to.
    const int fewest = tile.prefetch > 0 ? ceil_div(96, tile.channels * task.element_bytes) : 1;
    for (int& count : counts) count = std::min(round_up(std::max(count, fewest), sector_lanes), groups);
  } else {
    // Several channels only where one has too few pieces for a block.
    counts = {1, std::clamp(64 / pieces, 1, groups), std::clamp(256 / pieces, 1, groups)};
  }
  drop_repeats(counts);
  return counts;
}

int shared_bytes_of(const Task& task, const Tiling& tiling) {
  const Tile& tile = tiling.tile;
  const int taps = tile.depth_taps * tile.row_pace.taps * tile.column_pace.taps;
  if (tile.method == Method::one_shot) return 0;
  const int totals = tiling.threads * (tile.channels * (taps + 1) | 1) * task.sum_bytes;
  const int sums = static_cast<int>(task.geometry.summands) * tile.depth_taps * tile.staging().layer;
  const int filters = tiling.division.lanes.value * filter_pitch(sums * task.sum_bytes);
  const int moments = tiling.threads * (3 * tile.channels | 1) * task.sum_bytes;
  return std::max({task.sums_weights ? totals : 0, task.writes_images ? filters : 0, task.stages.sums ? moments : 0});
}

// The blocks of a weight gradient take several pieces each, to keep the partial sums few.
int parts_of(const Task& task, Tiling tiling, const Gpu& gpu) {
  const Division& division = tiling.division;
  const int most = ceil_div(division.pieces, division.workers);
  if (!task.sums_weights) return most;
  tiling.parts = 1;
  const i64 filling =
      std::max<i64>(i64{gpu.multiprocessors} * resident_blocks(grid_of(tiling), gpu) / tiling.blocks(), 1);
  const int longest = std::max(most_terms / (division.rows.length * division.columns.length), 1);
  const int rounds = ceil_div(most, static_cast<int>(std::min<i64>(filling, task.most_parts)));
  return ceil_div(most, std::min(rounds, longest));
}

}  // namespace

void add_tilings(const Task& task, const Tile& tile, const Gpu& gpu, std::vector<Tiling>& tilings) {
  const auto& [depth, height, width] = task.geometry.axes;
  Tiling tiling{.tile = tile,
                .column_sections = ceil_div(static_cast<int>(width.taps), tile.column_pace.taps),
                .row_sections = ceil_div(static_cast<int>(height.taps), tile.row_pace.taps),
                .depth_sections = static_cast<int>(depth.taps) / tile.depth_taps};
  Division& division = tiling.division;
  division.columns = cut_of(width, tile.column_pace, tile.columns);
  division.depths = Divisor::of(static_cast<int>(depth.output));
  division.groups = task.channels / tile.channels;
  const int strips = division.columns.phases * division.columns.pieces.value;
  const auto images = static_cast<int>(task.geometry.images);

  for (const int rows : band_heights(task, tile)) {
    division.rows = cut_of(height, tile.row_pace, rows);
    const ThreadWork per_thread = thread_work_of(task, tiling, CostWeights(gpu));
    const int image_pieces = strips * division.depths.value * division.rows.phases * division.rows.pieces.value;
    for (const int lanes : lane_counts(task, tile, division.groups, images * image_pieces)) {
      division.lanes = Divisor::of(lanes);
      division.lane_sets = Divisor::of(ceil_div(division.groups, lanes));
      // A warp that stays within one band branches as one around the rows of padding.
      const int near_images = std::clamp(32 / lanes / strips / division.depths.value, 1, images);
      division.near_images = Divisor::of(ceil_div(images, ceil_div(images, near_images)));
      division.pieces = round_up(images, division.near_images.value) * image_pieces;
      for (const int most : {64, 128, most_threads}) {
        division.workers = std::min(most / lanes, division.pieces);
        tiling.threads = round_up(lanes * division.workers, 32);
        if (tiling.threads <= (most > 64 ? most / 2 : 0)) continue;
        tiling.shared_bytes = shared_bytes_of(task, tiling);
        if (tiling.shared_bytes > gpu.shared_bytes_per_block) continue;
        tiling.parts = parts_of(task, tiling, gpu);
        if (tiling.blocks() > most_blocks || (task.sums_weights && tiling.parts > task.most_parts)) continue;
        if (task.stages.sums && 3.0 * tiling.parts * task.channels * task.sum_bytes > workspace_allowance) continue;
        tiling.estimate_us = estimate_us(task, tiling, per_thread, gpu);
        tilings.push_back(tiling);
      }
    }
  }
}

}  // namespace chanwise::depthwise::direct
