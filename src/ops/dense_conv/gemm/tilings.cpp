// The tiles, pipelines and numbers of parts worth trying.
#include <algorithm>
#include <array>
#include <numeric>
#include <set>
#include <utility>

#include "ops/dense_conv/gemm/task.h"
#include "ops/shared/cost.h"
#include "runtime/matrix_cores.h"

namespace chanwise::dense_conv::gemm {
namespace {

constexpr int most_team_panels = 4;  // of sums, 32 registers each
constexpr int most_resident_blocks = 4;
constexpr double most_blocks = 1 << 30;

// The visits that a block makes along one axis, on average, if it takes so many places of its cell.
double visits_of(const Task& task, int index, double places) {
  const Axis& axis = task.geometry.axes[index];
  const Pass pass = task.problem().pass;
  const auto length = static_cast<double>(cell_length(task.geometry, pass, index));
  const auto tiles = static_cast<double>(task.geometry.tiles[index]);
  const double taps = static_cast<double>(axis.taps) / static_cast<double>(pass == Pass::grad_input ? axis.stride : 1);
  places = std::clamp(places, 1.0, length);
  // A tap that lies d places from the middle meets only padding for d - places + 1 of the blocks' positions at each
  // end, and straddles two tiles for up to d of those in a cell.
  const double reach = std::max(taps - 1, 0.0) / 2, positions = length - places + 1;
  const double outside = axis.pad == 0 ? 0 : std::max(reach - places + 1, 0.0);
  const double skipped = std::min(outside * (outside + 1) / (tiles * positions), taps * 0.9);
  const double straddling = std::min(std::min(reach * (reach + 1), 2 * reach * (places - 1)) / positions, 2 * reach);
  return taps - skipped + (pass == Pass::grad_input ? straddling * (tiles - 1) / tiles : 0);
}

// For one unit of `Task::depth`.
double steps_of(const Task& task, const Shape& shape) {
  if (task.is_gradient()) return 1;
  const i64 images = task.geometry.images;
  const i64 width = cell_length(task.geometry, task.problem().pass, 1);
  const auto spanned = [&](i64 run) {  // how many runs of rows a block touches
    return static_cast<double>(shape.rows() + run - std::gcd<i64>(shape.rows(), run)) / static_cast<double>(run);
  };
  const double lines = spanned(images * width);
  const double wrapped = std::min(lines - 1, 1.0);
  return visits_of(task, 0, lines) * (wrapped * visits_of(task, 1, static_cast<double>(width)) +
                                      (1 - wrapped) * visits_of(task, 1, spanned(images)));
}

// The steps after which the error of a running sum could come near what the result's type allows.
int most_unflushed_steps(const Task& task) {
  if (size_of(task.problem().result().dtype) == 2) return 512;
  return task.engine == Engine::scalar ? 128 : flush_steps;
}

int registers_of(const Task& task, const Tiling& tiling) {
  const Shape& shape = tiling.shape;
  const int sums = 32 * shape.team_panels * shape.column_panels * (tiling.flushes ? 2 : 1);
  const bool has_few_fragments = task.engine == Engine::warp && shape.planes == 1 && !tiling.twin_lanes;
  const int fragments = task.engine == Engine::warpgroup ? 0 : has_few_fragments ? 16 : 72;
  if (!task.is_gradient()) return sums + fragments + 3 * shape.row_panels() * shape.turns() + 44;
  const auto& affine = task.problem().affine;
  const int factors = affine ? 4 * size_of(affine->scale.dtype) / shape.planes : 0;
  return sums + fragments + 4 * shape.turns() + task.feature_panels(shape) * (3 + factors) + 36;
}

bool is_pointwise(const Axis& axis) { return axis.taps == 1 && axis.stride == 1 && axis.input == axis.output; }

// One, and those that fill the card some whole number of times.
std::set<int> parts_for(const Task& task, i64 tiles, const Gpu& gpu) {
  std::set<int> parts{1};
  for (const int blocks : {1, 2, 3, 4, 6}) {
    const i64 count = std::min<i64>(i64{blocks} * gpu.multiprocessors / tiles, task.depth);
    if (count > 1) parts.insert(static_cast<int>(ceil_div(task.depth, ceil_div<i64>(task.depth, count))));
  }
  return parts;
}

void offer(const Task& task, const Shape& shape, const Gpu& gpu, std::vector<Tiling>& tilings) {
  const i64 each = ceil_div(task.rows, shape.rows()) * ceil_div(task.columns, shape.columns());
  if (static_cast<double>(each) * static_cast<double>(task.products) > most_blocks) return;
  const auto& [down, across] = task.geometry.axes;
  // The input gradient may visit a tap once for each tile, unless its cells are the tiles.
  const bool is_bounded = task.problem().pass != Pass::grad_input || (is_pointwise(down) && is_pointwise(across));
  const double unit_steps = steps_of(task, shape);
  for (const int parts : parts_for(task, each * task.products, gpu)) {
    const i64 units = ceil_div(task.depth, parts);
    const i64 most_steps = units * (task.is_gradient() ? 1 : down.taps * across.taps);
    Tiling tiling{.shape = shape,
                  .parts = parts,
                  .rounds = task.is_gradient() ? task.packing.pieces : 1,
                  .tiles = each * task.products,
                  .steps = static_cast<double>(units) * unit_steps,
                  .flushes = most_steps > most_unflushed_steps(task),
                  .twin_lanes = task.engine == Engine::warp && gpu.is_amd()};
    if (shape.ahead + shape.lag > std::max<i64>(most_steps, 1)) continue;
    const i64 stages = is_bounded ? std::min<i64>(shape.stages(), most_steps) : shape.stages();
    tiling.shared_bytes = static_cast<int>(stages) * shape.stage_bytes();
    const int registers = registers_of(task, tiling);
    if (registers > 255 || tiling.shared_bytes > gpu.shared_bytes_per_block || tiling.partial_bytes() > task.room)
      continue;
    const Grid grid{.threads = shape.threads(),
                    .shared_bytes = tiling.shared_bytes,
                    .resident_threads = resident_threads(registers)};
    tiling.resident_blocks = std::min(resident_blocks(grid, gpu), most_resident_blocks);
    tiling.estimate_us = estimate_us(task, tiling, gpu);
    tilings.push_back(tiling);
  }
}

}  // namespace

std::vector<Tiling> tilings_for(const Task& task, const Gpu& card) {
  const Gpu gpu = task.engine == Engine::warp ? for_matrix_kernels(card) : card;
  constexpr auto row_divisions = std::to_array<std::pair<int, int>>({{1, 1}, {1, 2}, {2, 1}, {2, 2}});
  constexpr auto pipelines = std::to_array<std::pair<int, int>>({{1, 0}, {2, 0}, {3, 0}, {2, 1}, {3, 1}, {5, 1}});
  std::vector<Tiling> tilings;
  for (const auto& [teams, team_panels] : row_divisions) {
    for (int column_panels = 1; team_panels * column_panels <= most_team_panels; ++column_panels) {
      for (const auto& [ahead, lag] : pipelines) {
        const Shape shape{teams, team_panels, column_panels, ahead, lag, size_of(task.problem().input.dtype) / 2};
        const bool is_too_large =
            shape.rows() / 2 >= std::max<i64>(task.rows, panel_side) || shape.columns() - panel_side >= task.columns;
        if (!is_too_large && (lag == 0 || task.engine == Engine::warpgroup)) offer(task, shape, gpu, tilings);
      }
    }
  }
  return tilings;
}

}  // namespace chanwise::dense_conv::gemm
