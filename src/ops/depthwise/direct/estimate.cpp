// How long a direct kernel takes.
#include <algorithm>
#include <cmath>

#include "ops/depthwise/direct/task.h"

namespace chanwise::depthwise::direct {
double K[40] = {3,   1.25, 1.4, 3.2,  10,  243,  300, 700,   1.59, 0.95, 0.147, 0.45,  1.9, 1.05,
                1.5, 0.04, 0.1, 6.17, 0.6, 2.89, 1,   0.615, 1.07, 8,    20,    0.155, 0.8};
namespace {

// The larger of two limits, and a little more where they are close.
double soft_max(double a, double b) { return std::pow(std::pow(a, K[19]) + std::pow(b, K[19]), 1 / K[19]); }

// What one access of a whole warp touches.
struct Footprint {
  double run_bytes;  // that lie side by side
  double sectors;
  double lines;
};

Footprint footprint_of(const Task& task, const Tiling& tiling, const Strides& strides, double columns) {
  const Division& division = tiling.division;
  const bool along_channels = division.lanes.value > 1;
  const int strips = division.columns.pieces.value * division.columns.phases.value;
  const bool whole_pixels = division.lanes.value == division.groups && task.channels_inner && columns <= 1;
  const double neighbours = division.lanes.value * (!along_channels || whole_pixels ? strips : 1);
  const double distance = along_channels ? tiling.tile.channels * static_cast<double>(std::abs(strides.channel))
                                         : columns * static_cast<double>(std::abs(strides.spatial[2]));
  const double lanes = std::min(neighbours, 32.0);
  const double run = lanes * std::max(distance, 1.0) * task.element_bytes;
  const auto units = [&](double bytes) {
    const double straddled = std::fmod(run, bytes) == 0 ? 0 : 0.5;
    return std::min(32 / lanes * (std::max(run / bytes, 1.0) + straddled), 32.0);
  };
  const bool dense = distance * task.element_bytes <= 64;
  return {dense ? run * neighbours / lanes : task.element_bytes, units(32), units(128)};
}

// What one thread does.
struct Labour {
  double products = 0;
  double other_instructions = 0;
  double input_rows = 0;   // that it loads
  double output_rows = 0;  // that it stores or, in a weight gradient, loads
  double steps = 0;
  double starts = 0;  // times that it waits for a first load
};

Labour labour_of(const Task& task, const Tiling& tiling) {
  const Tile& tile = tiling.tile;
  const Cut& rows = tiling.division.rows;
  const Pace& pace = tile.row_pace;
  const bool patch = tile.method == Method::patch;
  const double layers = tile.depth_taps * static_cast<double>(task.geometry.summands);
  const double phase_inputs = static_cast<double>(rows.input) / rows.phases.value;
  const double outputs = std::min(rows.length, ceil_div(rows.output, rows.phases.value));
  // Of the rows that a band reads beyond its own, those of the first band and the last are mostly padding.
  const double halo = std::max(pace.span() - pace.stride, 0) / static_cast<double>(pace.spread);
  const double inputs =
      std::min(outputs * pace.stride / pace.spread + halo * (1 - 1.0 / rows.pieces.value), phase_inputs);
  const double all_taps = static_cast<double>(task.geometry.axes[1].taps);
  const double inside =
      std::max(1 - all_taps / (4 * phase_inputs * pace.spread), phase_inputs / (phase_inputs + all_taps));
  const bool skips = tile.method != Method::march;
  const double row_pairs = skips ? outputs * pace.taps / pace.spread * inside : inputs * pace.taps / pace.stride;

  Labour labour{
      .products = layers * row_pairs * tile.column_pace.taps * tile.columns * tile.channels / tile.column_pace.spread,
      .input_rows = layers * inputs,
      .output_rows = outputs * (1 + task.addends),
      .steps = patch ? layers * inputs : outputs / pace.spread + pace.lag() * K[20],
      .starts = 1};
  const double row_values = tile.columns * tile.channels;
  labour.other_instructions =
      labour.input_rows * (K[3] * tile.window_accesses() + tile.window_columns() * tile.channels) +
      labour.output_rows * (K[3] * tile.columns / tile.output_grain + row_values) + K[4] * labour.steps + K[5];
  if (skips) labour.other_instructions += layers * row_pairs * (K[17] + (patch ? tile.column_pace.taps * K[21] : 0));
  if (task.sums_weights) {
    labour.other_instructions += labour.steps * pace.lag() * row_values;
    labour.starts = ceil_div(tiling.division.pieces, tiling.parts * tiling.division.workers);
  }
  return labour;
}

}  // namespace

int resident_blocks(const Tiling& tiling, const Gpu& gpu) {
  constexpr int scheduler_registers = 16384;
  constexpr int reserved_shared_bytes = 1024;
  const int warps = 4 * std::min(scheduler_registers / (32 * round_up(tiling.tile.registers, 8)), 16);
  return std::min(warps * 32 / tiling.threads,
                  gpu.shared_bytes_per_multiprocessor / (tiling.shared_bytes + reserved_shared_bytes));
}

double estimate_us(const Task& task, const Tiling& tiling, const Gpu& gpu) {
  const Tile& tile = tiling.tile;
  const Division& division = tiling.division;
  const Labour labour = labour_of(task, tiling);
  const double pace = static_cast<double>(tile.column_pace.stride) / tile.column_pace.spread;
  const Footprint input = footprint_of(task, tiling, task.geometry.input, tile.columns * pace);
  const Footprint output = footprint_of(task, tiling, task.geometry.output, tile.columns);

  const double all_warps = tiling.threads / 32.0;
  const double warps = ceil_div(division.lanes.value * std::min(division.workers, division.pieces), 32);
  const double blocks = std::ceil(static_cast<double>(tiling.blocks()) / gpu.multiprocessors);
  const double resident = std::min<double>(blocks, resident_blocks(tiling, gpu));
  const double exchanged = tiling.shared_bytes / static_cast<double>(task.sum_bytes) / tiling.threads;
  const double staging = exchanged * (task.sums_weights ? K[22] + 4 : K[23] + 10);
  const double instructions =
      labour.starts * (K[1] * labour.products * task.sum_bytes / 4 + K[2] * labour.other_instructions);

  const double output_accesses = labour.output_rows * tile.columns / tile.output_grain;
  const double issue = blocks * (warps * instructions + all_warps * staging) / 4;
  const double lines = K[11] * blocks * warps * labour.starts *
                       (labour.input_rows * tile.window_accesses() * input.lines + output_accesses * output.lines);
  const double input_sectors = labour.input_rows * tile.channels * task.element_bytes *
                               (tile.columns * pace + K[18] * (tile.window_columns() - tile.columns * pace));
  const double output_sectors = task.sums_weights
                                    ? labour.output_rows * tile.columns * tile.channels * task.element_bytes
                                    : output_accesses * output.sectors;
  const double sectors = blocks * warps * labour.starts * (K[13] * input_sectors + K[12] * output_sectors);

  const Cut& rows = division.rows;
  const double reread = tile.method == Method::patch
                            ? 0
                            : std::max(tile.row_pace.span() - tile.row_pace.stride, 0) * (rows.pieces.value - 1.0) *
                                  rows.phases.value / (rows.input * tile.row_pace.spread);
  const double memory = task.bytes * (1 + K[16] * std::min(reread, 1.0)) *
                        (1 + K[10] * 64 / std::max(std::min(input.run_bytes, output.run_bytes), 32.0)) /
                        (K[9] * gpu.bytes_per_us) * gpu.cycles_per_us;

  const double alone =
      K[7] + 4 * staging + (task.sums_weights ? K[24] * division.workers : 0) + labour.starts * K[6] +
      soft_max(labour.starts * labour.steps * K[6] / std::pow(tile.ahead, 0.5 + K[25]), K[8] * instructions);
  const double waves = blocks / resident;
  const double latency = alone * (waves + K[26] * (std::ceil(waves) - waves));
  const double cycles = soft_max(soft_max(soft_max(issue, lines), soft_max(sectors, memory)), latency);
  const double adding = task.sums_weights && tiling.parts > 1 ? K[14] + K[15] * tiling.parts : 0;
  return K[0] + cycles / gpu.cycles_per_us + adding;
}

}  // namespace chanwise::depthwise::direct
