// How long a direct kernel takes.
#include <algorithm>
#include <cmath>
#include <utility>

#include "core/activation.h"
#include "ops/depthwise/direct/task.h"
#include "ops/shared/partial_sums.h"

namespace chanwise::depthwise::direct {
namespace {

// What one access of a whole warp touches.
struct Footprint {
  double run_bytes;  // that lie side by side
  double sectors;
  double lines;
};

Footprint footprint_of(const Task& task, const Tiling& tiling, const Strides& strides, double columns) {
  const Division& division = tiling.division;
  const bool along_channels = division.lanes.value > 1 && task.channels_inner;
  const int strips = division.columns.pieces.value * division.columns.phases;
  const bool whole_pixels = division.lanes.value == division.groups && task.channels_inner && columns <= 1;
  const double neighbours =
      (along_channels ? division.lanes.value : 1) * (!along_channels || whole_pixels ? strips : 1);
  const double distance = along_channels ? tiling.tile.channels * static_cast<double>(std::abs(strides.channel))
                                         : columns * static_cast<double>(std::abs(strides.spatial[2]));
  const double lanes = std::min(neighbours, 32.0);
  const double run = lanes * std::max(distance, 1.0) * task.element_bytes;
  const auto units = [&](double bytes) {
    const double straddled = run == bytes * static_cast<double>(static_cast<i64>(run / bytes)) ? 0 : 0.5;
    return std::min(32 / lanes * (std::max(run / bytes, 1.0) + straddled), 32.0);
  };
  // Planes of no more than a line share theirs with the next channel's.
  const double plane_bytes = static_cast<double>(std::abs(strides.channel)) * task.element_bytes;
  if (!along_channels && division.lanes.value > 1 && plane_bytes <= 128) {
    const double planes = std::clamp(32.0 / strips, 1.0, 32.0);
    return {division.lanes.value * plane_bytes, units(32), planes * plane_bytes / 128 + 1};
  }
  const bool dense = distance * task.element_bytes <= 64;
  return {dense ? run * neighbours / lanes : task.element_bytes, units(32), units(128)};
}

// For each element of the windows, and for each of the output's shape.
std::pair<double, double> stage_instructions(const Task& task, CostWeights weights) {
  const Stages& stages = task.stages;
  const auto through = [&](bool present, Activation activation, double more = 0) {
    const double own = traits_of(activation).is_clamp ? weights["direct.clamp"] : weights["direct.curve"];
    return present ? weights["direct.stage"] + more + (activation == Activation::identity ? 0 : own) : 0;
  };
  const double input = through(stages.prologue, stages.before);
  const double gradient = through(stages.norm_gradient, stages.after, weights["direct.norm_gradient"]);
  const double store =
      through(stages.normalizes, stages.after) +
      through(stages.sums, task.filters_gradient ? stages.before : Activation::identity, weights["direct.sums"]);
  if (stages.gate) {  // Backward, the windows count once for each half, and each is convolved again.
    const double gate = through(true, stages.gate->activation);
    const auto taps = static_cast<double>(task.geometry.axes[1].taps * task.geometry.axes[2].taps);
    return task.filters_gradient ? std::pair(gate + weights["direct.convolved_again"] * taps, 0.0)
                                 : std::pair(0.0, gate);
  }
  return task.filters_gradient ? std::pair(gradient, input + store) : std::pair(input, gradient + store);
}

// Nothing is skipped, and each thread converts its own taps.
ThreadWork one_shot_work_of(const Task& task, const Tile& tile, CostWeights weights) {
  const auto layers = static_cast<double>(task.geometry.summands);
  const ThreadWork rows{.input_rows = layers * tile.window_rows(), .output_rows = tile.rows * (1.0 + task.addends)};
  const double taps = layers * tile.row_pace.taps * tile.column_pace.taps;
  const double results = tile.rows * tile.columns * tile.channels;
  const double inputs = rows.input_rows * tile.window_columns() * tile.channels;
  const double own_taps = task.writes_images ? taps : 0;
  const double accesses =
      rows.input_rows * tile.window_accesses() + rows.output_rows * tile.columns / tile.output_grain + own_taps;
  const double products = results * taps / (tile.row_pace.spread * tile.column_pace.spread) * task.sum_bytes / 4;
  const double conversions = task.element_bytes < 4 ? inputs + results + own_taps * tile.channels : 0;
  return {.instructions =
              weights["direct.shot_setup"] + weights["direct.shot_row"] * (rows.input_rows + rows.output_rows) +
              (task.writes_images ? weights["direct.shot_product"] : weights["direct.shot_weight_product"]) * products +
              weights["direct.shot_access"] * accesses + weights["direct.shot_conversion"] * conversions +
              stage_instructions(task, weights).second * results,
          .input_rows = rows.input_rows,
          .output_rows = rows.output_rows};
}

// The share of the input's rows that two bands read.
double reread_share(const Tiling& tiling) {
  const Cut& rows = tiling.division.rows;
  const Pace& pace = tiling.tile.row_pace;
  if (tiling.tile.rows > 0) return 0;
  const double borders = (rows.pieces.value - 1.0) * rows.phases;
  return std::min(borders * std::max(pace.span() - pace.stride, 0) / (rows.input * pace.spread), 1.0);
}

}  // namespace

ThreadWork thread_work_of(const Task& task, const Tiling& tiling, CostWeights weights) {
  const Tile& tile = tiling.tile;
  if (tile.is_one_shot()) return one_shot_work_of(task, tile, weights);
  const Cut& rows = tiling.division.rows;
  const Pace& pace = tile.row_pace;
  const bool patch = tile.method == Method::patch;
  const double layers = tile.depth_taps * static_cast<double>(task.geometry.summands);
  const double phase_inputs = static_cast<double>(rows.input) / rows.phases;
  const double outputs = std::min(rows.length, ceil_div(rows.output, rows.phases));
  // Of the rows that a band reads beyond its own, those of the first band and the last are mostly padding.
  const double halo = std::max(pace.span() - pace.stride, 0) / static_cast<double>(pace.spread);
  const double inputs =
      std::min(outputs * pace.stride / pace.spread + halo * (1 - 1.0 / rows.pieces.value), phase_inputs);
  const double all_taps = static_cast<double>(task.geometry.axes[1].taps);
  const double inside =
      std::max(1 - all_taps / (4 * phase_inputs * pace.spread), phase_inputs / (phase_inputs + all_taps));
  const bool skips = patch || tile.method == Method::gradient;
  const double row_pairs = skips ? outputs * pace.taps / pace.spread * inside : inputs * pace.taps / pace.stride;

  const bool saved_windows = task.stages.norm_gradient && task.filters_gradient;
  const int stage_rows = task.stages.norm_gradient && !task.filters_gradient ? 2 : 0;  // read, and written
  ThreadWork per_thread{
      .input_rows = layers * inputs * (saved_windows ? 2 : 1),
      .output_rows = outputs * (int{task.writes_images} + int{task.sums_weights} + task.addends + stage_rows),
      .steps = patch ? layers * inputs : outputs / pace.spread + pace.lag()};
  const double row_values = tile.columns * tile.channels;
  const double products = layers * row_pairs * tile.column_pace.taps * row_values / tile.column_pace.spread;
  const double accesses =
      per_thread.input_rows * tile.window_accesses() + per_thread.output_rows * tile.columns / tile.output_grain;
  const double conversions =
      per_thread.input_rows * tile.window_columns() * tile.channels + per_thread.output_rows * row_values;
  per_thread.instructions = weights["direct.setup"] +
                            ((task.writes_images ? weights["direct.product"] : 0) +
                             (task.sums_weights ? weights["direct.weight_product"] : 0)) *
                                products * task.sum_bytes / 4 +
                            weights["direct.access"] * accesses + weights["direct.conversion"] * conversions +
                            weights["direct.step"] * per_thread.steps;
  if (task.label_bytes > 0) {
    per_thread.instructions += weights["direct.label_test"] * products / tile.channels +
                               weights["direct.access"] * accesses + per_thread.steps * pace.lag() * tile.columns;
  }
  if (skips)
    per_thread.instructions +=
        layers * row_pairs *
        (weights["direct.row_test"] + (patch ? weights["direct.patch_tap"] * tile.column_pace.taps : 0));
  if (task.sums_weights) per_thread.instructions += per_thread.steps * pace.lag() * row_values;
  const auto [on_windows, on_rows] = stage_instructions(task, weights);
  per_thread.instructions +=
      per_thread.steps * (on_windows * layers * pace.stride * tile.window_columns() * tile.channels +
                          on_rows * pace.spread * row_values) +
      (task.stages.sums ? weights["direct.sums_setup"] : 0);
  return per_thread;
}

Grid grid_of(const Tiling& tiling) {
  return {.blocks = static_cast<double>(tiling.blocks()),
          .threads = tiling.threads,
          .shared_bytes = tiling.shared_bytes,
          .resident_threads = resident_threads(tiling.tile.registers)};
}

double estimate_us(const Task& task, const Tiling& tiling, const ThreadWork& per_thread, const Gpu& gpu) {
  const Tile& tile = tiling.tile;
  const Division& division = tiling.division;
  const CostWeights weights(gpu);
  const double own_columns = 1.0 * tile.columns * tile.column_pace.stride / tile.column_pace.spread;
  const Footprint input = footprint_of(task, tiling, task.geometry.input, own_columns);
  const Footprint output = footprint_of(task, tiling, task.geometry.output, tile.columns);
  const double output_accesses = per_thread.output_rows * tile.columns / tile.output_grain;

  // A warp's column of 32 elements fills this many sectors. Loads share theirs through the L1 cache; stores do not.
  const double column_sectors = tile.channels * task.element_bytes;
  const double input_sectors = per_thread.input_rows * column_sectors *
                               (own_columns + weights["direct.halo_sectors"] * (tile.window_columns() - own_columns));
  const double output_sectors = task.writes_images ? weights["direct.store_sectors"] * output_accesses * output.sectors
                                                   : per_thread.output_rows * column_sectors * tile.columns;
  Demand warp{
      .shared_passes = weights["direct.line_passes"] *
                       (per_thread.input_rows * tile.window_accesses() * input.lines + output_accesses * output.lines),
      .instructions = per_thread.instructions,
      .sectors = input_sectors + output_sectors};
  if (tile.method == Method::one_shot) {
    const auto taps = static_cast<double>(task.geometry.summands * tile.row_pace.taps * tile.column_pace.taps);
    const double lines = std::min(division.lanes.value, 32) * std::min(taps * column_sectors / 128, 1.0);
    warp.shared_passes += weights["direct.shot_filter_passes"] * taps * std::max(lines, 1.0);
  }
  const int pieces = ceil_div(division.pieces, tiling.parts * division.workers);  // of one thread

  // Device memory is slower for short runs, and the more so if a tall band writes neighbouring ones far apart in time.
  const double run_bytes = std::max(std::min(input.run_bytes, output.run_bytes), 32.0);
  const double scatter =
      task.writes_images ? weights["direct.scatter"] * division.rows.length / std::sqrt(run_bytes) : 0;
  Grid grid = grid_of(tiling);
  const double traffic = tile.is_one_shot()
                             ? weights["direct.shot_traffic"] + weights["direct.shot_run_bytes"] / run_bytes
                             : weights["direct.traffic"] + weights["direct.reread"] * reread_share(tiling) +
                                   weights["direct.run_bytes"] / run_bytes;
  grid.bytes = task.bytes * (traffic + scatter);
  grid.busy_warps = ceil_div(division.lanes.value * std::min(division.workers, division.pieces), 32);
  grid.computing = warp * (pieces * grid.busy_warps);
  grid.computing.round_trips =
      tile.is_one_shot()
          ? pieces * weights["direct.shot_trips"]
          : pieces * (1 + weights["direct.step_trips"] * per_thread.steps / (tile.ahead + std::min(tile.prefetch, 1)));
  // The card starts blocks at a limited rate.
  if (tile.method == Method::one_shot)
    return std::max(chanwise::estimate_us(grid, gpu), weights["direct.shot_block"] * grid.blocks / gpu.cycles_per_us);
  const double shared_words = tiling.shared_bytes / (32.0 * task.sum_bytes);  // of whole warps
  grid.copying = task.sums_weights ? Demand{.instructions = weights["direct.total_word"] * shared_words,
                                            .round_trips = weights["direct.worker_trips"] * division.workers}
                                   : Demand{.instructions = weights["direct.filter_word"] * shared_words,
                                            .round_trips = weights["direct.filter_trips"]};
  // Each tap's place is worked out once for all lanes, which counts only for a large filter.
  if (tile.method == Method::patch)
    grid.copying.instructions += weights["direct.patch_word"] * shared_words / division.lanes.value;
  // Stages leave so few warps that the scheduler with the most sets the pace.
  const int warps = resident_blocks(grid, gpu) * grid.threads / 32;
  const double imbalance = task.stages.any() && !task.takes_short_bands ? 1.0 * round_up(warps, 4) / warps : 1;
  return imbalance * chanwise::estimate_us(grid, gpu) +
         (task.sums_weights ? adding_us(tiling.parts, task.results, gpu) : 0);
}

}  // namespace chanwise::depthwise::direct
