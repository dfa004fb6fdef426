#include "ops/dense_conv/problem.h"

#include <cmath>

#include "core/checked.h"
#include "core/window.h"

namespace chanwise {
namespace {

using namespace dense_conv;

constexpr std::size_t grouped_rank = 7;

void check_floating(const View& input) {
  if (!is_floating(input.dtype)) throw InvalidArgument("input must have a floating-point dtype");
}

void check_summing_type(const Operand& operand, DType input) {
  const DType dtype = operand.view->dtype;
  if (dtype == input || (dtype == DType::float32 && size_of(input) == 2)) return;
  throw InvalidArgument(std::string(operand.name) + " has dtype " + name_of(dtype, dtype_names) + ", but must have " +
                        name_of(input, dtype_names) + (size_of(input) == 2 ? " or float32" : ""));
}

Dims with_groups(const Dims& weight) {
  Dims sizes = weight.size() == grouped_rank ? Dims{} : Dims{1};
  for (const std::int64_t size : weight) sizes.push_back(size);
  return sizes;
}

View in_groups(const View& image, i64 groups) { return split_axis(image, 1, {groups, image.sizes[1] / groups}); }

ImageStrides strides_of(const View& view) {
  return {.image = step_of(view, 0),
          .group = step_of(view, 1),
          .channel = step_of(view, channel_axis),
          .spatial = {step_of(view, 3), step_of(view, 4)}};
}

}  // namespace

Dims dense_conv::convolution_output_sizes(const Dims& input, const Dims& weight, const Window& window) {
  check_image(input);
  const Window full = expanded(window, 2);
  return {input[0], weight[0], axis_of(full, 0, input[2], weight[2]).output,
          axis_of(full, 1, input[3], weight[3]).output};
}

Dims local_share_output_sizes(const Dims& input, const Dims& weight, const Window& window) {
  check_image(input);
  const std::string named = "weight (" + join(weight) + ") ";
  if (weight.size() != grouped_rank && weight.size() != grouped_rank - 1) {
    throw InvalidArgument(named +
                          "must be [groups x] 2 tile counts x input channels x 2 filter sizes x output channels");
  }
  element_count(weight, "weight");
  const Dims sizes = with_groups(weight);
  if (std::min({sizes[0], sizes[1], sizes[2]}) < 1) throw InvalidArgument(named + "needs at least one group and tile");
  if (sizes[0] * sizes[inputs_axis] != input[1]) {
    throw InvalidArgument(named + "is for " + std::to_string(sizes[0] * sizes[inputs_axis]) +
                          " input channels, but input has " + std::to_string(input[1]));
  }
  if (expanded(window, 2).dilation != Dims{1, 1}) throw InvalidArgument("dilation must be 1");
  const Dims output = convolution_output_sizes(input, {sizes[0] * sizes[outputs_axis], 0, sizes[4], sizes[5]}, window);
  if (output[2] % sizes[1] != 0 || output[3] % sizes[2] != 0) {
    throw InvalidArgument(named + "has " + join({sizes[1], sizes[2]}) + " tiles, which do not divide the " +
                          join({output[2], output[3]}) + " output");
  }
  return output;
}

void validate(const LocalShare& problem) {
  if (problem.pass > Pass::grad_weight) throw InvalidArgument("pass must be forward, grad_input or grad_weight");
  check_floating(problem.input);
  local_share_output_sizes(problem.input.sizes, problem.weight.sizes, problem.window);
}

void validate(const FusedWgrad& problem) {
  const View& input = problem.input;
  const Dims& weight = problem.weight.sizes;
  check_floating(input);
  if (weight.size() != 4) {
    throw InvalidArgument("weight (" + join(weight) + ") must be output channels x input channels x 2 filter sizes");
  }
  if (!std::isfinite(problem.alpha) || !std::isfinite(problem.beta))
    throw InvalidArgument("alpha and beta must be finite");
  check_summing_type({"weight", &problem.weight}, input.dtype);
  check_summing_type({"scale", &problem.scale}, input.dtype);
}

Work work_of(const LocalShare& problem) { return dense_conv_of(problem).work(); }
Work work_of(const FusedWgrad& problem) { return dense_conv_of(problem).work(); }

DenseConv dense_conv::dense_conv_of(const LocalShare& problem) {
  const View& given = problem.weight;
  const View weight = given.sizes.size() == grouped_rank ? given : rearranged(given, {-1, 0, 1, 2, 3, 4, 5});
  return {.pass = problem.pass,
          .input = in_groups(problem.input, weight.sizes[0]),
          .weight = weight,
          .output = in_groups(problem.output, weight.sizes[0]),
          .window = expanded(problem.window, 2),
          .mode = problem.mode};
}

DenseConv dense_conv::dense_conv_of(const FusedWgrad& problem) {
  return {.pass = Pass::grad_weight,
          .input = in_groups(problem.input, 1),
          .weight = rearranged(problem.weight, {-1, -1, -1, 1, 2, 3, 0}),
          .output = in_groups(problem.output, 1),
          .window = expanded(problem.window, 2),
          .affine = Affine{problem.scale, problem.bias},
          .alpha = problem.alpha,
          .beta = problem.beta};
}

Geometry DenseConv::geometry() const {
  Geometry geometry{.images = input.sizes[0],
                    .groups = input.sizes[1],
                    .inputs = input.sizes[channel_axis],
                    .outputs = output.sizes[channel_axis],
                    .input = strides_of(input),
                    .weight = {.group = step_of(weight, 0),
                               .input = step_of(weight, inputs_axis),
                               .output = step_of(weight, outputs_axis)},
                    .output = strides_of(output),
                    .scale_stride = affine ? step_of(affine->scale, 0) : 0,
                    .bias_stride = affine ? step_of(affine->bias, 0) : 0,
                    .alpha = alpha,
                    .beta = beta};
  for (std::size_t axis = 0; axis < 2; ++axis) {
    const i64 taps = weight.sizes[4 + axis];
    const i64 tap_stride = step_of(weight, 4 + axis);
    Axis& own = geometry.axes[axis] = axis_of(window, axis, input.sizes[3 + axis], taps);
    if (taps == 1) own.dilation = 1;
    geometry.tiles[axis] = weight.sizes[1 + axis];
    geometry.weight.tile[axis] = step_of(weight, 1 + axis);
    geometry.weight.tap[axis] = mode == Mode::convolution ? -tap_stride : tap_stride;
    if (mode == Mode::convolution) geometry.weight.first_tap += (taps - 1) * tap_stride;
  }
  return geometry;
}

Work DenseConv::work() const {
  const Geometry g = geometry();
  Work work{.multiply_adds = meetings_of(g.axes[0]) * meetings_of(g.axes[1])};
  for (const i64 factor : {g.images, g.groups, g.inputs, g.outputs}) work.multiply_adds *= static_cast<double>(factor);
  for (const View* view : {&input, &weight, &output}) {
    work.bytes += static_cast<double>(element_count(view->sizes)) * size_of(view->dtype);
  }
  return work;
}

}  // namespace chanwise
