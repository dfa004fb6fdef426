// Which problems the kernels of this folder take, and how they lay out and cut the sheet.
#include <algorithm>
#include <cmath>
#include <optional>
#include <utility>

#include "ops/depthwise/algorithms.h"
#include "ops/depthwise/banded/tiling.h"
#include "ops/depthwise/banded_last/march_parameters.h"
#include "ops/depthwise/epilogue.h"
#include "ops/shared/cost.h"
#include "ops/shared/partial_sums.h"

namespace chanwise::depthwise {
namespace last {
namespace {

constexpr int most_row_taps = 7;  // for the registers
// Tensor cores truncate as they add, so a weight gradient's sums stay this short.
constexpr int longest_band = 512;
constexpr double largest_count = 1 << 28;  // of blocks, and of the sheet's rows or columns

bool moves_in_packets(const View& view, const Strides& strides) {
  const i64 offsets = strides.image | strides.spatial[1] | strides.spatial[2] | view.sizes[1] | view.alignment / 2;
  return strides.channel == 1 && offsets % packet_channels == 0;
}

// Each image's windows then meet only its own rows and zeros.
i64 image_rows_of(const Axis& height) {
  return std::max(
      {height.output, height.output + height.taps - 1 - std::max<i64>(height.pad, 0), height.pad + height.input});
}

std::optional<Refusal> refusal_of(const Depthwise& problem, const Gpu& gpu) {
  const Geometry geometry = geometry_of(problem);
  const auto& [depth, height, width] = geometry.axes;
  if (size_of(problem.input.dtype) != 2) return Refusal{Reason::dtype, "needs float16 or bfloat16"};
  if (gpu.architecture < 80) return Refusal{Reason::architecture, "needs sm_80"};
  if (problem.input.sizes.size() != 4) return Refusal{Reason::rank, "needs two spatial axes"};
  if (geometry.multiplier * geometry.summands != 1) return Refusal{Reason::multiplier, "needs multiplier 1"};
  if (height.taps > most_row_taps || width.taps > piece_columns ||
      std::max({height.stride, height.dilation, width.stride, width.dilation}) > 1)
    return Refusal{Reason::window, "needs at most 7x8 taps, and no stride or dilation"};
  if (has_full_bias(problem) || problem.epilogue.derivative)
    return Refusal{Reason::form, "takes no full bias or derivative"};
  if (element_count(problem.input.sizes) == 0 || !moves_in_packets(problem.input, geometry.input) ||
      !moves_in_packets(problem.output, geometry.output) ||
      (problem.residual && !moves_in_packets(*problem.residual, geometry.residual)))
    return Refusal{Reason::form, "needs the channels innermost, in aligned groups of 8"};
  const auto reach = [](const Axis& axis) {
    return static_cast<double>(axis.input + axis.output + std::abs(axis.pad) + 16);
  };
  const auto images = static_cast<double>(geometry.images);
  const auto groups = static_cast<double>(ceil_div(geometry.channels, block_channels));
  if (images * std::max({reach(height), reach(width), groups * reach(height) * reach(width) / 64}) > largest_count)
    return Refusal{Reason::size, "needs a smaller batch"};
  return std::nullopt;
}

// With so many images side by side.
March sheet_of(const Depthwise& problem, const Geometry& geometry, int across) {
  const Axis& height = geometry.axes[1];
  const auto image_rows = static_cast<int>(image_rows_of(height));
  const int image_pieces = ceil_div(static_cast<int>(geometry.axes[2].output), piece_columns);
  return {
      .sums = partial_sums_of(problem, geometry),
      .across = across,
      .image_rows = Divisor::of(image_rows),
      .output_pieces = Divisor::of(image_pieces),
      .input_pieces = Divisor::of(image_pieces + 1),
      .channel_groups = Divisor::of(ceil_div(static_cast<int>(geometry.channels), block_channels)),
      .piece_groups = Divisor::of(ceil_div(across * image_pieces, pieces)),
      .rows = (ceil_div(static_cast<int>(geometry.images), across) - 1) * image_rows + static_cast<int>(height.output),
      .input_row_pieces = pieces + 1 + ceil_div(pieces - 1, image_pieces),
      .has_bias = problem.bias.has_value()};
}

// Beside a row of the input, a step needs one of the output's gradient, or of the residual.
int staged_pieces(const Depthwise& problem, const March& march) {
  return march.input_row_pieces + (problem.pass == Pass::grad_weight || problem.residual ? pieces : 0);
}

// A block has a multiprocessor to itself, and takes its steps one after another.
double estimate_of(const Depthwise& problem, const March& march, double blocks, const Gpu& gpu) {
  const CostWeights weights(gpu);
  const auto taps = static_cast<double>(march.sums.geometry.axes[1].taps);
  const double fixed =
      problem.pass == Pass::grad_weight ? weights["banded_last.gradient_setup"] : weights["banded_last.setup"];
  const double step = weights["banded_last.step"] + weights["banded_last.tap_products"] * product_cycles(gpu) * taps +
                      weights["banded_last.piece"] * (march.input_row_pieces + (problem.residual ? pieces / 2 : 0));
  const double waves = std::ceil(blocks / gpu.multiprocessors);
  const double marching = waves * (fixed + (march.band + taps - 1) * step) / gpu.cycles_per_us;
  const double memory = work_of(problem).bytes *
                        (weights["banded_last.traffic"] + weights["banded_last.reread"] * (taps - 1) / march.band) /
                        gpu.bytes_per_us;
  return launch_us + std::max(marching, memory) + weights["banded_last.exposed"] * std::min(marching, memory);
}

int shared_bytes_of(const Depthwise& problem, const March& march) {
  const auto taps = static_cast<int>(march.sums.geometry.axes[1].taps);
  const int ring_bytes = stages_in_ring * piece_bytes * staged_pieces(problem, march);
  return problem.pass == Pass::grad_weight ? std::max(ring_bytes, block_channels * (taps + 1) * products_bytes)
                                           : 2 * output_row_bytes + ring_bytes;
}

Schedule schedule_of(const Depthwise& problem, const March& march) {
  const bool sums_weights = problem.pass == Pass::grad_weight;
  Launch launch{
      .kernel = {.file = sums_weights ? "ops/depthwise/banded_last/gradient.cu" : "ops/depthwise/banded_last/filter.cu",
                 .entry = sums_weights ? "banded_last_gradient" : "banded_last_filter",
                 .constants = {{"Element", problem.input.dtype},
                               {"ROW_TAPS", static_cast<int>(march.sums.geometry.axes[1].taps)}}},
      .blocks = static_cast<u32>(march.sums.parts * march.channel_groups.value),
      .threads = 32 * warps,
      .shared_bytes = shared_bytes_of(problem, march),
      .parameters = bytes_of(march)};
  Schedule schedule{.label = "sheet" + number_word("across", march.across) + number_word("band", march.band),
                    .fast = true};
  if (sums_weights) {
    launch.pointers = {input_slot, output_slot, weight_slot, bias_slot, workspace_slot};
    schedule.launches = {launch};
    add_up_parts(march.sums, problem.input.dtype, schedule, weight_slot, bias_slot);
  } else {
    launch.pointers = filtering_of(problem).pointers;
    add_epilogue(problem, launch);
    launch.kernel.add({{"Result", problem.input.dtype}});
    schedule.launches = {launch};
  }
  return schedule;
}

// Bands that fill the card once, twice and so on, or as few as can be.
void offer_bands(const Depthwise& problem, March march, const Request& request, Shortlist& shortlist) {
  const Gpu& gpu = *request.gpu;
  if (shared_bytes_of(problem, march) > gpu.shared_bytes_per_block) return;
  const bool sums_weights = problem.pass == Pass::grad_weight;
  const i64 columns = i64{march.channel_groups.value} * march.piece_groups.value;
  for (const int waves : {0, 1, 2, 3, 4}) {
    const auto count = static_cast<int>(std::max<i64>(waves * gpu.multiprocessors / columns, 1));
    const int band = even_part(march.rows, std::min(ceil_div(march.rows, count), longest_band));
    const i64 parts = i64{march.piece_groups.value} * ceil_div(march.rows, band);
    if (std::exchange(march.band, band) == band) continue;
    if (sums_weights && parts > most_parts(march.sums, problem.input.dtype, request)) return;
    march.sums.parts = static_cast<int>(parts);
    shortlist.offer(estimate_of(problem, march, 1.0 * march.sums.parts * march.channel_groups.value, gpu) +
                        (sums_weights ? adding_us(parts, march.sums.filters * march.sums.results, gpu) : 0),
                    [&] { return schedule_of(problem, march); });
  }
}

}  // namespace
}  // namespace last

Verdict plan_banded_last(const Depthwise& problem, const Request& request) {
  using namespace last;
  if (const auto refusal = refusal_of(problem, *request.gpu)) return *refusal;
  const Geometry geometry = problem.pass == Pass::grad_weight ? geometry_of(problem) : filtering_of(problem).geometry;

  Shortlist shortlist(request);
  for (int across = 1; across <= std::min<i64>(geometry.images, 4 * last::pieces);
       across += across < last::pieces ? 1 : last::pieces)
    offer_bands(problem, sheet_of(problem, geometry, across), request, shortlist);
  std::vector<Schedule> schedules = shortlist.take();
  if (schedules.empty()) return Refusal{Reason::workspace, "needs more workspace or shared memory"};
  return schedules;
}

}  // namespace chanwise::depthwise
