// The constants and parameters that a tiling stands for.
#include <algorithm>
#include <cstdlib>
#include <limits>

#include "core/window.h"
#include "ops/dense_conv/gemm/task.h"
#include "runtime/matrix_cores.h"

namespace chanwise::dense_conv::gemm {
namespace {

Divisor divisor(i64 value) { return Divisor::of(static_cast<int>(value)); }

// Offsets are worked out for the padding too, and for a tile's worth of lines beyond the last.
bool needs_wide_indices(const Task& task) {
  constexpr i64 beyond = 4 * panel_side;
  const Geometry& g = task.geometry;
  const auto reach = [](i64 count, i64 stride) {
    return static_cast<double>(count) * static_cast<double>(std::abs(stride));
  };
  const Extent weight = extent_of(task.problem().weight);
  double largest =
      reach(1, weight.highest - weight.lowest) + reach(beyond, g.weight.input) + reach(beyond, g.weight.output);
  for (const ImageStrides& strides : {g.input, g.output}) {
    const i64 images = g.images + (task.is_gradient() ? 1 + panel_side / (g.tile_length(0) * g.tile_length(1)) : 0);
    double offset = reach(images, strides.image) + reach(g.groups, strides.group) + reach(1, g.inputs + g.outputs);
    for (int index = 0; index < 2; ++index) {
      const Axis& axis = g.axes[index];
      offset += reach(axis.input + (axis.output + beyond) * axis.stride + axis.pad + span_of(axis.taps, axis.dilation),
                      strides.spatial[index]);
    }
    largest = std::max(largest, offset);
  }
  return largest > std::numeric_limits<int>::max();
}

Filtering filtering_of(const Task& task, const Division& division) {
  const Geometry& g = task.geometry;
  const Pass pass = task.problem().pass;
  const bool forward = pass == Pass::forward;
  const ImageStrides& source = forward ? g.input : g.output;
  const ImageStrides& result = forward ? g.output : g.input;
  Filtering p{.division = division,
              .images = divisor(g.images),
              .source_channels = static_cast<int>(forward ? g.inputs : g.outputs),
              .result_channels = static_cast<int>(task.columns),
              .group = {result.group, source.group, g.weight.group},
              .image = {result.image, source.image},
              .first_tap = g.weight.first_tap,
              .line_stride = g.weight.input};
  for (int index = 0; index < 2; ++index) {
    const Axis& axis = g.axes[index];
    p.courses[index] = {.results = static_cast<int>(forward ? axis.output : axis.input),
                        .sources = static_cast<int>(forward ? axis.input : axis.output),
                        .taps = static_cast<int>(axis.taps),
                        .pad = static_cast<int>(axis.pad),
                        .source_step = static_cast<int>(forward ? axis.stride : 1),
                        .phases = divisor(forward ? 1 : axis.stride),
                        .cells = divisor(g.tiles[index]),
                        .cell_length = static_cast<int>(cell_length(g, pass, index)),
                        .tile_length = divisor(g.tile_length(index)),
                        .result_stride = result.spatial[index],
                        .source_stride = source.spatial[index],
                        .tile_stride = g.weight.tile[index],
                        .tap_stride = g.weight.tap[index]};
  }
  return p;
}

Correlating correlating_of(const Task& task, const Division& division) {
  const Geometry& g = task.geometry;
  Correlating p{.division = division,
                .pixels = static_cast<int>(g.images * g.tile_length(0) * g.tile_length(1)),
                .inputs = divisor(g.inputs),
                .features = static_cast<int>(g.inputs * g.axes[0].taps * g.axes[1].taps),
                .outputs = static_cast<int>(g.outputs),
                .factors = task.factors,
                .group = {g.input.group, g.output.group},
                .image = {g.input.image, g.output.image},
                .weight_group = g.weight.group,
                .first_tap = g.weight.first_tap,
                .row_stride = task.packing.feature_columns ? g.weight.output : g.weight.input,
                .scale_stride = g.scale_stride,
                .bias_stride = g.bias_stride};
  // A step moves a line on by 64 pixels, which is so many columns, rows and images.
  i64 rest = panel_side;
  const Offsets moves[] = {p.image,
                           {g.axes[0].stride * g.input.spatial[0], g.output.spatial[0]},
                           {g.axes[1].stride * g.input.spatial[1], g.output.spatial[1]}};
  for (int index = 1; index >= 0; --index) {
    const Axis& axis = g.axes[index];
    const Offsets &outer = moves[index], &own = moves[index + 1];
    const i64 length = g.tile_length(index);
    const i64 places = take_from(rest, length);
    p.sweeps[index] = {.inputs = static_cast<int>(axis.input),
                       .taps = divisor(axis.taps),
                       .pad = static_cast<int>(axis.pad),
                       .stride = static_cast<int>(axis.stride),
                       .dilation = static_cast<int>(axis.dilation),
                       .tiles = divisor(g.tiles[index]),
                       .tile_length = divisor(length),
                       .strides = {g.input.spatial[index], g.output.spatial[index]},
                       .tile_stride = g.weight.tile[index],
                       .tap_stride = g.weight.tap[index],
                       .advance = static_cast<int>(places * axis.stride),
                       .carry = {outer.input - length * own.input, outer.output - length * own.output}};
    p.advance = {p.advance.input + places * own.input, p.advance.output + places * own.output};
  }
  p.advance = {p.advance.input + rest * p.image.input, p.advance.output + rest * p.image.output};
  return p;
}

bool meets_padding(const Axis& axis) { return axis.pad > 0 || overhang_of(axis) > 0; }

bool is_gapless(const Sweep& sweep) { return sweep.carry.input == 0 && sweep.carry.output == 0; }

}  // namespace

void add_tiling(Engine engine, const Tiling& tiling, Launch& launch) {
  const Shape& shape = tiling.shape;
  launch.kernel.add({{"ENGINE", static_cast<int>(engine)},
                     {"TEAMS", shape.teams},
                     {"TEAM_PANELS", shape.team_panels},
                     {"COLUMN_PANELS", shape.column_panels},
                     {"AHEAD", shape.ahead},
                     {"LAG", shape.lag},
                     {"FLUSHES", tiling.flushes},
                     {"RESIDENT_BLOCKS", tiling.resident_blocks}});
  if (tiling.twin_lanes) add_twin_lanes(launch.kernel);
  launch.blocks = static_cast<u32>(tiling.tiles * tiling.parts);
  launch.threads = shape.threads();
  launch.shared_bytes = tiling.shared_bytes;
}

std::vector<Launch> launches_of(const Task& task, const Tiling& tiling) {
  const DenseConv& problem = task.problem();
  const Packing& slots = task.packing;
  const Shape& shape = tiling.shape;
  Division division{.tiles = divisor(tiling.tiles),
                    .column_tiles = divisor(ceil_div(task.columns, shape.columns())),
                    .row_tiles = divisor(ceil_div(task.rows, shape.rows())),
                    .parts = tiling.parts,
                    .depth = task.depth,
                    .alpha = static_cast<float>(problem.alpha),
                    .beta = static_cast<float>(problem.beta)};
  Launch product{.kernel = {.constants = {{"Element", problem.input.dtype},
                                          {"Result", problem.result().dtype},
                                          {"WIDE_INDICES", needs_wide_indices(task)},
                                          {"IN_PARTS", tiling.all_parts() > 1},
                                          {"SCALES", problem.alpha != 1 || problem.beta != 0}}}};
  add_tiling(task.engine, tiling, product);
  Kernel& kernel = product.kernel;
  const Slot partial = workspace_slot_at(slots.bytes);
  if (task.is_gradient()) {
    const Correlating p = correlating_of(task, division);
    kernel.file = "ops/dense_conv/gemm/gradient.cu";
    kernel.entry = "gemm_gradient";
    kernel.add({{"Factor", (problem.affine ? problem.affine->scale : problem.input).dtype},
                {"TRANSFORMS", problem.affine.has_value()},
                {"FEATURE_COLUMNS", slots.feature_columns},
                {"PADDED", std::ranges::any_of(task.geometry.axes, meets_padding)},
                {"GAPLESS", std::ranges::all_of(p.sweeps, is_gapless)}});
    product.parameters = bytes_of(p);
    product.pointers = {slots.input, slots.output, scale_slot, bias_slot, slots.weight, partial};
  } else {
    const bool forward = problem.pass == Pass::forward;
    kernel.file = "ops/dense_conv/gemm/filter.cu";
    kernel.entry = "gemm_filter";
    kernel.add({{"GRAD_INPUT", !forward}});
    product.parameters = bytes_of(filtering_of(task, division));
    product.pointers = {forward ? slots.input : slots.output, slots.weight, forward ? slots.output : slots.input,
                        partial};
  }
  if (tiling.all_parts() == 1) return {product};

  Launch adding = product;
  division.parts = tiling.all_parts();
  if (task.is_gradient()) adding.parameters = bytes_of(correlating_of(task, division));
  adding.kernel.entry = task.is_gradient() ? "gemm_gradient_parts" : "gemm_filter_parts";
  adding.blocks = static_cast<u32>(tiling.tiles * shape.patches());
  adding.threads = 32 * tiling.adding_warps();
  adding.shared_bytes = tiling.adding_warps() * patch_side * patch_side * int{sizeof(float)};
  adding.pointers.erase(adding.pointers.begin(), adding.pointers.end() - 2);
  return {product, adding};
}

}  // namespace chanwise::dense_conv::gemm
