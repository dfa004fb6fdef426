// The planner of forward.cu.
#include <cmath>
#include <string>

#include "ops/lookup/tiled/task.h"
#include "ops/shared/cost.h"

namespace chanwise::lookup::tiled {
namespace {

struct ForwardTiling {
  int rows;
  int warps;
  int slab;  // of channels
  int levels_per_block;
  int ahead;
};

// The positions in a tile's patch, if the pixels look all over the second image.
double patch_of(const Task& task, int rows, int level) {
  const Level& own = task.geometry.levels.at[level];
  const double area =
      rows * static_cast<double>(task.order.image.box().area()) / std::max(task.geometry.extents.pixels, 1);
  const auto span = [&](double centres, int size) {
    return std::min<double>(std::ldexp(centres, -level) + task.reach.columns(), size);
  };
  return span(area / task.order.strip_rows, own.width) * (task.reach.stereo ? 1 : span(strip_rows, own.height));
}

double forward_us(const Task& task, const ForwardTiling& tiling, double blocks, int resident) {
  constexpr double block_cycles = 4000, level_cycles = 1500;  // of waiting for memory and barriers
  const int channels = task.geometry.extents.channels;
  const double run_cycles = task.term_cycles() * (tiling.rows + 16) * warp_columns * round_up(channels, tiling.slab);
  double busy = 0, alone = block_cycles;
  for (int level = 0; level < tiling.levels_per_block; ++level) {
    const double runs = std::ceil(patch_of(task, tiling.rows, level) / warp_columns);
    busy += runs * run_cycles;
    // A warp has a quarter of a multiprocessor, and waits for half of the time.
    alone += std::ceil(runs / tiling.warps) * 6 * run_cycles + level_cycles * ceil_div(channels, tiling.slab);
  }
  const double each = blocks / task.gpu.multiprocessors;
  return launch_us + std::max(std::ceil(each / resident) * alone, std::ceil(each) * busy) / task.gpu.cycles_per_us;
}

void add_forward(const Task& task, const ForwardTiling& tiling, Slot keys, Schedule schedule,
                 std::vector<Schedule>& schedules) {
  const Lookup& problem = task.problem;
  const Extents& extents = task.geometry.extents;
  const bool is_narrow = task.tensor_cores && task.element_bytes == 2;
  const int row_bytes = tiling.slab * (is_narrow ? 2 : task.sum_bytes);
  const int shared_bytes = ForwardMemory::of(task.reach, tiling.rows, row_bytes, task.sum_bytes).end;
  if (shared_bytes > task.gpu.shared_bytes_per_block) return;
  const int resident = task.resident(tiling.warps, shared_bytes);
  Kernel kernel = task.kernel("ops/lookup/tiled/forward.cu", "look_up");
  kernel.add({{"Result", problem.output.dtype},
              {"TENSOR_CORES", task.tensor_cores},
              {"ROWS", tiling.rows},
              {"WARPS", tiling.warps},
              {"RESIDENT", resident},
              {"STEPS", tiling.slab / (is_narrow ? 32 : 16)},
              {"AHEAD", tiling.ahead},
              {"MANY_SLABS", extents.channels > tiling.slab},
              {"WHOLE_FIRST", task.is_whole(problem.first)},
              {"WHOLE_PYRAMID", task.is_whole(problem.pyramid)},
              {"CHANNELS_LAST", has_channels_innermost(problem.output)},
              {"SLOPES", !is_forward(problem)}});
  const i64 blocks = extents.images * ceil_div(extents.pixels, tiling.rows) *
                     ceil_div(task.geometry.levels.count, tiling.levels_per_block);
  schedule.launches.push_back(
      {.kernel = std::move(kernel),
       .blocks = static_cast<u32>(blocks),
       .threads = 32 * tiling.warps,
       .shared_bytes = shared_bytes,
       .parameters = bytes_of(Forward{task.geometry, tiling.levels_per_block}),
       .pointers = {first_slot, pyramid_slot, coords_slot, output_slot, coords_gradient_slot, keys}});
  schedule.estimate_us += forward_us(task, tiling, static_cast<double>(blocks), resident);
  schedule.label = "rows=" + std::to_string(tiling.rows) + " warps=" + std::to_string(tiling.warps) +
                   " slab=" + std::to_string(tiling.slab) + " levels=" + std::to_string(tiling.levels_per_block) +
                   " ahead=" + std::to_string(tiling.ahead);
  schedules.push_back(std::move(schedule));
}

}  // namespace

std::vector<Schedule> with_forward(const Task& task, const Schedule& before, Slot keys) {
  const int levels = task.geometry.levels.count, channels = std::max(task.geometry.extents.channels, 1);
  std::vector<Schedule> schedules;
  // The slabs decide the order of a sum, so they depend on nothing but what fits.
  for (int most = 256; most >= 32 && schedules.empty(); most /= 2) {
    const int slab = round_up(even_part(channels, most), 32);
    for (int rows = task.most_rows(); rows >= 16 && (schedules.empty() || rows >= 32); rows /= 2) {
      for (const int warps : {8, 4}) {
        for (const int ahead : {1, 2, 4}) {
          if (ahead == 4 && warps == 8 && rows == 64) continue;
          add_forward(task, {rows, warps, slab, levels, ahead}, keys, before, schedules);
          if (levels > 1 && is_forward(task.problem))
            add_forward(task, {rows, warps, slab, 1, ahead}, keys, before, schedules);
        }
      }
    }
  }
  return schedules;
}

}  // namespace chanwise::lookup::tiled
