// The planners of the two GPU kernels.
#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "core/line.h"
#include "core/window.h"
#include "ops/dense_conv/gemm/task.h"
#include "ops/dense_conv/quantized/problem.h"
#include "ops/shared/cost.h"

namespace chanwise::dense_conv::quantized {
namespace {

// Sums of a few coordinates, and counts that a tile's length is added to, must fit in an int.
constexpr i64 most_extent = 1 << 26;
constexpr i64 most_count = 1 << 30;
constexpr i64 most_depthwise_taps = 49;
constexpr int most_patch_outputs = 16;  // each takes a register for each channel

Divisor divisor_of(i64 value) { return Divisor::of(static_cast<int>(value)); }

// A refusal, or for an empty output a schedule without launches.
std::optional<Verdict> early_verdict(const Geometry& g) {
  if (g.pixels() == 0 || g.outputs == 0) return std::vector{Schedule{}};
  for (const Axis& axis : g.axes) {
    if (std::max({axis.input, axis.pad, axis.output * axis.stride, i64{span_of(axis.taps, axis.dilation)}}) >
        most_extent) {
      return Refusal{Reason::size, "needs every extent <= 2^26"};
    }
  }
  if (std::max({g.pixels(), g.depth(), g.groups * g.outputs}) <= most_count) return std::nullopt;
  return Refusal{Reason::size, "needs pixels, filters, and taps x channels <= 2^30"};
}

// Offsets are worked out for the padding too, and for a tile's worth of places beyond the last on every axis.
bool has_wide_offsets(const QuantizedConv& problem, const Geometry& g) {
  constexpr double beyond = 4 * gemm::panel_side;
  return std::ranges::any_of(operands_of(problem), [&](const Operand& operand) {
    const View& view = *operand.view;
    double reach = 0;
    for (std::size_t index = 0; index < view.sizes.size(); ++index) {
      auto places = static_cast<double>(view.sizes[index]);
      if (index >= 2) {
        const Axis& axis = g.axes[index - 2];
        places += static_cast<double>(axis.pad + (axis.output + 4) * axis.stride + span_of(axis.taps, axis.dilation));
      }
      const double images_beyond = beyond / static_cast<double>(g.axes[0].output * g.axes[1].output) + 1;
      places += index == 0 && &view != &problem.weight ? images_beyond : beyond;
      reach += places * std::abs(static_cast<double>(step_of(view, index)));
    }
    return reach > std::numeric_limits<int>::max();
  });
}

// The channels that one access can move in all these operands that are present, if it stays within so many.
int common_grain(i64 channels, std::initializer_list<std::pair<const View*, std::size_t>> axes) {
  i64 grain = std::gcd<i64>(channels, gemm::piece_bytes);
  for (const auto& [view, axis] : axes) grain = view == &absent_view() ? grain : std::gcd(grain, grain_of(*view, axis));
  return static_cast<int>(grain);
}

// What both kernels have. The channels of an access must belong to one of the runs of `inputs` or `outputs`.
Launch common_launch(const QuantizedConv& problem, const Geometry& g, i64 outputs) {
  const auto rounding = [&](const std::optional<View>& view) { return std::pair(view_in(view), std::size_t{1}); };
  return {
      .kernel = {.constants = {{"Element", problem.input.dtype},
                               {"Result", problem.output.dtype},
                               {"Addend", problem.residual ? problem.residual->dtype : DType::float32},
                               {"WIDE_INDICES", has_wide_offsets(problem, g)},
                               {"OUTSIDE", static_cast<int>(problem.padding_mode)},
                               {"PADDING_VALUES", problem.padding_values.has_value()},
                               {"AFFINE", problem.affine.has_value()},
                               {"ROUNDS", problem.rounded_affine.has_value()},
                               {"RESIDUAL", problem.residual.has_value()},
                               {"ACTIVATION", static_cast<int>(problem.activation)},
                               {"OUTPUT_AFFINE", problem.output_affine.has_value()},
                               {"OUTPUT_GRAIN", common_grain(std::gcd(outputs, 8),
                                                             {{&problem.output, 1}, {view_in(problem.residual), 1}})},
                               {"AFFINE_GRAIN",
                                common_grain(std::gcd(outputs, 4),
                                             {rounding(problem.affine), rounding(problem.rounded_affine),
                                              rounding(problem.output_affine)})}}},
      .pointers = {input_slot, weight_slot, output_slot, residual_slot, padding_slot, affine_slot, rounded_affine_slot,
                   output_affine_slot}};
}

// The pointwise layer with the same matrix products, where a pair of int8 counts as one float16.
gemm::Task product_of(const QuantizedConv& problem, const Geometry& g, gemm::Engine engine) {
  const bool is_int8 = problem.input.dtype == DType::int8;
  const DType dtype = is_int8 ? DType::float16 : problem.input.dtype;
  const i64 depth = ceil_div(g.depth(), is_int8 ? 2 : 1);
  const DenseConv pointwise{
      .pass = Pass::forward,
      .input = View::dense(dtype, {1, g.groups, depth, 1, g.pixels()}),
      .weight = View::dense(dtype, {g.groups, 1, 1, depth, 1, 1, g.outputs}),
      .output = View::dense(!is_int8 && problem.output.dtype == DType::float32 ? DType::float32 : dtype,
                            {1, g.groups, g.outputs, 1, g.pixels()}),
      .window = expanded({}, 2)};
  return {.packing = {.problem = pointwise},
          .geometry = pointwise.geometry(),
          .engine = engine,
          .products = g.groups,
          .rows = g.pixels(),
          .columns = g.outputs,
          .depth = static_cast<int>(ceil_div(depth, gemm::panel_side)),
          .bytes = work_of(problem).bytes};
}

// Whether the layer is pointwise, and each operand's pixels are evenly spaced through the whole batch.
bool is_one_row(const QuantizedConv& problem, const Geometry& g) {
  const auto is_even = [&](const Strides& strides) {
    return strides.spatial[0] == g.axes[1].output * strides.spatial[1] &&
           strides.outer == g.axes[0].output * strides.spatial[0];
  };
  const auto is_plain = [](const Axis& axis) { return is_one_tap_inside(axis) && axis.stride == 1; };
  return problem.padding_mode == PaddingMode::zeros && std::ranges::all_of(g.axes, is_plain) && is_even(g.input) &&
         is_even(g.output) && (!problem.residual || is_even(g.residual));
}

// The lengths that a patch may have along an axis. Outputs that share no inputs gain only the filter's load.
std::vector<int> patch_lengths(const Axis& axis) {
  if (axis.dilation > 1 || axis.stride > std::min<i64>(axis.taps, 2) || axis.output == 1) return {1};
  return {2, 4, 7};  // Seven divides the usual image sizes.
}

}  // namespace

Verdict plan_gemm(const QuantizedConv& problem, const Request& request, gemm::Engine engine) {
  if (const auto refusal = gemm::lacks_engine(engine, problem.input.dtype, *request.gpu)) return *refusal;
  const Geometry g = geometry_of(problem);
  if (auto verdict = early_verdict(g)) return *verdict;
  std::vector<gemm::Tiling> tilings = gemm::tilings_for(product_of(problem, g, engine), *request.gpu);
  if (tilings.empty()) return Refusal{Reason::size, "needs fewer tiles"};
  std::ranges::stable_sort(tilings, {}, &gemm::Tiling::estimate_us);
  tilings.resize(std::min(request.schedules, tilings.size()));

  Launch common = common_launch(problem, g, g.outputs);
  common.kernel.file = "ops/dense_conv/quantized/gemm.cu";
  common.kernel.entry = "quantized_gemm";
  common.kernel.add(
      {{"GRAIN",
        common_grain(g.inputs, {{&problem.input, 1}, {&problem.weight, 1}, {view_in(problem.padding_values), 0}})},
       {"POINTWISE", std::ranges::all_of(g.axes, is_one_tap_inside)},
       {"ONE_ROW", is_one_row(problem, g)},
       {"WHOLE_LANES", g.outputs % 8 == 0}});
  std::vector<Schedule> schedules;
  for (const gemm::Tiling& tiling : tilings) {
    Launch launch = common;
    gemm::add_tiling(engine, tiling, launch);
    launch.parameters = bytes_of(GemmParameters{.geometry = g,
                                                .column_tiles = divisor_of(ceil_div(g.outputs, tiling.shape.columns())),
                                                .row_tiles = divisor_of(ceil_div(g.pixels(), tiling.shape.rows())),
                                                .places = {divisor_of(g.axes[1].output), divisor_of(g.axes[0].output)},
                                                .pixels = static_cast<int>(g.pixels()),
                                                .inputs = divisor_of(g.inputs),
                                                .column_taps = divisor_of(g.axes[1].taps),
                                                .depth = static_cast<int>(g.depth())});
    schedules.push_back(
        {.label = gemm::label_of(tiling), .launches = {launch}, .estimate_us = tiling.estimate_us, .fast = true});
  }
  return schedules;
}

Verdict plan_depthwise(const QuantizedConv& problem, const Request& request) {
  const Geometry g = geometry_of(problem);
  const Gpu& gpu = *request.gpu;
  const auto& [down, across] = g.axes;
  if (!g.is_depthwise()) return Refusal{Reason::multiplier, "needs one channel and one filter in each group"};
  if (g.taps() > most_depthwise_taps) return Refusal{Reason::window, "needs at most 49 taps"};
  if (auto verdict = early_verdict(g)) return *verdict;
  const bool has_words =
      problem.input.dtype == DType::int8 &&
      common_grain(g.groups, {{&problem.input, 1}, {view_in(problem.padding_values), 0}, {&problem.weight, 0}}) >= 4;
  const int run = has_words && across.taps > 2 ? 4 : 1;
  const i64 products = down.taps * ceil_div(across.taps, run);
  const int channels = static_cast<int>(std::gcd(g.groups, run == 1 && g.taps() > 25 ? 2 : 4));
  Launch common = common_launch(problem, g, channels);
  common.kernel.file = "ops/dense_conv/quantized/depthwise.cu";
  common.kernel.entry = "quantized_depthwise";
  common.kernel.add({{"CHANNELS", channels},
                     {"RUN", run},
                     {"GRAIN", common_grain(channels, {{&problem.input, 1}, {view_in(problem.padding_values), 0}})},
                     {"WEIGHT_GRAIN", common_grain(channels, {{&problem.weight, 0}})},
                     {"ROW_TAPS", static_cast<int>(down.taps)},
                     {"COLUMN_TAPS", static_cast<int>(across.taps)}});
  common.threads = direct_threads;
  std::vector<Schedule> schedules;
  for (const int rows : patch_lengths(down)) {
    for (const int columns : patch_lengths(across)) {
      const i64 row_patches = ceil_div(down.output, rows), column_patches = ceil_div(across.output, columns);
      const i64 threads = g.images * row_patches * column_patches * (g.groups / channels);
      if (threads > most_count || rows * columns > most_patch_outputs) continue;
      const int row_stride = rows > 1 ? static_cast<int>(down.stride) : 1;
      const int column_stride = columns > 1 ? static_cast<int>(across.stride) : 1;
      Launch launch = common;
      launch.kernel.add(
          {{"ROWS", rows}, {"COLUMNS", columns}, {"ROW_STRIDE", row_stride}, {"COLUMN_STRIDE", column_stride}});
      launch.blocks = static_cast<u32>(ceil_div(threads, direct_threads));
      launch.parameters = bytes_of(DirectParameters{.geometry = g,
                                                    .lanes = divisor_of(g.groups / channels),
                                                    .patches = {divisor_of(column_patches), divisor_of(row_patches)},
                                                    .threads = static_cast<int>(threads)});
      // A load takes an address, a predicate and a conversion of each value, and a result about eight instructions.
      const i64 loads =
          ((rows - 1) * row_stride + down.taps) * ((columns - 1) * column_stride + across.taps) + g.taps();
      const i64 instructions =
          100 + loads * (5 + (run == 1 ? 2 : 1) * channels) + i64{rows} * columns * channels * (products + 8);
      const double busy = std::max<double>(static_cast<double>(threads), 512.0 * gpu.multiprocessors);
      const double issuing_us = issue_us(busy * static_cast<double>(instructions), gpu) - issue_us(0, gpu);
      schedules.push_back({.label = "patch=" + join({rows, columns}),
                           .launches = {launch},
                           .estimate_us = launch_us + std::hypot(issuing_us, work_of(problem).bytes / gpu.bytes_per_us),
                           .fast = true});
    }
  }
  if (schedules.empty()) return Refusal{Reason::size, "needs fewer results"};
  return best_of(std::move(schedules), request);
}

}  // namespace chanwise::dense_conv::quantized
