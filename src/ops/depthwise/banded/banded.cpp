// Which problems the tensor-core kernels take, and along which axis their band lies.
#include <numeric>
#include <optional>
#include <utility>

#include "device/amd/twins.h"
#include "ops/depthwise/algorithms.h"
#include "ops/depthwise/banded/tiling.h"
#include "ops/depthwise/quantization.h"
#include "ops/shared/matrix_kernels.h"

namespace chanwise::depthwise {
namespace {

constexpr int largest_stride = 4;
constexpr int largest_dilation = 16;
constexpr int largest_multiplier = 8;
constexpr int largest_span = 1024;
// Coordinates times a stride, and block and tile counts, must fit in an int.
constexpr i64 largest_extent = 1 << 24;
constexpr i64 most_rows = i64{1} << 30;

std::optional<Refusal> refusal_of(const Depthwise& problem, const Geometry& geometry, const Gpu& gpu) {
  if (!multiplies_matrices_of(problem.weight.dtype, gpu)) return lacks_matrix_products(gpu);
  if (geometry.multiplier > largest_multiplier) return Refusal{Reason::multiplier, "needs multiplier <= 8"};
  if (element_count(problem.input.sizes) == 0) return Refusal{Reason::size, "needs a non-empty input"};
  for (const Axis& axis : geometry.axes) {
    if (axis.stride > largest_stride || axis.dilation > largest_dilation || axis.taps * axis.dilation > largest_span) {
      return Refusal{Reason::window, "needs stride <= 4, dilation <= 16 and taps x dilation <= 1024"};
    }
    if (std::max({axis.input, axis.output, axis.pad, geometry.images, geometry.channels}) > largest_extent) {
      return Refusal{Reason::size, "needs every extent <= 2^24"};
    }
  }
  const auto blocks_across = [](const Axis& axis) {
    return static_cast<double>(ceil_div(std::max(axis.input, axis.output), block_columns));
  };
  if (static_cast<double>(geometry.images * problem.weight.sizes[0]) *
          static_cast<double>(std::max(geometry.axes[0].input, geometry.axes[0].output)) *
          blocks_across(geometry.axes[1]) * blocks_across(geometry.axes[2]) >
      most_rows) {
    return Refusal{Reason::size, "needs at most 2^30 patches of 8x8 pixels"};
  }
  return std::nullopt;
}

Pace pace_of(const Axis& axis) {
  return {static_cast<int>(axis.stride), static_cast<int>(axis.dilation), static_cast<int>(axis.spread)};
}

// Input block 0 lies `pad` columns into the window of output block 0. Diagonals that the image is too narrow for are
// dropped only if it is tiny or they are most of the band, since each band is a kernel of its own.
Band band_of(const Axis& axis, int width) {
  const Pace pace = pace_of(axis);
  const auto pad = static_cast<int>(axis.pad);
  const int last_tap = (static_cast<int>(axis.taps) - 1) * pace.dilation;
  const auto last_block = [](i64 size) { return static_cast<int>(size - 1) / block_columns; };
  const Band band{.pace = pace,
                  .first = ceil_div(-pad - (width - 1) * pace.spread, block_columns),
                  .last = floor_div(last_tap - pad + (block_columns - 1) * pace.stride, block_columns),
                  .width = width};
  Band used = band;
  used.first = std::min(std::max(band.first, band.diagonal(0, last_block(axis.output))), band.last);
  used.last = std::max(std::min(band.last, band.diagonal(static_cast<int>(axis.input - 1) / width, 0)), used.first);
  const bool tiny = last_block(std::min(axis.input, axis.output)) < 2;
  return tiny || 2 * (used.last - used.first) < band.last - band.first ? used : band;
}

// Makes the batch a spatial axis with a filter of one tap.
void move_batch_to(Geometry& geometry, int axis) {
  geometry.axes[axis] = {.input = geometry.images, .output = geometry.images};
  geometry.images = 1;
  for (Strides* strides : all_strides(geometry)) strides->spatial[axis] = std::exchange(strides->image, 0);
}

// Takes a signal whose batch is on the first axis.
Geometry folded(Geometry geometry) {
  const Axis signal = geometry.axes[2];
  const i64 rows_before = ceil_div(signal.pad, fold_columns);
  geometry.axes[1] = {.input = ceil_div(signal.input, fold_columns),
                      .output = ceil_div(signal.output, fold_columns),
                      .taps = rows_before + ceil_div(signal.taps - 1 - signal.pad, fold_columns) + 1,
                      .pad = rows_before};
  geometry.axes[2] = {
      .input = fold_columns, .output = fold_columns, .taps = 2 * fold_columns - 1, .pad = fold_columns - 1};
  for (Strides* strides : all_strides(geometry)) strides->spatial[1] = fold_columns * strides->spatial[2];
  geometry.first_tap += fold_origin(signal, geometry.axes[1]) * geometry.weight.spatial[2];
  return geometry;
}

Oriented oriented(const Depthwise& problem, const Request& request, Orientation orientation) {
  auto [unfolded, pointers] =
      problem.pass == Pass::grad_weight ? Filtering{geometry_of(problem)} : filtering_of(problem);
  if (orientation == Orientation::transposed) swap_rows_and_columns(unfolded);
  const bool folds = orientation == Orientation::folded;
  const std::size_t rank = problem.input.sizes.size() - 2;
  if (rank < 3) move_batch_to(unfolded, rank == 2 || folds ? 0 : 1);

  const Geometry geometry = folds ? folded(unfolded) : unfolded;
  Oriented seen{.problem = problem,
                .request = request,
                .geometry = geometry,
                .unfolded = unfolded,
                .pointers = pointers,
                .orientation = orientation,
                .volumes = rank == 3,
                .bytes = work_of(problem).bytes,
                .slices = pace_of(geometry.axes[0]),
                .rows = pace_of(geometry.axes[1]),
                .band = band_of(geometry.axes[2], is_quantized(problem) ? 2 * block_columns : block_columns)};
  const bool backward = problem.pass == Pass::grad_input;
  seen.input = seen.tensor(&Axis::input, geometry.input, backward ? problem.output : problem.input);
  seen.output = seen.tensor(&Axis::output, geometry.output, backward ? problem.input : problem.output);
  // Classes of alignment are few if the convolution's output is taken to be no better aligned than its input implies.
  const TiledTensor& x = backward ? seen.output : seen.input;
  TiledTensor& y = backward ? seen.input : seen.output;
  if (x.innermost() == column_axis && y.innermost() == column_axis) {
    const int grain = std::gcd(x.grain, x.extent[column_axis]);
    y.grain = std::gcd(y.grain, grain / std::gcd(grain, seen.band.pace.stride * seen.band.pace.spread));
  }
  return seen;
}

// Counting half a block of the padding as input can save the band a diagonal: 7 or 9 taps then span two blocks, not
// three. It costs a tile one more block of shared memory, and its copy the widest packets.
std::optional<Oriented> with_margin(Oriented seen) {
  constexpr int most_diagonals = 5;  // of which one is worth that
  const int diagonals = seen.band.last - seen.band.first + 1;
  Axis& width = seen.geometry.axes[2];
  if (seen.orientation == Orientation::folded || diagonals > most_diagonals || width.stride * width.spread > 1)
    return std::nullopt;
  seen.margin = block_columns / 2;
  width.input += seen.margin;
  width.pad -= seen.margin;
  seen.input.extent[column_axis] += seen.margin;
  seen.band = band_of(width, seen.band.width);
  return seen.band.last - seen.band.first + 1 < diagonals ? std::optional(seen) : std::nullopt;
}

// A block of the pipeline has a multiprocessor to itself, and needs room there for several tiles. Up to 5x5 taps, a job
// has too few products for its other instructions.
bool can_pipeline(const Depthwise& problem, const Gpu& gpu) {
  return gpu.shared_bytes_per_multiprocessor >= 160 << 10 &&
         element_count(problem.weight.sizes) > 25 * problem.weight.sizes[0] * problem.weight.sizes[1];
}

// The pipeline's few copying warps keep up with channels that are innermost only under a large filter. It takes longer
// to start than the plain kernel, and skips padding only where its pieces are whole slices. With a stride, too few of
// its jobs fit in shared memory.
bool suits_pipeline(const Oriented& seen) {
  constexpr int least_turned_taps = 15 * 15;
  constexpr double least_us = 2.5;  // of traffic
  const Gpu& gpu = *seen.request.gpu;
  if (!can_pipeline(seen.problem, gpu)) return false;
  if (seen.has_channels_innermost() && seen.height().taps * seen.width().taps < least_turned_taps) return false;
  if (seen.stages.any()) return true;  // which the plain kernel lacks
  return seen.bytes >= least_us * gpu.bytes_per_us && seen.output.extent[slice_axis] >= pieces &&
         seen.rows.stride == 1 && seen.orientation != Orientation::folded && seen.terms() == 1;
}

// Smaller filters have banded_last.
bool suits_planes(const Oriented& seen) { return !seen.stages.any() && seen.height().taps * seen.width().taps > 7 * 8; }

// Its blocks are slow to start, and a job takes 64 pieces of one channel. A small or a narrow filter leaves its
// products mostly zeros.
bool suits_warpgroups(const Oriented& seen) {
  constexpr double least_us = 1.2;                // of writing the output, once for each row of the input
  constexpr i64 least_outputs = i64{64} * 8 * 8;  // of a channel
  const Axis &height = seen.height(), &width = seen.width();
  const i64 outputs = seen.output.extent[slice_axis] * height.output * width.output;
  const double bytes =
      static_cast<double>(outputs * seen.output.extent[channel_axis]) * seen.output.element_bytes() * seen.rows.stride;
  return !seen.stages.any() && seen.orientation == Orientation::upright && outputs > least_outputs &&
         bytes >= least_us * seen.request.gpu->bytes_per_us && std::min(height.taps, width.taps) >= 7 &&
         seen.terms() * height.taps * width.taps > i64{9} * 9;
}

void offer_bands(const Oriented& plain, Shortlist& shortlist, void (*offer)(const Oriented&, Shortlist&)) {
  const std::optional<Oriented> moved = with_margin(plain);
  if (moved) offer(*moved, shortlist);
  // Each band has kernels of its own, so both are tried only where the plain one fits the rows exactly.
  if (!moved || plain.width().input % block_columns == 0 || shortlist.empty()) offer(plain, shortlist);
}

void offer_schedules(const Oriented& seen, Shortlist& shortlist) {
  if (seen.problem.pass == Pass::grad_weight) return offer_gradient_schedules(seen, shortlist);
  const std::size_t before = shortlist.offers();
  if (suits_planes(seen)) planes::offer_schedules(seen, shortlist);
  if (shortlist.offers() > before) return;
  if (suits_warpgroups(seen)) warpgroup::offer_schedules(seen, shortlist);
  const bool has_warpgroups = shortlist.offers() > before;
  const bool pipelines = suits_pipeline(seen);
  if (pipelines) offer_bands(seen, shortlist, pipeline::offer_schedules);
  if (seen.stages.any() || has_warpgroups || (pipelines && !shortlist.empty())) return;
  offer_bands(seen, shortlist, offer_filter_schedules);
}

Verdict plan(const Depthwise& problem, Request request, const Stages& stages = {}) {
  const Geometry geometry = geometry_of(problem);
  if (const auto refusal = refusal_of(problem, geometry, *request.gpu)) return *refusal;

  Gpu gpu = for_matrix_kernels(*request.gpu);
  if (gpu.is_amd()) gpu.shared_bytes_per_block -= twinned_barrier_bytes;
  request.gpu = &gpu;
  Shortlist shortlist(request);
  const auto offer = [&](Orientation orientation) {
    Oriented seen = oriented(problem, request, orientation);
    seen.stages = stages;
    offer_schedules(seen, shortlist);
  };
  // A filter row costs whole blocks however few taps it has, so a tall filter may be cheaper on its side, and one that
  // is taller by a block's width nearly always is. A weight gradient only follows the way that its operands lie.
  const Axis& height = geometry.axes[1];
  const Axis& width = geometry.axes[2];
  const bool sums = problem.pass == Pass::grad_weight;
  const bool lies_on_side = height.input > 1 && (width.input == 1 || geometry.input.spatial[1] == 1);
  if (sums ? lies_on_side : height.taps > width.taps) offer(Orientation::transposed);
  if (sums || height.taps < block_columns * width.taps || shortlist.empty()) offer(Orientation::upright);
  if (problem.input.sizes.size() == 3 && width.stride == 1 && width.dilation == 1) offer(Orientation::folded);

  std::vector<Schedule> schedules = shortlist.take();
  if (schedules.empty()) return Refusal{Reason::size, "has no tile that fits this filter"};
  for (Schedule& schedule : schedules) {
    schedule.fast = true;
    if (gpu.is_amd()) add_twin_lanes(schedule.launches.front().kernel);
  }
  return schedules;
}

}  // namespace

Verdict plan_banded(const Depthwise& problem, const Request& request) {
  if (size_of(problem.weight.dtype) > 2) return Refusal{Reason::dtype, "needs float16, bfloat16 or int8"};
  return plan(problem, request);
}

std::vector<StagedSchedule> plan_banded_stages(const Depthwise& problem, const Stages& stages, const Request& request) {
  if (size_of(problem.weight.dtype) != 2 || problem.pass == Pass::backward || stages.mean_gradient ||
      stages.gate_before || stages.gate)
    return {};
  const bool filters = problem.pass != Pass::grad_weight;
  if (filters && (!can_pipeline(problem, *request.gpu) || request.batch_invariant)) return {};
  Verdict verdict = plan(problem, request, stages);
  std::vector<StagedSchedule> staged;
  if (auto* schedules = std::get_if<std::vector<Schedule>>(&verdict)) {
    for (Schedule& schedule : *schedules) {
      const int parts = filters && stages.sums ? pipeline::parts_summed_by(schedule) : 0;
      staged.push_back({std::move(schedule), parts});
    }
  }
  return staged;
}

Verdict plan_banded_split(const Depthwise& problem, const Request& request) {
  if (problem.input.dtype != DType::float32) return Refusal{Reason::dtype, "needs float32"};
  return plan(problem, request);
}

}  // namespace chanwise::depthwise
