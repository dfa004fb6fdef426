// The planner of forward.cu.
#include <cmath>
#include <string>

#include "ops/lookup/tiled/task.h"
#include "ops/shared/cost.h"

namespace chanwise::lookup::tiled {
namespace {

struct ForwardTiling {
  int rows = 0;
  int warps = 0;
  int slab = 0;  // of channels
  int steps = 0;
  int shared_bytes = 0;
};

// The largest that fits. The slabs decide the order of a sum, so they depend on nothing else.
std::optional<ForwardTiling> tiling_of(const Task& task) {
  const bool is_narrow = task.tensor_cores && task.element_bytes == 2;
  for (int most = 256; most >= 32; most /= 2) {
    const int slab = round_up(even_part(std::max(task.geometry.extents.channels, 1), most), 32);
    for (int rows = task.most_rows(); rows >= 16; rows /= 2) {
      const int bytes =
          ForwardMemory::of(task.reach, rows, slab * (is_narrow ? 2 : task.sum_bytes), task.sum_bytes).end;
      if (bytes > task.gpu.shared_bytes_per_block) continue;
      // A patch has few runs. On an H200, 8 warps on tensor cores took a fifth longer than 4.
      return ForwardTiling{.rows = rows,
                           .warps = task.tensor_cores ? 4 : 8,
                           .slab = slab,
                           .steps = slab / (is_narrow ? 32 : 16),
                           .shared_bytes = bytes};
    }
  }
  return std::nullopt;
}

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

double forward_us(const Task& task, const ForwardTiling& tiling, int levels_per_block, double waves) {
  constexpr double block_cycles = 8000;  // of finding its pixels and loading their channels
  const int levels = task.geometry.levels.count, channels = round_up(task.geometry.extents.channels, tiling.slab);
  const double run_cycles = task.term_cycles() * (tiling.rows + 16) * warp_columns * channels;
  double turns = 0;
  for (int level = 0; level < levels; ++level) {
    turns += std::ceil(patch_of(task, tiling.rows, level) / warp_columns / tiling.warps);
  }
  const double cycles = block_cycles + turns * tiling.warps * run_cycles * levels_per_block / levels;
  // Blocks of one level differ in length, so they leave no last wave half empty.
  return launch_us + (levels_per_block < levels ? waves + 0.5 : std::ceil(waves)) * cycles / task.gpu.cycles_per_us;
}

Schedule with_launch(const Task& task, const ForwardTiling& tiling, int levels_per_block, Slot keys,
                     Schedule schedule) {
  const Lookup& problem = task.problem;
  const Extents& extents = task.geometry.extents;
  const int resident = task.resident(tiling.warps, tiling.shared_bytes);
  Kernel kernel = task.kernel("ops/lookup/tiled/forward.cu", "look_up");
  kernel.add({{"Result", problem.output.dtype},
              {"TENSOR_CORES", task.tensor_cores},
              {"ROWS", tiling.rows},
              {"WARPS", tiling.warps},
              {"RESIDENT", resident},
              {"STEPS", tiling.steps},
              {"MANY_SLABS", extents.channels > tiling.slab},
              {"WHOLE_FIRST", task.is_whole(problem.first)},
              {"WHOLE_PYRAMID", task.is_whole(problem.pyramid)},
              {"CHANNELS_LAST", has_channels_innermost(problem.output)},
              {"SLOPES", !is_forward(problem)}});
  const i64 blocks =
      extents.images * ceil_div(extents.pixels, tiling.rows) * ceil_div(task.geometry.levels.count, levels_per_block);
  schedule.launches.push_back(
      {.kernel = std::move(kernel),
       .blocks = static_cast<u32>(blocks),
       .threads = 32 * tiling.warps,
       .shared_bytes = tiling.shared_bytes,
       .parameters = bytes_of(Forward{task.geometry, levels_per_block}),
       .pointers = {first_slot, pyramid_slot, coords_slot, output_slot, coords_gradient_slot, keys}});
  const double waves = static_cast<double>(blocks) / task.gpu.multiprocessors / resident;
  schedule.estimate_us += forward_us(task, tiling, levels_per_block, waves);
  schedule.label = "levels=" + std::to_string(levels_per_block);
  return schedule;
}

}  // namespace

std::vector<Schedule> with_forward(const Task& task, const Schedule& before, Slot keys) {
  const std::optional<ForwardTiling> tiling = tiling_of(task);
  if (!tiling) return {};
  const int levels = task.geometry.levels.count;
  std::vector schedules{with_launch(task, *tiling, levels, keys, before)};
  if (levels > 1 && is_forward(task.problem)) schedules.push_back(with_launch(task, *tiling, 1, keys, before));
  return schedules;
}

}  // namespace chanwise::lookup::tiled
