// The planner of the kernels for groups of few channels, which would leave most of a matrix product's tile empty.
#include <algorithm>
#include <bit>
#include <numeric>
#include <optional>

#include "ops/dense_conv/algorithms.h"
#include "ops/dense_conv/narrow/narrow_parameters.h"
#include "ops/shared/cost.h"
#include "ops/shared/partial_sums.h"

namespace chanwise::dense_conv {
namespace few_channels {
namespace {

// A thread adds its terms one after another, so their number bounds the rounding error.
constexpr i64 most_terms = 4096;

std::optional<Refusal> refusal_of(const DenseConv& problem, const Geometry& geometry) {
  if (problem.input.dtype == DType::float64) return Refusal{Reason::dtype, "needs float16, bfloat16 or float32"};
  if (element_count(problem.input.sizes) == 0 || element_count(problem.weight.sizes) == 0) {
    return Refusal{Reason::size, "needs a non-empty input and weight"};
  }
  const auto& [down, across] = geometry.axes;
  const i64 summed = problem.pass == Pass::grad_input ? geometry.outputs : geometry.inputs;
  if (std::min(geometry.inputs, geometry.outputs) > 32 || summed * down.taps * across.taps > most_terms) {
    return Refusal{Reason::size, "needs at most 32 inputs or outputs in a group, and 4096 terms in a result"};
  }
  const auto reach = [](const Axis& axis) { return std::max(axis.stride, axis.input) + axis.pad + axis.taps; };
  if (std::max<i64>({element_count(problem.input.sizes), element_count(problem.output.sizes), reach(down),
                     reach(across), (down.output - 1) * down.stride, (across.output - 1) * across.stride,
                     64 * element_count(problem.weight.sizes)}) > 1 << 30) {
    return Refusal{Reason::size, "needs at most 2^30 elements in an image operand, and 2^24 in the weight"};
  }
  const View dense = View::dense(problem.weight.dtype, problem.weight.sizes);
  if (problem.pass == Pass::grad_weight && !lie_alike(problem.weight, dense)) {
    return Refusal{Reason::form, "needs a contiguous weight gradient"};
  }
  return std::nullopt;
}

int block_of(i64 channels) {
  int block = 8;
  while (channels % block != 0) --block;
  return block;
}

// What is compiled in.
struct Tile {
  int inputs;
  int outputs;
  int images;
  int near_units;
  int input_grain;
  int output_grain;
  int weight_grain;
};

Division division_of(const DenseConv& problem, const Geometry& geometry, const Tile& tile) {
  const auto divisor = [](i64 value) { return Divisor::of(static_cast<int>(value)); };
  Division division{.geometry = geometry,
                    .input_blocks = divisor(problem.pass == Pass::forward ? 1 : geometry.inputs / tile.inputs),
                    .output_blocks = divisor(problem.pass == Pass::grad_input ? 1 : geometry.outputs / tile.outputs),
                    .places = static_cast<int>(ceil_div(geometry.images, tile.images))};
  division.units = static_cast<int>(geometry.groups) * division.input_blocks.value * division.output_blocks.value;
  for (int index = 0; index < 2; ++index) {
    const Axis& axis = geometry.axes[index];
    division.tile_lengths[index] = divisor(geometry.tile_length(index));
    division.strides[index] = divisor(axis.stride);
    division.pixels[index] = problem.pass == Pass::grad_weight
                                 ? division.tile_lengths[index]
                                 : divisor(problem.pass == Pass::forward ? axis.output : axis.input);
    division.places *= division.pixels[index].value;
  }
  return division;
}

// Of one visit of a warp to a tap and a block of the summed channels.
Demand visit_of(const DenseConv& problem, const Tile& tile, bool channels_last) {
  const double inputs = problem.pass == Pass::grad_input ? 0 : tile.images * tile.inputs;
  const double outputs = problem.pass == Pass::forward ? 0 : tile.images * tile.outputs;
  const double taps = problem.pass == Pass::grad_weight ? 0 : tile.inputs * tile.outputs;
  const double image_loads = inputs / tile.input_grain + outputs / tile.output_grain;
  const double tap_loads = taps / tile.weight_grain;
  const double widening = size_of(problem.input.dtype) == 2 ? inputs + outputs + taps : 0;
  return {.shared_passes = image_loads * (channels_last ? 8 : 2) + tap_loads * (tile.near_units + 1),
          .instructions = 50 + tile.images * tile.inputs * tile.outputs + 4 * (image_loads + tap_loads) + widening,
          .round_trips = 0.5};
}

}  // namespace
}  // namespace few_channels

Verdict plan_narrow(const DenseConv& problem, const Request& request) {
  using namespace few_channels;
  const Gpu& gpu = *request.gpu;
  const Geometry geometry = problem.geometry();
  if (const auto refusal = refusal_of(problem, geometry)) return *refusal;
  const bool sums_weights = problem.pass == Pass::grad_weight;
  const bool grad_input = problem.pass == Pass::grad_input;
  const bool channels_last = (grad_input ? geometry.output : geometry.input).spatial[1] != 1;
  Tile tile{.inputs = block_of(geometry.inputs),
            .outputs = block_of(geometry.outputs),
            .images = geometry.images >= 3 || request.batch_invariant ? 4 : 1};
  tile.input_grain = std::gcd(tile.inputs, grain_of(problem.input, channel_axis));
  tile.output_grain = std::gcd(tile.outputs, grain_of(problem.output, channel_axis));
  tile.weight_grain = sums_weights ? 1 : std::gcd(tile.outputs, grain_of(problem.weight, outputs_axis));
  Division division = division_of(problem, geometry, tile);
  // Each unit has taps of its own, and each pixel its own cache line.
  const auto fitting = static_cast<u32>(std::min(division.units, tile.inputs * tile.outputs < 16 ? 16 : 4));
  tile.near_units = channels_last ? static_cast<int>(std::bit_floor(fitting)) : 1;
  division.unit_sets = Divisor::of(ceil_div(division.units, tile.near_units));

  const i64 taps = geometry.axes[0].taps * geometry.axes[1].taps;
  const i64 rounds = ceil_div(division.places, 32 / tile.near_units);
  i64 warps = division.unit_sets.value * rounds;
  auto visits =
      static_cast<double>(taps * (grad_input ? geometry.outputs / tile.outputs : geometry.inputs / tile.inputs));
  if (grad_input) visits /= static_cast<double>(std::min(geometry.axes[0].stride, geometry.axes[0].taps));
  if (sums_weights) {
    const i64 results = element_count(problem.weight.sizes);
    division.sums = {.filters = 1, .taps = results, .results = results, .dense = true};
    warps = division.unit_sets.value * taps * geometry.tiles[0] * geometry.tiles[1];
    // Enough to fill the card, if that leaves a warp more work than to add up its lanes.
    const i64 wanted = std::max(std::min(ceil_div(i64{32} * gpu.multiprocessors, warps), rounds / 4),
                                ceil_div(rounds * tile.images, most_terms));
    division.sums.parts = static_cast<int>(std::min<i64>(wanted, most_parts(division.sums, DType::float32, request)));
    warps *= division.sums.parts;
    division.warps = static_cast<int>(warps);
    visits = static_cast<double>(ceil_div(rounds, division.sums.parts)) + 3;
  }

  constexpr int block_warps = block_threads / 32;
  Kernel kernel = sums_weights ? Kernel{"ops/dense_conv/narrow/gradient.cu", "narrow_gradient"}
                               : Kernel{"ops/dense_conv/narrow/filter.cu", "narrow_filter"};
  kernel.add({{"Element", problem.input.dtype},
              {"GRAD_INPUT", grad_input},
              {"INPUTS", tile.inputs},
              {"OUTPUTS", tile.outputs},
              {"IMAGES", tile.images},
              {"NEAR_UNITS", tile.near_units},
              {"INPUT_GRAIN", tile.input_grain},
              {"OUTPUT_GRAIN", tile.output_grain},
              {"WEIGHT_GRAIN", tile.weight_grain}});
  const Launch launch{.kernel = kernel,
                      .blocks = static_cast<u32>(ceil_div(warps, block_warps)),
                      .threads = block_threads,
                      .parameters = bytes_of(division),
                      .pointers = sums_weights ? std::vector{input_slot, weight_slot, output_slot, workspace_slot}
                                  : grad_input ? std::vector{output_slot, weight_slot, input_slot}
                                               : std::vector{input_slot, weight_slot, output_slot}};
  Grid grid{.blocks = static_cast<double>(launch.blocks),
            .threads = block_threads,
            .resident_threads = resident_threads(128),
            .bytes = problem.work().bytes,
            .computing = visit_of(problem, tile, channels_last) * (visits * block_warps),
            .busy_warps = block_warps};
  grid.computing.round_trips /= block_warps;
  Schedule schedule{.launches = {launch},
                    .estimate_us = estimate_us(grid, gpu) + adding_us(division.sums.parts, division.sums.results, gpu),
                    .fast = true};
  add_up_parts(division.sums, problem.input.dtype, schedule, weight_slot, weight_slot);
  return std::vector{schedule};
}

}  // namespace chanwise::dense_conv
