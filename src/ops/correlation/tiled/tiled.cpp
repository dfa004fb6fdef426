// Which problems the banded and direct kernels take, and the launch that a tiling stands for.
#include <algorithm>
#include <cstdlib>
#include <limits>
#include <numeric>
#include <optional>
#include <string>
#include <utility>

#include "core/window.h"
#include "ops/correlation/algorithms.h"
#include "ops/correlation/tiled/task.h"

namespace chanwise::correlation {
namespace tiled {
namespace {

// A tile reaches a hundred or so steps beyond a coordinate, and all that must fit in an int.
constexpr i64 largest_step = 1 << 16;
constexpr i64 largest_extent = 1 << 26;
// Products that a sum may take on tensor cores before their truncation comes near the error that is allowed.
constexpr i64 most_unflushed_terms = 512;

std::optional<Refusal> refusal_of(const Correlation& problem, const Geometry& geometry) {
  if (element_count(problem.first.sizes) == 0) return Refusal{Reason::size, "needs a non-empty input"};
  for (const auto& [window, patch, patch_dilation] : geometry.axes) {
    if (window.stride > largest_step || patch_dilation > largest_step / window.stride) {
      return Refusal{Reason::window, "needs stride x patch_dilation <= 2^16"};
    }
    if (std::max<i64>({window.input, std::abs(window.pad), patch * patch_dilation,
                       span_of(window.taps, window.dilation), geometry.channels}) > largest_extent) {
      return Refusal{Reason::size, "needs every extent <= 2^26"};
    }
  }
  for (const Operand& operand : operands_of(problem)) {
    View image = *operand.view;
    if (std::exchange(image.sizes[0], 1) == 0) continue;
    if (const Extent extent = extent_of(image); extent.highest - extent.lowest > std::numeric_limits<int>::max()) {
      return Refusal{Reason::size, "needs each image to span under 2^31 elements"};
    }
  }
  return std::nullopt;
}

// Whether an axis's elements lie closer together than the columns, which are the last axis.
bool is_inner(const View& view, std::size_t axis) {
  const i64 stride = std::abs(step_of(view, axis));
  return stride != 0 && stride < std::abs(step_of(view, view.sizes.size() - 1));
}

Task task_of(const Correlation& problem, bool tensor_cores) {
  const bool backward = is_backward(problem);
  const Sides sides = sides_of(problem);
  const auto channel_grain = [&](const View& view) {
    return static_cast<int>(std::gcd(grain_of(view, 1), sides.geometry.channels));
  };
  Task task{.sides = sides,
            .difference = problem.comparison.measure == Measure::difference,
            .channels_inner = is_inner(problem.second, 1),
            .entries_inner = is_inner(problem.output, 2),
            .channel_grain = std::min(channel_grain(problem.first), channel_grain(problem.second)),
            .column_grain = std::min(grain_of(problem.first, 3), grain_of(problem.second, 3)),
            .result_grain = backward             ? max_alignment
                            : task.entries_inner ? 1
                                                 : grain_of(problem.output, 4),
            .volume_grain = grain_of(problem.output, 4),
            .bytes = work_of(problem).bytes};
  const auto& [down, across] = task.sides.geometry.axes;
  const auto slope = [&](const Reach& reach) {
    return backward ? 1 : static_cast<int>(reach.window.stride / std::gcd(reach.window.stride, reach.patch_dilation));
  };
  task.given = {.backward = backward,
                .tensor_cores = tensor_cores,
                .windowed = down.window.taps * across.window.taps > 1,
                .layers_inner = task.entries_inner,
                .element_bytes = size_of(problem.first.dtype),
                .row_slope = slope(down),
                .column_slope = slope(across)};
  task.flushes = tensor_cores && (backward ? down.patch * across.patch > most_unflushed_terms
                                           : task.sides.geometry.channels >
                                                 most_unflushed_terms / (down.window.taps * across.window.taps));
  if (!backward) return task;
  task.given.layers_inner =
      is_inner(*view_in(problem.first_gradient ? problem.first_gradient : problem.second_gradient), 1);
  for (const auto* gradient : {&problem.first_gradient, &problem.second_gradient}) {
    if (*gradient)
      task.result_grain =
          std::min(task.result_grain, task.given.layers_inner ? channel_grain(**gradient) : grain_of(**gradient, 3));
  }
  return task;
}

std::string label_of(const Shape& shape) {
  return "tile=" + join({shape.rows, shape.columns}) + number_word("phases", shape.phases) +
         number_word("section", shape.section_rows) + number_word("team", shape.team_rows) +
         number_word("channels", shape.channels) + number_word("depth", shape.thread_rows) +
         number_word("copies", shape.copies_tiles + 2 * shape.copies_volume);
}

Schedule schedule_of(const Correlation& problem, const Task& task, const Tiling& tiling) {
  const Shape& shape = tiling.shape;
  const Geometry& geometry = task.sides.geometry;
  const auto& [down, across] = geometry.axes;
  Kernel kernel{.constants = {{"Element", problem.first.dtype},
                              {"DIFFERENCE", task.difference},
                              {"BACKWARD", shape.backward},
                              {"TENSOR_CORES", shape.tensor_cores},
                              {"WINDOWED", shape.windowed},
                              {"LAYERS_INNER", shape.layers_inner},
                              {"ROWS", shape.rows},
                              {"COLUMNS", shape.columns},
                              {"PHASES", shape.phases},
                              {"ROW_SLOPE", shape.row_slope},
                              {"COLUMN_SLOPE", shape.column_slope},
                              {"SECTION_ROWS", shape.section_rows},
                              {"SECTION_COLUMNS", shape.section_columns},
                              {"LEAD", shape.lead},
                              {"CHANNELS", shape.channels},
                              {"THREAD_ROWS", shape.thread_rows},
                              {"TEAM_ROWS", shape.team_rows},
                              {"COPIES_TILES", shape.copies_tiles},
                              {"COPIES_VOLUME", shape.copies_volume},
                              {"CHANNELS_INNER", task.channels_inner},
                              {"CHANNEL_GRAIN", task.channel_grain},
                              {"COLUMN_GRAIN", tiling.column_grain},
                              {"RESULT_GRAIN", tiling.result_grain},
                              {"RAGGED", geometry.channels % group_channels != 0},
                              {"RESIDENT_BLOCKS", tiling.resident_blocks}}};
  std::vector<Slot> pointers{first_slot, second_slot, output_slot};
  if (shape.backward) {
    kernel.file =
        shape.tensor_cores ? "ops/correlation/tiled/banded_backward.cu" : "ops/correlation/tiled/direct_backward.cu";
    kernel.entry = shape.tensor_cores ? "banded_correlation_gradients" : "direct_correlation_gradients";
    kernel.add({{"ENTRIES_INNER", task.entries_inner},
                {"VOLUME_BATCH", tiling.volume_batch},
                {"ROW_STRIDE", static_cast<int>(down.window.stride)},
                {"COLUMN_STRIDE", static_cast<int>(across.window.stride)}});
    pointers.insert(pointers.end(), {first_gradient_slot, second_gradient_slot});
  } else {
    kernel.file =
        shape.tensor_cores ? "ops/correlation/tiled/banded_forward.cu" : "ops/correlation/tiled/direct_forward.cu";
    kernel.entry = shape.tensor_cores ? "banded_correlation" : "direct_correlation";
  }
  if (shape.tensor_cores) kernel.add({{"FLUSHES", task.flushes}});
  const Parameters parameters{
      .sides = task.sides, .rows = tiling.rows, .columns = tiling.columns, .chunks = Divisor::of(tiling.chunks)};
  return {.label = label_of(shape),
          .launches = {{.kernel = kernel,
                        .blocks = static_cast<u32>(tiling.blocks),
                        .threads = shape.threads(),
                        .shared_bytes = shape.shared_bytes(tiling.chunks),
                        .parameters = bytes_of(parameters),
                        .pointers = pointers}},
          .estimate_us = tiling.estimate_us,
          .fast = true};
}

Verdict plan(const Correlation& problem, const Request& request, bool tensor_cores) {
  if (tensor_cores && !request.gpu->has_tensor_cores_for(problem.first.dtype)) return lacks_tensor_cores;
  if (tensor_cores && problem.comparison.measure != Measure::product) return Refusal{Reason::form, "needs the product"};
  if (const auto refusal = refusal_of(problem, sides_of(problem).geometry)) return *refusal;
  const Task task = task_of(problem, tensor_cores);
  std::vector<Tiling> tilings = tilings_for(task, *request.gpu);
  if (tilings.empty()) return Refusal{Reason::window, "needs a tile's windows to fit in shared memory"};
  std::ranges::stable_sort(tilings, {}, &Tiling::estimate_us);
  tilings.resize(std::min(request.schedules, tilings.size()));
  std::vector<Schedule> schedules;
  for (const Tiling& tiling : tilings) schedules.push_back(schedule_of(problem, task, tiling));
  return schedules;
}

}  // namespace
}  // namespace tiled

Verdict plan_direct(const Correlation& problem, const Request& request) { return tiled::plan(problem, request, false); }

Verdict plan_banded(const Correlation& problem, const Request& request) {
  if (size_of(problem.first.dtype) != 2) return Refusal{Reason::dtype, "needs float16 or bfloat16"};
  return tiled::plan(problem, request, true);
}

Verdict plan_banded_split(const Correlation& problem, const Request& request) {
  if (problem.first.dtype != DType::float32) return Refusal{Reason::dtype, "needs float32"};
  return tiled::plan(problem, request, true);
}

}  // namespace chanwise::correlation
