// Which problems the direct kernels take, and the launches that a tiling stands for.
#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <numeric>
#include <optional>
#include <string>
#include <tuple>
#include <utility>

#include "core/view.h"
#include "ops/depthwise/algorithms.h"
#include "ops/depthwise/direct/task.h"
#include "ops/depthwise/epilogue.h"
#include "ops/depthwise/quantization.h"
#include "ops/shared/partial_sums.h"

namespace chanwise::depthwise {
namespace direct {
namespace {

constexpr i64 largest_stride = 8;
constexpr i64 most_axis_taps = 1024;
constexpr i64 most_taps = 1 << 15;
// Coordinates times a stride, counts of pieces, and the distances between a piece's rows must fit in an int.
constexpr i64 largest_extent = 1 << 26;
constexpr double largest_count = 1 << 30;

// Of one image, as pieces cover them.
double positions_of(const Geometry& geometry) {
  double positions = 1;
  for (const Axis& axis : geometry.axes) positions *= static_cast<double>(round_up(axis.output, axis.dilation));
  return positions;
}

std::optional<Refusal> refusal_of(const Depthwise& problem, const Geometry& geometry) {
  if (element_count(problem.input.sizes) == 0) return Refusal{Reason::size, "needs a non-empty input"};
  auto taps = static_cast<double>(geometry.summands);
  for (int index = 0; index < 3; ++index) {
    const Axis& axis = geometry.axes[index];
    if (std::max(axis.stride, axis.spread) > largest_stride || axis.taps > most_axis_taps ||
        axis.taps * axis.dilation > (axis.spread > 1 ? most_axis_taps : 1 << 20)) {
      return Refusal{Reason::window, "needs stride <= 8, at most 1024 taps on an axis, and a shorter span"};
    }
    if (std::max<i64>({axis.input, axis.output, std::abs(axis.pad), problem.weight.sizes[0]}) > largest_extent) {
      return Refusal{Reason::size, "needs every extent <= 2^26"};
    }
    for (const Strides& strides : {geometry.input, geometry.output, geometry.full_bias, geometry.residual,
                                   geometry.input_labels, geometry.output_labels}) {
      const double distance = static_cast<double>(std::abs(strides.spatial[index])) * size_of(problem.input.dtype);
      if (index > 0 && distance * static_cast<double>(axis.dilation) > largest_count) {
        return Refusal{Reason::size, "needs the rows and columns under a filter at most 2^30 bytes apart"};
      }
    }
    taps *= static_cast<double>(axis.taps);
  }
  if (taps > most_taps) return Refusal{Reason::window, "needs at most 2^15 taps an output"};
  if (is_quantized(problem) && taps > most_float_taps)
    return Refusal{Reason::window, "needs at most 1024 taps in int8"};
  if (2 * static_cast<double>(geometry.images) * positions_of(geometry) > largest_count)
    return Refusal{Reason::size, "needs at most 2^29 outputs a channel"};
  return std::nullopt;
}

// The most elements of a view that move as one along the axis of `stride`, which is one of `strides`.
int grain_of(const View& view, const Strides& strides, const i64& stride, i64 extent) {
  if (stride != 1) return 1;
  i64 grain = std::gcd(extent, std::max(view.alignment / size_of(view.dtype), 1));
  for (const i64* other :
       {&strides.image, &strides.channel, strides.spatial, strides.spatial + 1, strides.spatial + 2}) {
    if (other != &stride) grain = std::gcd(grain, *other);
  }
  return static_cast<int>(grain);
}

Grains grains_of(const Depthwise& problem, const Geometry& geometry, int channels) {
  const bool backward = problem.pass == Pass::grad_input || problem.pass == Pass::backward;
  const Axis& across = geometry.axes[2];
  const View& input = backward ? problem.output : problem.input;
  const bool same_channels = problem.input.sizes[1] == problem.output.sizes[1];
  Grains grains{.channels = same_channels ? grain_of(input, geometry.input, geometry.input.channel, channels) : 1,
                .input_columns = across.outside == Outside::zeros
                                     ? grain_of(input, geometry.input, geometry.input.spatial[2], across.input)
                                     : 1,
                .output_columns = max_alignment};
  const auto admit = [&](const View& view, const Strides& strides) {
    grains.channels = std::min(grains.channels, grain_of(view, strides, strides.channel, channels));
    grains.output_columns = std::min(grains.output_columns, grain_of(view, strides, strides.spatial[2], across.output));
  };
  admit(backward ? problem.input : problem.output, geometry.output);
  if (problem.residual) admit(*problem.residual, geometry.residual);
  if (problem.bias && has_full_bias(problem)) admit(*problem.bias, geometry.full_bias);
  if (problem.regions) {
    // More than 16 bytes of labels are several accesses.
    const auto label_grain = [&](const View& view, const Strides& strides, i64 extent) {
      const int grain = grain_of(view, strides, strides.spatial[2], extent);
      return grain * size_of(view.dtype) == max_alignment ? max_alignment : grain;
    };
    const auto& [own, others] = *problem.regions;
    grains.input_columns =
        std::min(grains.input_columns, label_grain(backward ? others : own, geometry.input_labels, across.input));
    grains.output_columns =
        std::min(grains.output_columns, label_grain(backward ? own : others, geometry.output_labels, across.output));
  }
  // Classes of alignment are few if the grains of the narrower tensor follow those of the wider.
  if (across.spread == 1 && across.outside == Outside::zeros)
    grains.output_columns = std::min(grains.output_columns, grains.input_columns);
  if (across.stride == 1) grains.input_columns = std::min(grains.input_columns, grains.output_columns);
  return grains;
}

Task task_of(const Depthwise& problem, Geometry geometry, const Stages& stages, const Request& request) {
  const auto channels = static_cast<int>(geometry.channels * geometry.multiplier / geometry.summands);
  // The output's layout decides, unless it is a gradient that several channels share.
  const bool is_shared =
      geometry.output.channel == 0 || (problem.pass == Pass::grad_weight && channels > problem.output.sizes[1]);
  const bool channels_inner = (is_shared ? geometry.input : geometry.output).channel == 1;
  // A signal with its channels innermost becomes a single column, so that threads march along it. Otherwise the columns
  // are the inner axis, whose stride is compiled in and does not depend on the image's size.
  const i64 row_stride = std::abs(geometry.input.spatial[1]);
  const bool signal = problem.input.sizes.size() == 3;
  if (signal ? channels_inner : row_stride != 0 && row_stride < std::abs(geometry.input.spatial[2]))
    swap_rows_and_columns(geometry);
  const DType dtype = problem.weight.dtype;
  const PartialSums sums = partial_sums_of(problem, geometry);
  const int halves = stages.gate ? 2 : 1;
  geometry.summands *= halves;
  const auto bytes_in = [&](const View& view) {
    return static_cast<double>(element_count(view.sizes)) * size_of(dtype);
  };
  const int more_outputs = !stages.norm_gradient ? 0 : problem.pass == Pass::grad_weight ? 2 : 1;
  const bool reads_input = stages.sums && problem.pass == Pass::grad_input;
  // Short bands are mostly halo, and pay only while they give idle multiprocessors something to do.
  const bool is_small = work_of(problem).bytes <= (2 << 20) * size_of(dtype);
  const double bytes = halves * work_of(problem).bytes - (stages.gate ? bytes_in(problem.output) : 0);
  const bool has_dense_filters = lie_alike(problem.weight, View::dense(dtype, problem.weight.sizes));
  return {.geometry = geometry,
          .writes_images = problem.pass != Pass::grad_weight,
          .sums_weights = problem.pass == Pass::grad_weight || problem.pass == Pass::backward,
          .channels_inner = channels_inner,
          .channels = channels,
          .element_bytes = size_of(dtype),
          .sum_bytes = std::max(size_of(dtype), 4),
          .addends = int{problem.residual.has_value()} + int{has_full_bias(problem)} + int{reads_input},
          .label_bytes = problem.regions ? size_of(problem.regions->input.dtype) : 0,
          .most_parts = std::max(most_parts(sums, dtype, request) / halves, 1),
          .results = halves * sums.filters * sums.results,
          .bytes = bytes + (reads_input ? bytes_in(problem.input) : 0) + more_outputs * bytes_in(problem.output),
          .weight_grain = has_dense_filters ? std::max(problem.weight.alignment / size_of(dtype), 1) : 0,
          .takes_short_bands = is_small && !request.batch_invariant,
          .grains = grains_of(problem, geometry, channels),
          .stages = stages,
          .filters_gradient = stages.any() && (problem.pass == Pass::grad_input || problem.pass == Pass::backward)};
}

// One tile and one height of band put each result through the same instructions. Those that suit a usual batch serve
// every other.
void keep_batch_invariant(Task task, const std::vector<Tile>& tiles, const Gpu& gpu, std::vector<Tiling>& tilings) {
  constexpr double usual_images = 16;
  const double images = std::min(usual_images, std::floor(largest_count / 2 / positions_of(task.geometry)));
  task.bytes = task.bytes / static_cast<double>(task.geometry.images) * images;
  task.geometry.images = static_cast<i64>(images);
  std::vector<Tiling> usual;
  for (const Tile& tile : tiles) add_tilings(task, tile, gpu, usual);
  const auto best = std::ranges::min_element(usual, {}, &Tiling::estimate_us);
  const auto shape_of = [](const Tiling& tiling) {
    return std::tuple(tiling.tile.method, tiling.tile.channels, tiling.tile.columns, tiling.division.rows.length);
  };
  std::erase_if(tilings,
                [&](const Tiling& tiling) { return best == usual.end() || shape_of(tiling) != shape_of(*best); });
}

int pitch_of(const Strides& strides) { return static_cast<int>(strides.spatial[2]); }

std::vector<Constant> constants_of(const Depthwise& problem, const Task& task, const Tile& tile) {
  const Geometry& geometry = task.geometry;
  const Pace& rows = tile.row_pace;
  const Pace& columns = tile.column_pace;
  return {{"Element", problem.weight.dtype},
          {"CHANNELS", tile.channels},
          {"COLUMNS", tile.columns},
          {"INPUT_GRAIN", tile.input_grain},
          {"OUTPUT_GRAIN", tile.output_grain},
          {"INPUT_PITCH", pitch_of(geometry.input)},
          {"OUTPUT_PITCH", pitch_of(geometry.output)},
          {"INPUT_LABEL_PITCH", pitch_of(geometry.input_labels)},
          {"OUTPUT_LABEL_PITCH", pitch_of(geometry.output_labels)},
          {"COLUMN_PHASES", static_cast<int>(geometry.axes[2].dilation) / columns.dilation},
          {"ROW_PHASES", static_cast<int>(geometry.axes[1].dilation) / rows.dilation},
          {"PREFETCH", tile.prefetch},
          {"MULTIPLIER", static_cast<int>(geometry.multiplier)},
          {"OUTSIDE", static_cast<int>(problem.padding_mode)},
          {"VOLUME", problem.input.sizes.size() == 5},
          {"DEPTH_TAPS", tile.depth_taps},
          {"ROW_TAPS", rows.taps},
          {"ROW_STRIDE", rows.stride},
          {"ROW_SPREAD", rows.spread},
          {"ROW_DILATION", rows.dilation},
          {"ROW_LEAD", rows.lead},
          {"COLUMN_TAPS", columns.taps},
          {"COLUMN_STRIDE", columns.stride},
          {"COLUMN_SPREAD", columns.spread},
          {"COLUMN_DILATION", columns.dilation},
          {"COLUMN_LEAD", columns.lead}};
}

std::string label_of(const Tiling& tiling) {
  const Division& division = tiling.division;
  const char* const method = tiling.tile.is_one_shot() ? "one_shot" : tiling.tile.rows > 0 ? "patch" : "march";
  return method + number_word("channels", tiling.tile.channels) + number_word("columns", tiling.tile.columns) +
         number_word("ahead", tiling.tile.ahead) +
         (tiling.tile.prefetch > 0 ? number_word("prefetch", tiling.tile.prefetch) : "") +
         number_word("rows", division.rows.length) + number_word("lanes", division.lanes.value) +
         number_word("workers", division.workers) + number_word("parts", tiling.parts) +
         (tiling.column_sections > 1 ? number_word("taps", tiling.tile.column_pace.taps) : "");
}

Schedule schedule_of(const Depthwise& problem, const Task& task, const Tiling& tiling) {
  const Tile& tile = tiling.tile;
  // To cuDNN a bank of filters is a matrix product. On an H100 that wins from about these multipliers on.
  const bool is_bank = task.geometry.summands >= 16 || task.geometry.multiplier >= 64;
  Schedule schedule{.label = label_of(tiling), .estimate_us = tiling.estimate_us, .fast = !is_bank};
  Launch& launch = schedule.launches.emplace_back(Launch{.kernel = {.constants = constants_of(problem, task, tile)},
                                                         .blocks = static_cast<u32>(tiling.blocks()),
                                                         .threads = tiling.threads,
                                                         .shared_bytes = tiling.shared_bytes});
  const auto select = [&](std::string_view file, std::string_view entry, std::initializer_list<Constant> constants) {
    launch.kernel.file = file;
    launch.kernel.entry = entry;
    launch.kernel.add(constants);
  };

  add_stages(problem, task.stages, launch.kernel);
  const StageParameters stages = stage_parameters_of(problem, task.stages, tiling.parts);

  if (task.writes_images) {
    const Staging staging = tile.staging();
    launch.kernel.add({{"SUMMANDS", static_cast<int>(task.geometry.summands)},
                       {"FILTER_ROW", staging.row},
                       {"FILTER_COLUMN", staging.column},
                       {"FILTER_LAYER", staging.layer}});
  }

  if (task.sums_weights) {
    // The grid is one wave, which a few registers more than estimated would make two.
    launch.kernel.add({{"RESIDENT_THREADS", std::min(resident_threads(tile.registers), 2 * most_threads)}});
    const Cut& columns = tiling.division.columns;
    if (task.writes_images) {
      const int own_column = (columns.pad + tile.column_pace.lead) / tile.column_pace.spread;
      const bool gated = task.stages.gate.has_value();
      select(gated ? "ops/depthwise/direct/gated_backward.cu" : "ops/depthwise/direct/backward.cu",
             gated ? "direct_gated_backward" : "direct_backward", {{"AHEAD", tile.ahead}, {"OWN_COLUMN", own_column}});
      launch.pointers = {input_slot,           weight_slot, output_slot,   input_gradient_slot,
                         weight_gradient_slot, bias_slot,   workspace_slot};
    } else {
      // With channels outermost the kernels already differ by grain, and the test is once a grain, so it is always
      // made.
      const bool ragged = !task.channels_inner || columns.output % (columns.length * columns.phases) != 0;
      select("ops/depthwise/direct/gradient.cu", "direct_gradient",
             {{"AHEAD", tile.ahead},
              {"ROWS", tile.rows},
              {"RAGGED", ragged},
              {"FILTERS_PER_OUTPUT", static_cast<int>(task.channels / problem.output.sizes[1])}});
      launch.pointers = {input_slot, output_slot, weight_slot, bias_slot, workspace_slot};
    }
    add_regions(problem, launch);
    PartialSums sums = partial_sums_of(problem, task.geometry);
    if (task.stages.gate) {
      launch.pointers.push_back(gate_bias_slot);
      sums.filters *= 2;
    } else {
      launch.pointers.insert(launch.pointers.end(),
                             {saved_output_slot, mean_gradient_slot, moments_before_slot, moments_after_slot,
                              correction_slot, task.writes_images ? parts_slot : kept_gradient_slot});
    }
    sums.parts = tiling.parts;
    launch.parameters = bytes_of(GradientParameters{.sums = sums,
                                                    .division = tiling.division,
                                                    .column_sections = Divisor::of(tiling.column_sections),
                                                    .row_sections = Divisor::of(tiling.row_sections),
                                                    .depth_sections = Divisor::of(tiling.depth_sections),
                                                    .stages = stages});
    add_up_parts(sums, problem.input.dtype, schedule, task.writes_images ? weight_gradient_slot : weight_slot,
                 bias_slot);
    return schedule;
  }

  launch.kernel.add(
      {{"BIAS_PITCH", pitch_of(task.geometry.full_bias)}, {"RESIDUAL_PITCH", pitch_of(task.geometry.residual)}});
  if (tile.method == Method::patch) {
    select("ops/depthwise/direct/patch.cu", "direct_patch", {{"ROWS", tile.rows}});
  } else if (tile.method == Method::one_shot) {
    const Strides& weight = task.geometry.weight;
    select("ops/depthwise/direct/one_shot.cu", "direct_one_shot",
           {{"ROWS", tile.rows},
            {"FIRST_TAP", static_cast<int>(task.geometry.first_tap)},
            {"TAP_ROW_PITCH", static_cast<int>(weight.spatial[1])},
            {"TAP_COLUMN_PITCH", pitch_of(weight)}});
  } else {
    select("ops/depthwise/direct/march.cu", "direct_march", {{"AHEAD", tile.ahead}});
  }
  launch.parameters = bytes_of(FilterParameters{
      .geometry = task.geometry, .division = tiling.division, .has_bias = problem.bias.has_value(), .stages = stages});
  launch.pointers = filtering_of(problem).pointers;
  add_epilogue(problem, launch);
  add_quantization(problem, launch);
  add_regions(problem, launch);
  if (tile.method == Method::patch) return schedule;
  launch.pointers.insert(launch.pointers.end(),
                         {moments_before_slot, moments_after_slot, saved_input_slot, parts_slot});
  return schedule;
}

Geometry geometry_for(const Depthwise& problem) {
  if (problem.pass != Pass::grad_weight) return filtering_of(problem).geometry;
  Geometry geometry = geometry_of(problem);
  geometry.summands = 1;  // as each filter has a gradient of its own
  return geometry;
}

// A gated problem is planned as its first half, whose output has a summand from each half.
Depthwise first_half_of(Depthwise problem) {
  problem.input.sizes[1] /= 2;
  problem.weight.sizes[0] /= 2;
  if (problem.bias) problem.bias->sizes[0] /= 2;
  return problem;
}

// A half of one channel would have no stride to find the other by.
bool takes_gate(const Depthwise& half) {
  const auto is_unstrided = [](const Axis& axis) { return axis.stride == 1; };
  return half.input.sizes[1] > 1 &&
         (half.pass == Pass::forward ||
          (half.pass == Pass::backward && std::ranges::all_of(geometry_of(half).axes, is_unstrided)));
}

// As many as the request wants, the lowest estimate first.
std::vector<Tiling> best_tilings(const Task& task, const std::vector<Tile>& tiles, const Request& request) {
  std::vector<Tiling> tilings;
  tilings.reserve(64 * tiles.size());
  for (const Tile& tile : tiles) add_tilings(task, tile, *request.gpu, tilings);
  if (request.batch_invariant && task.writes_images) keep_batch_invariant(task, tiles, *request.gpu, tilings);
  const auto count = static_cast<std::ptrdiff_t>(std::min(request.schedules, tilings.size()));
  std::ranges::partial_sort(tilings, tilings.begin() + count, {}, &Tiling::estimate_us);
  tilings.resize(count);
  return tilings;
}

}  // namespace
}  // namespace direct

// Joining the passes saves only bytes, and so no time if there are many taps.
bool can_join_gradients(const Depthwise& problem) {
  if (problem.transposed || problem.padding_mode != PaddingMode::zeros || problem.regions) return false;
  const Geometry geometry = geometry_of(problem);
  const auto is_plain = [](const Axis& axis) {
    return axis.dilation == 1 && axis.pad < axis.taps && axis.output <= ceil_div(axis.input, axis.stride);
  };
  return problem.input.sizes.size() < 5 && geometry.multiplier == 1 && std::ranges::all_of(geometry.axes, is_plain) &&
         geometry.axes[1].taps * geometry.axes[2].taps <= direct::few_taps;
}

Verdict plan_direct(const Depthwise& problem, const Request& request) {
  using namespace direct;
  const Geometry geometry = geometry_for(problem);
  if (const auto refusal = refusal_of(problem, geometry)) return *refusal;

  if (problem.pass == Pass::backward && (request.batch_invariant || !can_join_gradients(problem)))
    return Refusal{Reason::form, "takes the gradients singly"};

  const Task task = task_of(problem, geometry, {}, request);
  const std::vector<Tile> tiles = tiles_for(task);
  if (tiles.empty()) return Refusal{Reason::window, "needs a row of the filter to fit in registers"};
  std::vector<Schedule> schedules;
  for (const Tiling& tiling : best_tilings(task, tiles, request))
    schedules.push_back(schedule_of(problem, task, tiling));
  if (schedules.empty()) return Refusal{Reason::workspace, "needs more workspace or shared memory"};
  return schedules;
}

std::vector<StagedSchedule> plan_direct_stages(const Depthwise& whole, const Stages& stages, const Request& request) {
  using namespace direct;
  const Depthwise problem = stages.gate ? first_half_of(whole) : whole;
  if (stages.gate_before || (stages.gate && !takes_gate(problem))) return {};
  const Geometry geometry = geometry_for(problem);
  if (refusal_of(problem, geometry) || (problem.pass == Pass::backward && !can_join_gradients(problem))) return {};
  const Task task = task_of(problem, geometry, stages, request);
  std::vector<StagedSchedule> schedules;
  for (const Tiling& tiling : best_tilings(task, tiles_for(task), request))
    schedules.push_back({schedule_of(problem, task, tiling), stages.sums ? tiling.parts : 0});
  return schedules;
}

}  // namespace chanwise::depthwise
