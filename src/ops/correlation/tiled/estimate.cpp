// How long a tiled kernel takes.
#include <algorithm>
#include <cmath>

#include "ops/correlation/tiled/task.h"
#include "ops/shared/cost.h"

namespace chanwise::correlation::tiled {
namespace {

// What it takes to move some rows of neighbouring elements, `step` apart, between the caches and registers.
Demand traffic_of(double rows, double elements, int element_bytes, int grain, int step) {
  const double row_bytes = elements * element_bytes * std::min(step, 32 / element_bytes);
  const double accesses = rows * elements / grain / 32;
  const double lines = rows * (row_bytes / 128 + 0.75);
  return {.shared_passes = accesses + lines, .instructions = 3 * accesses, .sectors = rows * (row_bytes / 32 + 0.5)};
}

Demand tile_demand(const Task& task, const Tiling& tiling, int rows, int columns, int step) {
  const Shape& shape = tiling.shape;
  // Of a tile that is larger than the image, the rest is not read.
  const double inside_rows = std::min(rows, ceil_div(tiling.rows.input, tiling.rows.other_step));
  const double inside_columns = std::min(columns, ceil_div(tiling.columns.input, step));
  Demand demand =
      task.channels_inner
          ? traffic_of(inside_rows * inside_columns, shape.channels, shape.element_bytes, task.channel_grain, 1)
          : traffic_of(inside_rows * shape.channels, inside_columns, shape.element_bytes, tiling.column_grain, step);
  const double turns = tiling.turns(rows * columns) * shape.threads() / 32.0;
  if (shape.copies_tiles) return demand += {.shared_passes = 16 * turns, .instructions = 20 * turns};
  const double stores = turns * tiling.column_grain * shape.group_planes();
  demand += {.shared_passes = 4 * stores * (shape.phases == 1 ? tiling.column_grain : 1),
             .instructions = turns * (12 + 16.0 / task.channel_grain) +
                             stores * (shape.tensor_cores && shape.element_bytes == 4 ? 14 : 5)};
  return demand;
}

// For one chunk of channels and one section.
Demand summing_demand(const Task& task, const Shape& shape) {
  const double warps = shape.threads() / 32.0;
  const bool split = shape.element_bytes == 4;
  if (shape.tensor_cores && !shape.backward) {
    const double loads = warps * shape.planes() / 4 * (shape.row_slope + shape.team_rows) * shape.band_width() / 8;
    return {.matrix_products = loads * (split ? 3 : 2),
            .shared_passes = 4 * loads + 2 * warps * shape.planes(),
            .instructions = loads * (split ? 8 : 3)};
  }
  if (shape.tensor_cores) {
    const double bands = warps * (shape.section_rows + 1) * shape.band_width() / 16;
    const double products = bands * shape.groups() * (split || shape.windowed ? 3 : 1);
    return {.matrix_products = products,
            .shared_passes = bands * (8 + 2 * shape.planes()),
            .instructions = bands * (split ? 28 : 20) + products * (split ? 2.7 : 1.5)};
  }
  const double words = shape.sum_bytes() / 4.0;
  if (shape.backward) {
    const double others = warps * (shape.thread_rows - 1 + shape.section_rows) * shape.section_columns;
    return {.shared_passes = others * words * (thread_channels + shape.thread_rows),
            .instructions =
                others * (shape.thread_rows * (3 + thread_channels * words * (task.difference ? 6 : 1)) + 4 * words)};
  }
  const double loads =
      warps * shape.planes() *
      (((shape.thread_rows - 1) * shape.row_slope + shape.team_rows) * shape.section_columns + shape.thread_rows);
  return {.shared_passes = 4 * loads,
          .instructions =
              loads + shape.pixels() * shape.entries() * shape.channels / 32.0 * words * (task.difference ? 2 : 1)};
}

Demand results_demand(const Tiling& tiling) {
  const Shape& shape = tiling.shape;
  Demand demand = shape.layers_inner
                      ? traffic_of(shape.pixels(), shape.layers(), shape.element_bytes, tiling.result_grain, 1)
                      : traffic_of(shape.rows * shape.layers(), shape.width(), shape.element_bytes, tiling.result_grain,
                                   tiling.columns.phases.value);
  const double values = shape.pixels() * shape.layers() / 32.0;
  demand +=
      {.shared_passes = 3 * values, .instructions = values * (6 + 16.0 / tiling.result_grain) + 10.0 * shape.threads()};
  return demand;
}

Demand volume_demand(const Task& task, const Tiling& tiling) {
  const Shape& shape = tiling.shape;
  const auto& [down, across] = task.sides.geometry.axes;
  const double values = shape.pixels() * shape.entries() / 32.0;
  if (shape.copies_volume) {
    return traffic_of(shape.rows * shape.entries(), shape.volume_width(), shape.element_bytes, copied_columns, 1) +=
           {.shared_passes = values, .instructions = 2 * values, .round_trips = 1};
  }
  Demand demand = task.entries_inner ? traffic_of(shape.pixels() * shape.entries() / 2.0, 2, shape.element_bytes, 1, 1)
                                     : traffic_of(shape.rows * shape.entries(), shape.width(), shape.element_bytes, 1,
                                                  tiling.columns.phases.value);
  demand += {.instructions = values * (7 + 40.0 / shape.section_columns),
             .round_trips = 1.0 * ceil_div(shape.section_rows * shape.pixels(), shape.threads() * tiling.volume_batch)};
  demand = demand * static_cast<double>(down.window.taps * across.window.taps);
  demand.shared_passes += values;
  return demand;
}

}  // namespace

double estimate_us(const Task& task, const Tiling& tiling, const Gpu& gpu) {
  const Shape& shape = tiling.shape;
  const auto& [down, across] = task.sides.geometry.axes;
  Demand copying =
      tile_demand(task, tiling, shape.other_rows(), shape.other_columns() * shape.phases, tiling.columns.other_step);
  copying += shape.backward ? volume_demand(task, tiling)
                            : tile_demand(task, tiling, shape.rows, shape.width(), tiling.columns.own_step);
  Demand summing = summing_demand(task, shape);
  if (!shape.backward) summing.round_trips = 1;
  const double rounds = shape.backward ? 1.0 * tiling.rows.sections.value * tiling.columns.sections.value
                                       : tiling.chunks * static_cast<double>(down.window.taps * across.window.taps);
  Grid grid{.blocks = static_cast<double>(tiling.blocks),
            .threads = shape.threads(),
            .shared_bytes = shape.shared_bytes(tiling.chunks),
            .resident_threads = tiling.resident_blocks * shape.threads(),
            .bytes = task.bytes,
            .copying = copying * rounds,
            .computing = summing * rounds,
            .busy_warps = shape.threads() / 32.0};
  grid.copying += results_demand(tiling);
  return chanwise::estimate_us(grid, gpu);
}

}  // namespace chanwise::correlation::tiled
