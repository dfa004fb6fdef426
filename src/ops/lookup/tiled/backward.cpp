// The planner of the images' gradients: weights.cu, backward.cu and finish.cu.
#include <cmath>
#include <string>

#include "ops/lookup/tiled/task.h"
#include "ops/shared/cost.h"

namespace chanwise::lookup::tiled {
namespace {

// About as many as a tile of the first image has, so that all blocks take equally long.
constexpr double terms_per_part = 640;

Slot add_weights(const Task& task, Schedule& schedule) {
  const Geometry& geometry = task.geometry;
  const i64 planes = geometry.extents.images * geometry.levels.count;
  const i64 bytes = planes * geometry.extents.pixels * task.reach.corners() * task.sum_bytes;
  const Slot weights = reserve(schedule, bytes);
  int pixels = 256;  // of a block, whose threads then load up to 16 taps each
  while (pixels * task.reach.taps() > 4096) pixels /= 2;
  Kernel kernel = task.kernel("ops/lookup/tiled/weights.cu", "weigh_corners");
  kernel.add({{"Result", task.problem.output.dtype},
              {"PIXELS", pixels},
              {"CHANNELS_LAST", has_channels_innermost(task.problem.output)}});
  schedule.launches.push_back({.kernel = std::move(kernel),
                               .blocks = static_cast<u32>(planes * ceil_div(geometry.extents.pixels, pixels)),
                               .threads = 256,
                               .shared_bytes = pixels * (4 + pitch_of(task.reach.taps())) * task.sum_bytes,
                               .parameters = bytes_of(geometry),
                               .pointers = {coords_slot, output_slot, weights}});
  schedule.estimate_us += launch_us + 2 * static_cast<double>(bytes) / task.gpu.bytes_per_us;
  return weights;
}

struct Division {
  Backward backward;
  i64 blocks = 0;
  double terms = 0;  // of all blocks, if the pixels look all over the second image
};

// All pixels look at the few tiles of a coarse level, so those are summed in parts.
void add_level(const Task& task, int level, int rows, Division& division) {
  const Level& own = task.geometry.levels.at[level];
  const Level& image = task.order.image;
  const int width = tile_width(task.reach.stereo, rows), height = rows / width;
  const Box centres = task.reach.centres({0, 0, width, height}, level);
  const int all_strips = ceil_div(image.height, task.order.strip_rows);
  const int strips = std::min(ceil_div(centres.bottom - centres.top - 1, task.order.strip_rows) + 1, all_strips);
  const double terms = static_cast<double>(task.geometry.extents.pixels) * strips / std::max(all_strips, 1) *
                       std::min(centres.width(), image.width) / std::max(image.width, 1);
  LevelTiles& tiles = division.backward.levels[level];
  tiles = {.first_block = static_cast<u32>(division.blocks), .across = ceil_div(own.width, width)};
  tiles.tiles = tiles.across * ceil_div(own.height, height);
  if (tiles.tiles == 0) return;
  tiles.parts =
      std::clamp(static_cast<int>(std::lround(terms / terms_per_part)), ceil_div(strips, most_strips), strips);
  if (tiles.parts > 1) division.backward.summed_level = level;
  const i64 copies = task.geometry.extents.images * division.backward.slabs;
  division.blocks += copies * tiles.tiles * tiles.parts;
  division.terms += static_cast<double>(copies * tiles.tiles) * terms;
}

Division divide(const Task& task, int rows, int warps) {
  const Geometry& geometry = task.geometry;
  Division division{{.geometry = geometry,
                     .order = task.order,
                     .slabs = ceil_div(geometry.extents.channels, warp_columns * warps),
                     .summed_level = geometry.levels.count,
                     .partial_pitch = round_up(geometry.extents.channels, own_columns)}};
  Backward& backward = division.backward;
  if (task.problem.first_gradient) {
    division.blocks = geometry.extents.images * backward.slabs * ceil_div(geometry.extents.pixels, rows);
    division.terms = 2.0 * static_cast<double>(division.blocks) * geometry.levels.count * task.reach.corners();
  }
  backward.first_blocks = static_cast<u32>(division.blocks);
  if (!task.problem.pyramid_gradient) return division;
  for (int level = geometry.levels.count - 1; level >= 0; --level) add_level(task, level, rows, division);
  for (int level = backward.summed_level; level < geometry.levels.count; ++level) {
    backward.levels[level].first_partial = backward.partials;
    backward.partials += i64{geometry.levels.at[level].box().area()} * backward.levels[level].parts;
  }
  return division;
}

void add_finish(const Task& task, const Backward& backward, Slot partials, Schedule& schedule) {
  const Levels& levels = task.geometry.levels;
  const i64 positions = task.geometry.extents.images * (levels.positions - levels.at[backward.summed_level].start);
  schedule.launches.push_back(
      {.kernel = {"ops/lookup/tiled/finish.cu", "add_parts", {{"Element", task.problem.first.dtype}}},
       .blocks = static_cast<u32>(std::min(positions, i64{most_looping_blocks})),
       .threads = std::clamp(round_up(task.geometry.extents.channels, 32), 32, 128),
       .parameters = bytes_of(backward),
       .pointers = {partials, pyramid_gradient_slot}});
  schedule.estimate_us += 2 * launch_us;
}

}  // namespace

std::vector<Schedule> with_backward(const Task& task, Schedule before, Slot keys) {
  const Lookup& problem = task.problem;
  const Extents& extents = task.geometry.extents;
  const Slot weights = add_weights(task, before);
  const int rows = task.most_rows();
  std::vector<Schedule> schedules;
  for (const int warps : {8, 4}) {
    for (const int batch : {256, 128, 64}) {
      const int shared_bytes = BackwardMemory::of(rows, batch, task.sum_bytes).end;
      if (batch > 32 * warps || shared_bytes > task.gpu.shared_bytes_per_block) continue;
      const auto [backward, blocks, terms] = divide(task, rows, warps);
      Schedule& schedule = schedules.emplace_back(before);
      const Slot partials =
          reserve(schedule, extents.images * backward.partials * backward.partial_pitch * task.sum_bytes);
      Kernel kernel = task.kernel("ops/lookup/tiled/backward.cu", "gather_gradients");
      kernel.add({{"TENSOR_CORES", task.tensor_cores},
                  {"ROWS", rows},
                  {"WARPS", warps},
                  {"RESIDENT", task.resident(warps, shared_bytes)},
                  {"BATCH", batch},
                  {"WHOLE", task.is_whole(problem.first) && task.is_whole(problem.pyramid) &&
                                task.is_whole(problem.first_gradient) && task.is_whole(problem.pyramid_gradient)}});
      schedule.launches.push_back({.kernel = std::move(kernel),
                                   .blocks = static_cast<u32>(blocks),
                                   .threads = 32 * warps,
                                   .shared_bytes = shared_bytes,
                                   .parameters = bytes_of(backward),
                                   .pointers = {first_slot, pyramid_slot, coords_slot, first_gradient_slot,
                                                pyramid_gradient_slot, keys, weights, partials}});
      constexpr double gather_cycles = 16, batch_cycles = 100;  // for each term, and for each warp
      const double cycles = task.term_cycles() * rows * std::min(warp_columns * warps, extents.channels) +
                            gather_cycles + batch_cycles * warps / batch;
      schedule.estimate_us += launch_us + terms * cycles / task.gpu.multiprocessors / task.gpu.cycles_per_us;
      if (backward.summed_level < task.geometry.levels.count) add_finish(task, backward, partials, schedule);
      schedule.label = "warps=" + std::to_string(warps) + " batch=" + std::to_string(batch);
    }
  }
  return schedules;
}

}  // namespace chanwise::lookup::tiled
