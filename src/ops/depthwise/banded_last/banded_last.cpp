// Which problems the kernels of this folder take, and how they lay out and cut the sheet.
#include <algorithm>
#include <cmath>
#include <optional>
#include <ranges>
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

bool sums_weights(const Depthwise& problem) {
  return problem.pass == Pass::grad_weight || problem.pass == Pass::backward;
}

Form form_of(const Geometry& geometry) {
  const i64 rows = geometry.axes[1].taps, columns = geometry.axes[2].taps;
  return {.warp_channels = rows <= 7 && columns <= piece_columns ? 4 : 2,
          .reach = columns <= piece_columns + 1 ? 1 : 2};
}

// The copy engine takes positive strides of under 2^40 bytes.
bool fits_map(const View& view) {
  return std::ranges::all_of(std::views::iota(0, 4), [&](int axis) {
    return view.sizes[axis] == 1 || (view.strides[axis] > 0 && view.strides[axis] < i64{1} << 38);
  });
}

bool moves_in_boxes(const Depthwise& problem, const Gpu& gpu) {
  return gpu.architecture >= 90 && fits_map(problem.input) && fits_map(problem.output) &&
         (!problem.residual || fits_map(*problem.residual));
}

std::optional<Refusal> refusal_of(const Depthwise& problem, const Gpu& gpu) {
  const Geometry geometry = geometry_of(problem);
  const auto& [depth, height, width] = geometry.axes;
  if (size_of(problem.input.dtype) != 2) return Refusal{Reason::dtype, "needs float16 or bfloat16"};
  if (gpu.architecture < 80) return Refusal{Reason::architecture, "needs sm_80"};
  if (problem.input.sizes.size() != 4) return Refusal{Reason::rank, "needs two spatial axes"};
  if (geometry.multiplier * geometry.summands != 1) return Refusal{Reason::multiplier, "needs multiplier 1"};
  if (std::max(height.taps, width.taps) > most_taps ||
      std::max({height.stride, height.dilation, width.stride, width.dilation}) > 1)
    return Refusal{Reason::window, "needs at most 13x13 taps, and no stride or dilation"};
  const Form form = form_of(geometry);
  if (form.warp_channels < 4 && (sums_weights(problem) || !moves_in_boxes(problem, gpu)))
    return Refusal{Reason::window, "needs at most 7x8 taps for a weight gradient, or without the copy engine"};
  if (problem.pass == Pass::backward && !can_pair_gradients(problem))
    return Refusal{Reason::form, "joins the gradients only with even padding that keeps the sizes"};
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
  const auto groups = static_cast<double>(ceil_div(geometry.channels, form.block_channels()));
  if (images * std::max({reach(height), reach(width), groups * reach(height) * reach(width) / 64}) > largest_count)
    return Refusal{Reason::size, "needs a smaller batch"};
  return std::nullopt;
}

// With strips of so many pieces in each of their images.
March sheet_of(const Depthwise& problem, const Geometry& geometry, int output_pieces) {
  const Axis& height = geometry.axes[1];
  const auto images = static_cast<int>(geometry.images), image_rows = static_cast<int>(image_rows_of(height));
  const int image_strips = ceil_div(static_cast<int>(geometry.axes[2].output), output_pieces * piece_columns);
  // Two groups of images side by side give each block two strips.
  const int groups = image_strips % strips != 0 && images > 1 ? strips : 1;
  const int strip_images = even_part(ceil_div(images, groups), strip_pieces / output_pieces);
  const int across = groups * strip_images;
  const Form form = form_of(geometry);
  const int input_strip_bytes = form.strip_bytes(strip_images * (output_pieces + form.reach));
  return {.sums = partial_sums_of(problem, geometry),
          .across = across,
          .strip_images = strip_images,
          .output_pieces = Divisor::of(output_pieces),
          .input_pieces = Divisor::of(output_pieces + form.reach),
          .image_strips = Divisor::of(image_strips),
          .image_rows = Divisor::of(image_rows),
          .channel_groups = Divisor::of(ceil_div(static_cast<int>(geometry.channels), form.block_channels())),
          .strip_groups = Divisor::of(ceil_div(groups * image_strips, strips)),
          .rows = (ceil_div(images, across) - 1) * image_rows + static_cast<int>(height.output),
          .input_strip_bytes = input_strip_bytes,
          .stage_bytes = strips * (form.strip_bytes(strip_pieces) + input_strip_bytes),
          .has_bias = problem.bias.has_value()};
}

// How the rows pass through shared memory.
struct Ring {
  bool boxes;
  int stages;
  int lag;
};

