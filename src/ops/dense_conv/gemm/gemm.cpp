// Which problems the implicit matrix product takes, and its schedules.
#include <algorithm>
#include <optional>
#include <string>
#include <utility>

#include "core/window.h"
#include "ops/dense_conv/gemm/task.h"
#include "ops/shared/matrix_kernels.h"

namespace chanwise::dense_conv {
namespace gemm {
namespace {

// Sums of a few coordinates, and counts that a tile's length is added to, must fit in an int.
constexpr i64 largest_extent = 1 << 26;
constexpr double largest_count = 1 << 30;
constexpr int most_pieces = 256;

std::optional<Refusal> refusal_of(const DenseConv& problem, Engine engine, const Gpu& gpu) {
  if (const auto refusal = lacks_engine(engine, problem.input.dtype, gpu)) return refusal;
  if (element_count(problem.input.sizes) == 0 || element_count(problem.weight.sizes) == 0) {
    return Refusal{Reason::size, "needs a non-empty input and weight"};
  }
  const Geometry geometry = problem.geometry();
  auto pixels = static_cast<double>(geometry.images);
  auto features = static_cast<double>(std::max(geometry.inputs, geometry.outputs) + channel_grain);
  auto products = static_cast<double>(geometry.groups * geometry.tiles[0] * geometry.tiles[1]);
  for (const Axis& axis : geometry.axes) {
    if (std::max<i64>({axis.input, axis.pad, axis.output * axis.stride, span_of(axis.taps, axis.dilation)}) >
        largest_extent) {
      return Refusal{Reason::size, "needs every extent <= 2^26"};
    }
    pixels *= static_cast<double>(std::max(axis.input, axis.output));
    features *= static_cast<double>(axis.taps);
    products *= static_cast<double>(problem.pass == Pass::grad_input ? axis.stride : 1);
  }
  if (std::max({pixels, features, products}) > largest_count) {
    return Refusal{Reason::size, "needs pixels, taps x channels, and filters x strides, <= 2^30"};
  }
  return std::nullopt;
}

Task task_of(const DenseConv& problem, Engine engine, int pieces, const Request& request) {
  const Packing packing = packing_of(problem, pieces, request);
  Task task{.packing = packing,
            .geometry = packing.problem.geometry(),
            .engine = engine,
            .factors = static_cast<int>(problem.input.sizes[channel_axis]),
            .bytes = packing.problem.work().bytes};
  const Geometry& geometry = task.geometry;
  const auto& [down, across] = geometry.axes;
  const bool grad_input = problem.pass == Pass::grad_input;
  const i64 pixels = geometry.images * cell_length(geometry, problem.pass, 0) * cell_length(geometry, problem.pass, 1);
  task.products =
      geometry.groups * geometry.tiles[0] * geometry.tiles[1] * (grad_input ? down.stride * across.stride : 1);
  task.rows = task.is_gradient() ? geometry.inputs * down.taps * across.taps : pixels;
  task.columns = grad_input ? geometry.inputs : geometry.outputs;
  if (task.packing.feature_columns) std::swap(task.rows, task.columns);
  task.depth = static_cast<int>(ceil_div(task.is_gradient() ? pixels
                                         : grad_input       ? geometry.outputs
                                                            : geometry.inputs,
                                         panel_side));
  return task;
}

Schedule schedule_of(const Task& task, const Tiling& tiling) {
  const Packing& packing = task.packing;
  const std::vector<Launch> launches = launches_of(task, tiling);
  Schedule each{.launches = launches, .estimate_us = tiling.estimate_us};
  run_before(packing.before, each);
  Schedule schedule = packing.after;
  if (tiling.rounds > 1) {  // the parts are added up, and the result is unpacked, only once
    each.launches.pop_back();
    run_before({.launches = {launches.back()}}, schedule);
  } else {
    run_before(each, schedule);
    each = std::exchange(schedule, {});
  }
  for (i64 piece = packing.pieces - 1; piece >= 0; --piece) {
    Schedule moved = each;
    for (Launch& launch : moved.launches) {
      launch.shift(input_slot, piece * packing.input_step);
      launch.shift(output_slot, piece * packing.output_step);
    }
    const auto round_bytes = static_cast<i64>(tiling.partial_bytes() / tiling.rounds);
    if (tiling.rounds > 1) moved.launches.back().shift(workspace_slot_at(packing.bytes), piece * round_bytes);
    run_before(moved, schedule);
  }
  schedule.label = label_of(tiling);
  if (packing.pieces > 1) schedule.label += number_word("pieces", packing.pieces);
  schedule.workspace_bytes = task.packing.bytes + tiling.partial_bytes();
  schedule.fast = true;
  return schedule;
}

}  // namespace

std::optional<Refusal> lacks_engine(Engine engine, DType dtype, const Gpu& gpu) {
  if (engine == Engine::warpgroup && gpu.architecture != 90) return Refusal{Reason::architecture, "needs sm_90"};
  if (engine == Engine::warp && !multiplies_matrices_of(dtype, gpu)) return lacks_matrix_products(gpu);
  return std::nullopt;
}

std::string label_of(const Tiling& tiling) {
  const Shape& shape = tiling.shape;
  return "tile=" + join({shape.rows(), shape.columns()}) + number_word("teams", shape.teams) +
         number_word("ahead", shape.ahead) + number_word("lag", shape.lag) + number_word("parts", tiling.parts);
}

}  // namespace gemm

Verdict plan_gemm(const DenseConv& problem, const Request& request, gemm::Engine engine) {
  using namespace gemm;
  if (const auto refusal = refusal_of(problem, engine, *request.gpu)) return *refusal;
  const auto limit = static_cast<std::size_t>(
      std::min({static_cast<double>(request.workspace_limit), problem.work().bytes + workspace_allowance, 0x1p38}));
  const i64 images = problem.input.sizes[0];
  std::vector<Schedule> schedules;
  // More pieces than the fewest that fit leave more room for partial sums.
  for (int pieces = 1, tried = 0; pieces <= most_pieces && tried < 3; ++pieces) {
    if (images % pieces != 0) continue;
    Task task = task_of(problem, engine, pieces, request);
    if (task.packing.bytes > limit) continue;
    task.room = std::min(limit - task.packing.bytes, 4 * workspace_allowance);
    std::vector<Tiling> tilings = tilings_for(task, *request.gpu);
    if (tilings.empty() && pieces == 1) return Refusal{Reason::size, "needs fewer tiles"};
    std::ranges::stable_sort(tilings, {}, &Tiling::estimate_us);
    tilings.resize(std::min(request.schedules, tilings.size()));
    for (const Tiling& tiling : tilings) schedules.push_back(schedule_of(task, tiling));
    if (task.packing.bytes <= limit / 2 || task.room >= workspace_allowance) break;
    ++tried;
  }
  if (schedules.empty()) return Refusal{Reason::workspace, "needs more workspace, to pack the channels"};
  return best_of(std::move(schedules), request);
}

}  // namespace chanwise::dense_conv
