#include "ops/depthwise/problem.h"

#include <algorithm>
#include <utility>

#include "core/checked.h"
#include "core/window.h"

namespace chanwise {
namespace {

// Checks that a weight of these sizes can filter an input of these, and returns the number of spatial axes.
std::size_t spatial_rank(const Dims& input, const Dims& weight) {
  if (input.size() < 3 || input.size() > 5) {
    throw InvalidArgument("input (" + join(input) + ") must have a batch axis, a channel axis and 1 to 3 spatial axes");
  }
  element_count(input, "input");
  element_count(weight, "weight");
  const bool multiple = input[1] == 0 ? weight[0] == 0 : weight[0] > 0 && weight[0] % input[1] == 0;
  if (weight.size() != input.size() || weight[1] != 1 || !multiple) {
    throw InvalidArgument("weight (" + join(weight) + ") must be (a multiple of " + std::to_string(input[1]) +
                          " channels) x 1 x (" + std::to_string(input.size() - 2) + " filter sizes)");
  }
  return input.size() - 2;
}

depthwise::Strides strides_of(const View& view, std::size_t channel_axis) {
  const auto stride = [&](std::size_t axis) { return view.sizes[axis] > 1 ? view.strides[axis] : 0; };
  depthwise::Strides strides;
  if (element_count(view.sizes) == 0) return strides;
  strides.image = channel_axis == 1 ? stride(0) : 0;
  strides.channel = stride(channel_axis);
  for (std::size_t axis = 2; axis < view.sizes.size(); ++axis)
    strides.spatial[axis + 3 - view.sizes.size()] = stride(axis);
  return strides;
}

void mirror_filter(depthwise::Geometry& geometry) {
  for (int axis = 0; axis < 3; ++axis) {
    geometry.first_tap += (geometry.axes[axis].taps - 1) * geometry.weight.spatial[axis];
    geometry.weight.spatial[axis] *= -1;
  }
}

}  // namespace

Dims depthwise_output_sizes(const Dims& input, const Dims& weight, const Window& window) {
  const std::size_t rank = spatial_rank(input, weight);
  const Window full = expanded(window, rank);
  Dims sizes{input[0], weight[0]};
  for (std::size_t axis = 0; axis < rank; ++axis) {
    sizes.push_back(axis_of(full, axis, input[axis + 2], weight[axis + 2]).output);
  }
  return sizes;
}

Window with_same_padding(const Dims& input, const Dims& weight, Window window) {
  const std::size_t rank = spatial_rank(input, weight);
  window = expanded(window, rank);
  for (std::size_t axis = 0; axis < rank; ++axis) {
    const std::int64_t size = input[axis + 2];
    const std::int64_t last_start = (ceil_div(size, window.stride[axis]) - 1) * window.stride[axis];
    const std::int64_t total =
        std::max<std::int64_t>(last_start + span_of(weight[axis + 2], window.dilation[axis]) - size, 0);
    window.pad_before[axis] = total / 2;
    window.pad_after[axis] = total - total / 2;
  }
  return window;
}

std::vector<Operand> operands_of(const Depthwise& problem) {
  std::vector<Operand> operands{
      {.name = "input", .view = &problem.input, .written = problem.pass == Pass::grad_input},
      {.name = "weight", .view = &problem.weight, .written = problem.pass == Pass::grad_weight},
      {.name = "output", .view = &problem.output, .written = problem.pass == Pass::forward}};
  if (problem.bias) {
    operands.push_back({.name = "bias", .view = &*problem.bias, .written = problem.pass == Pass::grad_weight});
  }
  return operands;
}

void validate(const Depthwise& problem) {
  if (problem.pass > Pass::grad_weight) throw InvalidArgument("pass is not a Pass");
  if (problem.mode > Mode::convolution) throw InvalidArgument("mode is not a Mode");
  const Dims output = depthwise_output_sizes(problem.input.sizes, problem.weight.sizes, problem.window);
  if (problem.output.sizes != output) {
    throw InvalidArgument((problem.pass == Pass::forward ? "output (" : "the output's gradient (") +
                          join(problem.output.sizes) + ") must be " + join(output));
  }
  if (problem.bias && problem.pass == Pass::grad_input) throw InvalidArgument("the input's gradient takes no bias");
  if (problem.bias && problem.bias->sizes != Dims{output[1]}) {
    throw InvalidArgument("bias (" + join(problem.bias->sizes) + ") must have one value for each of the " +
                          std::to_string(output[1]) + " output channels");
  }
  for (const Operand& operand : operands_of(problem)) {
    if (operand.view->dtype != problem.input.dtype) {
      throw InvalidArgument(std::string(operand.name) + " has dtype " + name_of(operand.view->dtype, dtype_names) +
                            ", but input has " + name_of(problem.input.dtype, dtype_names));
    }
    validate(operand);
  }
}

std::size_t hash_of(const Depthwise& problem) {
  std::size_t hash = hash_of(Dims{static_cast<int>(problem.pass), static_cast<int>(problem.mode)}, 0);
  for (const View* view : {&problem.input, &problem.weight, &problem.output}) hash = hash_of(*view, hash);
  const Window& window = problem.window;
  for (const Dims* values : {&window.stride, &window.dilation, &window.pad_before}) hash = hash_of(*values, hash);
  return problem.bias ? hash_of(*problem.bias, hash) : hash;
}

Work work_of(const Depthwise& problem) {
  const depthwise::Geometry geometry = depthwise::geometry_of(problem);
  const auto elements = static_cast<double>(element_count(problem.input.sizes) + element_count(problem.output.sizes));
  Work work{.bytes = elements * size_of(problem.input.dtype),
            .multiply_adds = static_cast<double>(geometry.images * geometry.channels * geometry.multiplier)};
  for (const Axis& axis : geometry.axes) {
    double products = 0;
    for (std::int64_t tap = 0; tap < axis.taps; ++tap) {
      const Range range = outputs_inside(axis, tap);
      products += static_cast<double>(range.end - range.begin);
    }
    work.multiply_adds *= products;
  }
  return work;
}

depthwise::Geometry depthwise::geometry_of(const Depthwise& problem) {
  const Dims& input = problem.input.sizes;
  const Dims& weight = problem.weight.sizes;
  Geometry geometry{.images = input[0],
                    .channels = input[1],
                    .multiplier = input[1] == 0 ? 1 : weight[0] / input[1],
                    .input = strides_of(problem.input, 1),
                    .weight = strides_of(problem.weight, 0),
                    .output = strides_of(problem.output, 1),
                    .bias_stride = problem.bias && weight[0] > 1 ? problem.bias->strides[0] : 0};
  const std::size_t rank = input.size() - 2;
  const Window window = expanded(problem.window, rank);
  for (std::size_t axis = 0; axis < rank; ++axis) {
    geometry.axes[axis + 3 - rank] = axis_of(window, axis, input[axis + 2], weight[axis + 2]);
  }
  if (problem.mode == Mode::convolution) mirror_filter(geometry);
  return geometry;
}

depthwise::Filtering depthwise::filtering_of(const Depthwise& problem) {
  Geometry geometry = geometry_of(problem);
  if (problem.pass == Pass::forward) return {geometry, {input_slot, weight_slot, output_slot, bias_slot}};
  // The input's gradient is the output's, spread out by the stride and filtered with the mirrored filter.
  mirror_filter(geometry);
  geometry.channels *= geometry.multiplier;
  std::swap(geometry.multiplier, geometry.summands);
  std::swap(geometry.input, geometry.output);
  for (Axis& axis : geometry.axes) {
    std::swap(axis.input, axis.output);
    std::swap(axis.stride, axis.spread);
    axis.pad = (axis.taps - 1) * axis.dilation - axis.pad;
  }
  return {geometry, {output_slot, weight_slot, input_slot, bias_slot}};
}

}  // namespace chanwise