Ring ring_of(const Depthwise& problem, const Gpu& gpu) {
  const bool boxes = moves_in_boxes(problem, gpu);
  return boxes && gpu.shared_bytes_per_block >= 200 << 10 ? Ring{true, 8, 2} : Ring{boxes, 4, 1};
}

TensorMap map_of(const March& march, int pointer, const Strides& strides, bool is_input) {
  const Geometry& geometry = march.sums.geometry;
  const Form form = form_of(geometry);
  const auto size = [&](const Axis& axis) { return static_cast<u32>(is_input ? axis.input : axis.output); };
  const auto bytes = [](i64 stride) { return std::max<i64>(2 * stride, TensorMap::grain); };
  const auto columns = static_cast<u32>((is_input ? march.input_pieces : march.output_pieces).value * piece_columns);
  return {.pointer = pointer,
          .swizzle = form.pixel_bytes(),
          .size = {static_cast<u32>(geometry.channels), size(geometry.axes[2]), size(geometry.axes[1]),
                   static_cast<u32>(geometry.images), 1},
          .box = {static_cast<u32>(form.block_channels()), columns, 1, static_cast<u32>(march.strip_images), 1},
          .stride_bytes = {0, bytes(strides.spatial[2]), bytes(strides.spatial[1]), bytes(strides.image), bytes(0)}};
}

// A block has a multiprocessor to itself, and takes its steps one after another.
double estimate_of(const Depthwise& problem, const March& march, const Ring& ring, double blocks, const Gpu& gpu) {
  const CostWeights weights(gpu);
  const auto taps = static_cast<double>(march.sums.geometry.axes[1].taps);
  const double fixed = sums_weights(problem) ? weights["banded_last.gradient_setup"] : weights["banded_last.setup"];
  const Form form = form_of(march.sums.geometry);
  const double products = form.warp_channels * (taps + (form.reach - 1) * std::ceil(taps / 4));
  const double step =
      weights["banded_last.step"] + weights["banded_last.product"] * product_cycles(gpu) * products +
      (ring.boxes ? weights["banded_last.box_piece"] : weights["banded_last.piece"]) *
          (strips * march.strip_images * march.input_pieces.value + (problem.residual ? pieces / 2 : 0));
  const double waves = std::ceil(blocks / gpu.multiprocessors);
  const double marching = waves * (fixed + (march.band + taps - 1) * step) / gpu.cycles_per_us;
  const double beside = march.image_strips.value > 1 ? 1.0 * form.reach / march.output_pieces.value : 0;
  const double memory = work_of(problem).bytes *
                        (weights["banded_last.traffic"] + weights["banded_last.reread"] * (taps - 1) / march.band +
                         weights["banded_last.halo"] * beside) /
                        gpu.bytes_per_us;
  const double power = weights["banded_last.overlap"];
  return launch_us + std::pow(std::pow(marching, power) + std::pow(memory, power), 1 / power);
}

int shared_bytes_of(const Depthwise& problem, const March& march, const Ring& ring) {
  const auto taps = static_cast<int>(march.sums.geometry.axes[1].taps);
  const int scratch_bytes =
      sums_weights(problem) ? form_of(march.sums.geometry).block_channels() * (taps + 1) * products_bytes : 0;
  return ring_offset + std::max(ring.stages * march.stage_bytes, scratch_bytes);
}

