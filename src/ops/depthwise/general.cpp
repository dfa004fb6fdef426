#include <algorithm>
#include <cstdlib>
#include <limits>

#include "device/arithmetic.h"
#include "ops/depthwise/algorithms.h"
#include "ops/depthwise/general_parameters.h"
#include "ops/depthwise/partial_sums.h"

namespace chanwise::depthwise {
namespace {

// Both kernels loop, so a grid need be no larger than this.
constexpr i64 most_blocks = 1 << 24;

// Whether a coordinate of this geometry, or `count`, overflows an int.
bool needs_wide_indices(const Geometry& geometry, i64 count) {
  i64 largest = std::max(count, geometry.channels * geometry.multiplier);
  for (const Axis& axis : geometry.axes) {
    largest = std::max(
        {largest, axis.input, axis.spread, axis.output * axis.stride + std::abs(axis.pad) + axis.taps * axis.dilation});
  }
  return largest > std::numeric_limits<int>::max();
}

Kernel kernel_for(std::string_view entry, DType dtype, bool wide_indices) {
  return {.file = "ops/depthwise/general.cu",
          .entry = entry,
          .constants = {{"Element", dtype}, {"WIDE_INDICES", wide_indices}}};
}

// Index arithmetic bounds these kernels, at this many instructions for each product, in the padding or not.
double estimate_us(const Gpu& gpu, double products, double instructions_each) {
  constexpr double lanes_per_cycle = 128;
  constexpr double launch_us = 4;
  return launch_us + products * instructions_each / (lanes_per_cycle * gpu.multiprocessors * gpu.cycles_per_us);
}

Schedule schedule_filter(const Depthwise& problem, const Gpu& gpu) {
  const auto [geometry, pointers] = filtering_of(problem);
  const Dims& written = (problem.pass == Pass::forward ? problem.output : problem.input).sizes;
  const GeneralFilter parameters{.geometry = geometry,
                                 .output_channels = written[1],
                                 .outputs = element_count(written),
                                 .channels_last = geometry.output.channel == 1,
                                 .has_bias = problem.bias.has_value()};
  const i64 taps = geometry.summands * geometry.axes[0].taps * geometry.axes[1].taps * geometry.axes[2].taps;
  return {
      .launches = {{.kernel = kernel_for("general_filter", problem.input.dtype,
                                         needs_wide_indices(geometry, parameters.outputs)),
                    .blocks = static_cast<u32>(std::min(ceil_div(parameters.outputs, general_threads), most_blocks)),
                    .threads = general_threads,
                    .parameters = bytes_of(parameters),
                    .pointers = pointers}},
      .estimate_us = estimate_us(gpu, static_cast<double>(parameters.outputs) * static_cast<double>(taps + 6), 40)};
}

Schedule schedule_weight_gradient(const Depthwise& problem, const Request& request) {
  const Gpu& gpu = *request.gpu;
  const DType dtype = problem.input.dtype;
  PartialSums sums = partial_sums_of(problem, geometry_of(problem));
  const i64 results = sums.filters * sums.results;
  if (results == 0) return {};
  const i64 positions = element_count(problem.output.sizes) / sums.filters;
  // Enough parts to fill the card, if that leaves each thread a few terms.
  const i64 wanted = std::min(ceil_div(i64{16} * gpu.multiprocessors, results), positions / (8 * i64{general_threads}));
  sums.parts = static_cast<int>(std::clamp<i64>(wanted, 1, most_parts(sums, dtype, request)));

  const i64 jobs = results * sums.parts;
  Schedule schedule{.launches = {{.kernel = kernel_for("general_weight_gradient", dtype,
                                                       needs_wide_indices(sums.geometry, std::max(jobs, positions))),
                                  .blocks = static_cast<u32>(std::min(jobs, most_blocks)),
                                  .threads = general_threads,
                                  .shared_bytes = general_threads / 32 * sizeof(double),
                                  .parameters = bytes_of(GeneralGradient{.sums = sums, .positions = positions}),
                                  .pointers = {input_slot, output_slot, weight_slot, bias_slot, workspace_slot}}},
                    .estimate_us = estimate_us(
                        gpu, static_cast<double>(results) * static_cast<double>(positions + general_threads), 200)};
  add_up_parts(sums, dtype, schedule);
  return schedule;
}

}  // namespace

Verdict plan_general(const Depthwise& problem, const Request& request) {
  return std::vector{problem.pass == Pass::grad_weight ? schedule_weight_gradient(problem, request)
                                                       : schedule_filter(problem, *request.gpu)};
}

}  // namespace chanwise::depthwise
