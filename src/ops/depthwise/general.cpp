#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <limits>

#include "core/window.h"
#include "device/arithmetic.h"
#include "ops/depthwise/algorithms.h"
#include "ops/depthwise/epilogue.h"
#include "ops/depthwise/general_parameters.h"
#include "ops/depthwise/quantization.h"
#include "ops/shared/cost.h"
#include "ops/shared/partial_sums.h"

namespace chanwise::depthwise {
namespace {

// Whether a coordinate of this geometry, or `count`, overflows an int.
bool needs_wide_indices(const Geometry& geometry, i64 count) {
  i64 largest = std::max(count, geometry.channels * geometry.multiplier);
  for (const Axis& axis : geometry.axes) {
    const i64 reach = axis.output * axis.stride + std::abs(axis.pad) + axis.taps * axis.dilation;
    // The copies of an input that a padding mode makes lie beyond the image.
    largest = std::max({largest, 8 * axis.spread, 2 * reach + axis.input * axis.spread});
  }
  return largest > std::numeric_limits<int>::max();
}

// Index arithmetic bounds these kernels, at this many instructions for each product, in the padding or not.
constexpr double filter_instructions = 40;
constexpr double gradient_instructions = 200;

// What a load costs beyond that, if neighbouring lanes read so many elements apart: a cycle for each cache line.
double scatter_instructions(const Depthwise& problem, i64 apart) {
  return std::min(std::abs(static_cast<double>(apart)) * size_of(problem.weight.dtype), 128.0);
}

Range inputs_without_copies(const Axis& axis) {
  const i64 before = axis.pad;
  const i64 after = overhang_of(axis);
  if (axis.outside == Outside::circular) return {after, axis.input - before};
  if (axis.outside == Outside::replicate) return {before > 0 ? 1 : 0, axis.input - (after > 0 ? 1 : 0)};
  return {before > 0 ? before + 1 : 0, axis.input - (after > 0 ? after + 1 : 0)};
}

// `p` tells what to skip and to fold.
Schedule schedule_filter(const Depthwise& problem, GeneralFilter p, const Gpu& gpu) {
  const auto [geometry, pointers] = filtering_of(problem);
  const auto& [depth, height, width] = geometry.axes;
  p.geometry = geometry;
  p.slabs[0] = (depth.output - p.skipped[0].size) * height.output * width.output;
  p.slabs[1] = p.skipped[0].size * (height.output - p.skipped[1].size) * width.output;
  p.slabs[2] = p.skipped[0].size * p.skipped[1].size * (width.output - p.skipped[2].size);
  p.positions = p.slabs[0] + p.slabs[1] + p.slabs[2];
  p.output_channels = (problem.pass == Pass::forward ? problem.output : problem.input).sizes[1];
  p.outputs = geometry.images * p.output_channels * p.positions;
  p.channels_last = geometry.output.channel == 1;
  p.has_bias = problem.bias.has_value();

  const bool folds = p.folded != Outside::zeros;
  Launch launch{.kernel = {.file = "ops/depthwise/general_filter.cu",
                           .entry = "general_filter",
                           .constants = {{"Element", problem.weight.dtype},
                                         {"WIDE_INDICES", needs_wide_indices(geometry, p.outputs)},
                                         {"FOLDS", folds}}},
                .blocks = static_cast<u32>(std::min<i64>(ceil_div(p.outputs, general_threads), most_looping_blocks)),
                .threads = general_threads,
                .parameters = bytes_of(p),
                .pointers = pointers};
  add_epilogue(problem, launch);
  add_quantization(problem, launch);
  add_regions(problem, launch);
  double taps = static_cast<double>(geometry.summands) * (folds ? 2 : 1);
  for (const Axis& axis : geometry.axes) {
    taps *= static_cast<double>(axis.dilation == 1 ? ceil_div(axis.taps, axis.spread) : axis.taps);
  }
  // With the channels last, it is the filters that lie apart.
  const i64 apart = p.channels_last ? geometry.weight.channel : width.output == 1 ? 32 : width.stride;
  const double instructions = filter_instructions * (taps * (width.spread > 1 ? 2 : 1) + 6);
  const double all = (instructions + taps * scatter_instructions(problem, apart)) * static_cast<double>(p.outputs);
  // However few the results, each waits for its own terms one after another.
  return {.launches = {launch}, .estimate_us = issue_us(std::max(all, instructions * 512 * gpu.multiprocessors), gpu)};
}

Schedule schedule_weight_gradient(const Depthwise& problem, const Request& request) {
  const Gpu& gpu = *request.gpu;
  const DType dtype = problem.input.dtype;
  PartialSums sums = partial_sums_of(problem, geometry_of(problem));
  const i64 results = sums.filters * sums.results;
  if (results == 0) return {};
  const i64 positions = element_count(problem.output.sizes) / problem.output.sizes[1];
  // Enough parts to fill the card, if that leaves each thread a few terms.
  const i64 wanted = std::min(ceil_div(i64{16} * gpu.multiprocessors, results), positions / (8 * i64{general_threads}));
  sums.parts = static_cast<int>(std::clamp<i64>(wanted, 1, most_parts(sums, dtype, request)));

  const i64 jobs = results * sums.parts;
  const Geometry& geometry = sums.geometry;
  const double instructions =
      gradient_instructions + scatter_instructions(problem, geometry.axes[2].stride * geometry.input.spatial[2]);
  const Kernel kernel{.file = "ops/depthwise/general_gradient.cu",
                      .entry = "general_weight_gradient",
                      .constants = {{"Element", dtype},
                                    {"WIDE_INDICES", needs_wide_indices(sums.geometry, std::max(jobs, positions))}}};
  Schedule schedule{
      .launches = {{.kernel = kernel,
                    .blocks = static_cast<u32>(std::min<i64>(jobs, most_looping_blocks)),
                    .threads = general_threads,
                    .shared_bytes = general_threads / 32 * sizeof(double),
                    .parameters = bytes_of(GeneralGradient{.sums = sums, .positions = positions}),
                    .pointers = {input_slot, output_slot, weight_slot, bias_slot, workspace_slot}}},
      .estimate_us = issue_us(
          instructions * static_cast<double>(results) * static_cast<double>(positions + general_threads), gpu)};
  add_regions(problem, schedule.launches.front());
  add_up_parts(sums, dtype, schedule, weight_slot, bias_slot);
  return schedule;
}

}  // namespace

Verdict plan_general(const Depthwise& problem, const Request& request) {
  Schedule schedule = problem.pass == Pass::grad_weight ? schedule_weight_gradient(problem, request)
                                                        : schedule_filter(problem, {}, *request.gpu);
  // With few taps, on a card with slow memory, the bytes take as long as the instructions.
  schedule.estimate_us = std::hypot(schedule.estimate_us, work_of(problem).bytes / request.gpu->bytes_per_us);
  return std::vector{schedule};
}

Schedule schedule_border(const Depthwise& problem, const Gpu& gpu) {
  const Geometry forward = geometry_of(problem);
  const bool folds = problem.pass == Pass::grad_input;
  GeneralFilter parameters{.folded = folds ? forward.axes[2].outside : Outside::zeros};
  for (int index = 0; index < 3; ++index) {
    const Axis& axis = forward.axes[index];
    parameters.before[index] = axis.pad;
    parameters.after[index] = overhang_of(axis);
    const Range inner = folds ? inputs_without_copies(axis)
                              : Range{outputs_inside(axis, 0).begin, outputs_inside(axis, axis.taps - 1).end};
    parameters.skipped[index] = {.first = inner.begin, .size = std::max<i64>(inner.end - inner.begin, 0)};
  }
  return schedule_filter(problem, parameters, gpu);
}

}  // namespace chanwise::depthwise