// `sheet` is the weight gradient's, if the problem has one.
Schedule schedule_of(const Depthwise& problem, const March& sheet, const Ring& ring) {
  const Geometry& geometry = sheet.sums.geometry;
  const Form form = form_of(geometry);
  Marches marches{.filter = sheet, .gradient = sheet};
  int maps = 0;
  const auto add_maps = [&](const March& march, int input, int output) {
    marches.maps[maps++] = map_of(march, input, march.sums.geometry.input, true);
    marches.maps[maps++] = map_of(march, output, march.sums.geometry.output, false);
  };
  Launch launch{.blocks = static_cast<u32>(sheet.sums.parts * sheet.channel_groups.value),
                .threads = 32 * warps,
                .shared_bytes = shared_bytes_of(problem, sheet, ring)};
  Slot weight_gradient = weight_slot;
  if (problem.pass == Pass::grad_weight) {
    launch.kernel = {.file = "ops/depthwise/banded_last/gradient.cu", .entry = "banded_last_gradient"};
    launch.pointers = {input_slot, output_slot, weight_slot, bias_slot, workspace_slot};
    add_maps(sheet, 0, 1);
  } else if (problem.pass == Pass::backward) {
    const Depthwise of_input = in_pass(problem, Pass::grad_input);
    launch.kernel = {.file = "ops/depthwise/banded_last/backward.cu", .entry = "banded_last_backward"};
    add_epilogue(of_input, launch);
    weight_gradient = weight_gradient_slot;
    launch.pointers = {input_slot,      weight_slot, output_slot,   input_gradient_slot,
                       weight_gradient, bias_slot,   workspace_slot};
    launch.blocks *= 2;
    marches.filter.sums.geometry = filtering_of(of_input).geometry;
    add_maps(marches.filter, 2, 3);
    add_maps(sheet, 0, 2);
  } else {
    launch.kernel = {.file = "ops/depthwise/banded_last/filter.cu", .entry = "banded_last_filter"};
    launch.pointers = filtering_of(problem).pointers;
    add_epilogue(problem, launch);
    add_maps(sheet, 0, 2);
    if (problem.residual) marches.maps[maps++] = map_of(sheet, 4, geometry.residual, false);
  }
  launch.kernel.add({{"Element", problem.input.dtype},
                     {"Result", problem.input.dtype},
                     {"ROW_TAPS", static_cast<int>(geometry.axes[1].taps)},
                     {"WARP_CHANNELS", form.warp_channels},
                     {"REACH", form.reach},
                     {"STAGES", ring.stages},
                     {"LAG", ring.lag},
                     {"tensor_maps", ring.boxes ? maps : 0}});
  launch.parameters = bytes_of(marches);
  Schedule schedule{
      .label = "sheet" + number_word("pieces", sheet.output_pieces.value) + number_word("band", sheet.band),
      .launches = {std::move(launch)},
      .fast = true};
  if (sums_weights(problem)) add_up_parts(sheet.sums, problem.input.dtype, schedule, weight_gradient, bias_slot);
  return schedule;
}

// Bands that fill the card once, twice and so on, or as few as can be.
void offer_bands(const Depthwise& problem, const March& sheet, const Ring& ring, const Request& request,
                 Shortlist& shortlist) {
  const Gpu& gpu = *request.gpu;
  March march = sheet;
  if (shared_bytes_of(problem, march, ring) > gpu.shared_bytes_per_block) return;
  const int part_blocks = march.channel_groups.value * (problem.pass == Pass::backward ? 2 : 1);
  const i64 columns = i64{part_blocks} * march.strip_groups.value;
  for (const int waves : {0, 1, 2, 3, 4}) {
    const auto count = static_cast<int>(std::max<i64>(waves * gpu.multiprocessors / columns, 1));
    const int band = even_part(march.rows, std::min(ceil_div(march.rows, count), longest_band));
    const i64 parts = i64{march.strip_groups.value} * ceil_div(march.rows, band);
    if (std::exchange(march.band, band) == band) continue;
    if (sums_weights(problem) && parts > most_parts(march.sums, problem.input.dtype, request)) return;
    march.sums.parts = static_cast<int>(parts);
    shortlist.offer(estimate_of(problem, march, ring, 1.0 * march.sums.parts * part_blocks, gpu) +
                        (sums_weights(problem) ? adding_us(parts, march.sums.filters * march.sums.results, gpu) : 0),
                    [&] { return schedule_of(problem, march, ring); });
  }
}

}  // namespace
}  // namespace last

bool can_pair_gradients(const Depthwise& problem) {
  if (problem.transposed || problem.padding_mode != PaddingMode::zeros || problem.regions) return false;
  if (problem.input.sizes.size() != 4 || problem.input.sizes != problem.output.sizes) return false;
  const Geometry geometry = geometry_of(problem);
  const auto is_even = [](const Axis& axis) {
    return 2 * axis.pad + 1 == axis.taps && axis.stride * axis.dilation == 1;
  };
  return size_of(problem.input.dtype) == 2 && std::ranges::all_of(geometry.axes, is_even) &&
         last::form_of(geometry).warp_channels == 4 && last::moves_in_packets(problem.input, geometry.input);
}

Verdict plan_banded_last(const Depthwise& problem, const Request& request) {
  using namespace last;
  if (const auto refusal = refusal_of(problem, *request.gpu)) return *refusal;
  const Geometry geometry = sums_weights(problem) ? geometry_of(problem) : filtering_of(problem).geometry;

  Shortlist shortlist(request);
  const Ring ring = ring_of(problem, *request.gpu);
  const i64 image_pieces = ceil_div(geometry.axes[2].output, piece_columns);
  for (int output_pieces = 1; output_pieces <= std::min<i64>(strip_pieces, image_pieces); ++output_pieces)
    offer_bands(problem, sheet_of(problem, geometry, output_pieces), ring, request, shortlist);
  std::vector<Schedule> schedules = shortlist.take();
  if (schedules.empty()) return Refusal{Reason::workspace, "needs more workspace or shared memory"};
  return schedules;
}

}  // namespace chanwise::depthwise
