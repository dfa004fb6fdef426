// The lookup on a GPU. It first sorts the pixels by where they look, so that the windows of a tile overlap whatever the
// flow is. The rest is dense products of a tile with the patch that covers them.
#include <cmath>

#include "ops/lookup/tiled/task.h"
#include "ops/shared/cost.h"

namespace chanwise::lookup {
namespace tiled {
namespace {

constexpr int most_ways = 16;  // On an H200 one pass of 28 ways took 39 us, and one of 12 took 6.

Verdict plan(const Lookup& problem, const Request& request, bool tensor_cores) {
  const Task task{.problem = problem, .gpu = *request.gpu, .tensor_cores = tensor_cores};
  const Extents& extents = task.geometry.extents;
  // So that all grids and the workspace's slots fit their types. No card has the memory for more.
  const auto images = static_cast<double>(extents.images);
  const double rows = images * (extents.pixels + task.geometry.levels.positions + 1.0);
  if (rows * std::max(extents.channels + 32, task.reach.corners()) * task.geometry.levels.count > 0x1p40 ||
      images * extents.pixels > 0x1p31 || images > 0x1p24) {
    return Refusal{Reason::size, "has too many pixels"};
  }
  if ((problem.first_gradient || problem.pyramid_gradient) && i64{extents.pixels} * task.reach.corners() >> 32 != 0) {
    return Refusal{Reason::size, "has 2^32 corners of windows in one image"};
  }
  Schedule sorting{.fast = true};
  const Slot keys = add_sorting(task, sorting);
  std::vector<Schedule> schedules{sorting};
  if (is_forward(problem) || problem.coords_gradient) schedules = with_forward(task, sorting, keys);
  if (!schedules.empty() && (problem.first_gradient || problem.pyramid_gradient)) {
    schedules = with_backward(task, std::ranges::min(schedules, {}, &Schedule::estimate_us), keys);
  }
  if (schedules.empty()) return Refusal{Reason::window, "needs more shared memory for so large a radius"};
  std::erase_if(schedules, [&](const Schedule& schedule) {
    return schedule.workspace_bytes > std::min(request.workspace_limit, std::size_t{1} << 38);
  });
  if (schedules.empty()) return Refusal{Reason::workspace, "needs more workspace"};
  return best_of(std::move(schedules), request);
}

}  // namespace

Slot add_sorting(const Task& task, Schedule& schedule) {
  constexpr double pass_us = 2 * launch_us;
  const Extents& extents = task.geometry.extents;
  const i64 bytes = i64{sizeof(u64)} * extents.images * extents.pixels;
  Slot keys = reserve(schedule, bytes), spare = reserve(schedule, bytes);
  int runs = ceil_div(extents.pixels, first_run);
  const auto blocks = static_cast<u32>(extents.images * runs);
  schedule.launches.push_back({.kernel = task.kernel("ops/lookup/tiled/sort.cu", "sort_runs"),
                               .blocks = blocks,
                               .threads = first_run,
                               .shared_bytes = first_run * sizeof(u64),
                               .parameters = bytes_of(Sorting{extents, task.geometry.coords, task.order}),
                               .pointers = {coords_slot, keys}});
  for (i64 run = first_run; runs > 1; std::swap(keys, spare)) {
    // The fewest passes, which share the work evenly.
    int passes = 1;
    for (int reached = most_ways; reached < runs; reached *= most_ways) ++passes;
    const int ways = std::min(static_cast<int>(std::ceil(std::pow(runs, 1.0 / passes))), most_ways);
    schedule.launches.push_back({.kernel = {"ops/lookup/tiled/merge.cu", "merge_runs", {{"WAYS", round_up(ways, 8)}}},
                                 .blocks = blocks,
                                 .threads = first_run,
                                 .parameters = bytes_of(Merging{extents.pixels, static_cast<int>(run), ways}),
                                 .pointers = {keys, spare}});
    runs = ceil_div(runs, ways);
    run *= ways;
  }
  schedule.estimate_us += pass_us * static_cast<double>(schedule.launches.size());
  return keys;
}

}  // namespace tiled

Verdict plan_tiled(const Lookup& problem, const Request& request) {
  if (size_of(problem.first.dtype) != 2) return Refusal{Reason::dtype, "needs float16 or bfloat16"};
  // The gradients' weights are split in two bfloat16 parts.
  const DType parts = is_forward(problem) ? problem.first.dtype : DType::bfloat16;
  if (!request.gpu->has_tensor_cores_for(parts)) return lacks_tensor_cores;
  return tiled::plan(problem, request, true);
}

Verdict plan_tiled_split(const Lookup& problem, const Request& request) {
  if (problem.first.dtype != DType::float32) return Refusal{Reason::dtype, "needs float32"};
  if (!request.gpu->has_tensor_cores_for(DType::float32)) return lacks_tensor_cores;
  return tiled::plan(problem, request, true);
}

Verdict plan_direct(const Lookup& problem, const Request& request) { return tiled::plan(problem, request, false); }

}  // namespace chanwise::lookup
