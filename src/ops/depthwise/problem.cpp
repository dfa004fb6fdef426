#include "ops/depthwise/problem.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/checked.h"
#include "core/window.h"
#include "ops/depthwise/epilogue.h"
#include "ops/depthwise/quantization.h"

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
  const auto stride = [&](std::size_t axis) { return step_of(view, axis); };
  depthwise::Strides strides;
  strides.image = channel_axis == 1 ? stride(0) : 0;
  strides.channel = stride(channel_axis);
  for (std::size_t axis = 2; axis < view.sizes.size(); ++axis)
    strides.spatial[axis + 3 - view.sizes.size()] = stride(axis);
  return strides;
}

depthwise::Strides label_strides(const View& view) {
  return {.image = step_of(view, 0), .spatial = {0, step_of(view, 1), step_of(view, 2)}};
}

void mirror_filter(depthwise::Geometry& geometry) {
  for (int axis = 0; axis < 3; ++axis) {
    geometry.first_tap += (geometry.axes[axis].taps - 1) * geometry.weight.spatial[axis];
    geometry.weight.spatial[axis] *= -1;
  }
}

// The output padding follows from the output's sizes, so those may lie in a range.
void validate_transposed_output(const Depthwise& problem) {
  const Dims& input = problem.input.sizes;
  const Dims& weight = problem.weight.sizes;
  const Window window = expanded(problem.window, input.size() - 2);
  Dims most_padding;
  for (std::size_t axis = 0; axis < window.stride.size(); ++axis) {
    most_padding.push_back(std::max(window.stride[axis], window.dilation[axis]) - 1);
  }
  const Dims most = depthwise_transposed_output_sizes(input, weight, window, most_padding);
  Dims least = most;
  for (std::size_t axis = 2; axis < most.size(); ++axis) {
    least[axis] = std::max<std::int64_t>(most[axis] - most_padding[axis - 2], 1);
  }
  if (!std::ranges::equal(least, problem.output.sizes, std::less_equal{}) ||
      !std::ranges::equal(problem.output.sizes, most, std::less_equal{})) {
    throw InvalidArgument("output (" + join(problem.output.sizes) + ") must be " +
                          (least == most ? join(most) : "between " + join(least) + " and " + join(most)));
  }
}

void validate_padding_mode(const Depthwise& problem) {
  const PaddingMode mode = problem.padding_mode;
  if (mode == PaddingMode::zeros) return;
  if (problem.transposed) throw InvalidArgument("a transposed convolution takes only padding_mode zeros");
  const Window window = expanded(problem.window, problem.input.sizes.size() - 2);
  for (std::size_t axis = 0; axis < window.stride.size(); ++axis) {
    check_padding(mode, std::max(window.pad_before[axis], window.pad_after[axis]), problem.input.sizes[axis + 2],
                  "spatial axis " + std::to_string(axis));
  }
}

void validate_epilogue(const Depthwise& problem) {
  const Epilogue& epilogue = problem.epilogue;
  const Dims& output = problem.output.sizes;
  const bool forward = problem.pass == Pass::forward;
  chanwise::validate(epilogue.activation);
  if (!std::isfinite(epilogue.alpha) || !std::isfinite(epilogue.beta) || !std::isfinite(epilogue.gamma)) {
    throw InvalidArgument("alpha, beta and gamma must be finite");
  }
  if (!forward && (epilogue != Epilogue{} || problem.residual)) {
    throw InvalidArgument("only the forward pass takes a residual, an activation or scales");
  }
  if (problem.bias && problem.pass == Pass::grad_input) throw InvalidArgument("the input's gradient takes no bias");
  if (problem.bias && problem.bias->sizes != Dims{output[1]} && !(forward && problem.bias->sizes == output)) {
    throw InvalidArgument("bias (" + join(problem.bias->sizes) + ") must have one value for each of the " +
                          std::to_string(output[1]) + " output channels" +
                          (forward ? ", or the output's shape, " + join(output) : ""));
  }
}

void validate_regions(const Depthwise& problem, DType dtype) {
  if (problem.input.sizes.size() != 4) throw InvalidArgument("regions need two spatial axes");
  if (expanded(problem.window, 2).stride != Dims{1, 1}) throw InvalidArgument("regions need stride 1");
  if (problem.transposed || problem.padding_mode != PaddingMode::zeros) {
    throw InvalidArgument("regions need padding_mode zeros, and a convolution that is not transposed");
  }
  if (dtype != DType::int32 && dtype != DType::uint8) {
    throw InvalidArgument("input_labels has dtype " + name_of(dtype, dtype_names) + ", but must have int32 or uint8");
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

Dims depthwise_transposed_output_sizes(const Dims& input, const Dims& weight, const Window& window,
                                       const Dims& output_padding) {
  const std::size_t rank = spatial_rank(input, weight);
  const Window full = expanded(window, rank);
  const Dims extra = per_axis(output_padding, rank, 0, "output_padding");
  Dims sizes{input[0], weight[0]};
  for (std::size_t axis = 0; axis < rank; ++axis) {
    if (extra[axis] >= std::max(full.stride[axis], full.dilation[axis])) {
      throw InvalidArgument("output_padding (" + join(output_padding, ',') +
                            ") must be smaller than the stride or the dilation");
    }
    const std::int64_t tail = span_of(weight[axis + 2], full.dilation[axis]) + extra[axis];
    const std::int64_t size = checked_multiply_add(input[axis + 2] - 1, full.stride[axis], tail, "the output") -
                              full.pad_before[axis] - full.pad_after[axis];
    if (input[axis + 2] == 0 || size < 1) {
      throw InvalidArgument("on spatial axis " + std::to_string(axis) +
                            (input[axis + 2] == 0 ? " the input is empty" : " the padding leaves no output"));
    }
    sizes.push_back(size);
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

void validate(const Depthwise& problem) {
  const bool quantized = problem.input.dtype == DType::int8;
  if (!is_floating(problem.input.dtype) && !quantized)
    throw InvalidArgument("input must have a floating-point dtype, or int8");
  spatial_rank(problem.input.sizes, problem.weight.sizes);
  if (problem.transposed) validate_transposed_output(problem);
  validate_padding_mode(problem);
  validate_epilogue(problem);
  if (quantized) return depthwise::validate_quantized(problem);
  if (problem.quantization != Quantization{}) throw InvalidArgument("only an int8 input takes quantization scales");
  expect({"output", &problem.output}, problem.input.dtype, problem.output.sizes);
  if (problem.regions) validate_regions(problem, problem.regions->input.dtype);
}

Work work_of(const Depthwise& problem) {
  const depthwise::Geometry geometry =
      depthwise::geometry_of(problem.transposed ? depthwise::adjoint_of(problem) : problem);
  const int output_sized = 1 + int{problem.residual.has_value()} + int{depthwise::has_full_bias(problem)};
  const int passes = problem.pass == Pass::backward ? 2 : 1;
  const auto bytes = [](const View& view) {
    return static_cast<double>(element_count(view.sizes)) * size_of(view.dtype);
  };
  Work work{.bytes = passes * bytes(problem.input) + output_sized * bytes(problem.output),
            .multiply_adds = static_cast<double>(passes * geometry.images * geometry.channels * geometry.multiplier)};
  for (const Axis& axis : geometry.axes) work.multiply_adds *= meetings_of(axis);
  return work;
}

Dims depthwise::output_padding_of(const Depthwise& problem) {
  const Window window = expanded(problem.window, problem.input.sizes.size() - 2);
  Dims extras;
  for (std::size_t axis = 0; axis < window.stride.size(); ++axis) {
    const std::int64_t padded = problem.output.sizes[axis + 2] + window.pad_before[axis] + window.pad_after[axis];
    const std::int64_t span = span_of(problem.weight.sizes[axis + 2], window.dilation[axis]);
    extras.push_back(problem.transposed ? padded - span - (problem.input.sizes[axis + 2] - 1) * window.stride[axis]
                                        : 0);
  }
  return extras;
}

Depthwise depthwise::in_pass(Depthwise forward, Pass pass) {
  if (pass == Pass::forward) return forward;
  forward.pass = pass;
  forward.epilogue = {};
  forward.residual.reset();
  if (pass == Pass::grad_input || has_full_bias(forward)) forward.bias.reset();
  return forward;
}

Depthwise depthwise::adjoint_of(const Depthwise& transposed) {
  Depthwise adjoint = transposed;
  adjoint.transposed = false;
  std::swap(adjoint.input, adjoint.output);
  if (transposed.pass == Pass::forward) adjoint.pass = Pass::grad_input;
  if (transposed.pass == Pass::grad_input) adjoint.pass = Pass::forward;
  if (transposed.pass == Pass::grad_weight) adjoint.bias.reset();
  return adjoint;
}

depthwise::Geometry depthwise::geometry_of(const Depthwise& problem) {
  const Dims& input = problem.input.sizes;
  const Dims& weight = problem.weight.sizes;
  const Dims& output = problem.output.sizes;
  Geometry geometry{.images = input[0],
                    .channels = input[1],
                    .multiplier = input[1] == 0 ? 1 : weight[0] / input[1],
                    .summands = output[1] == 0 ? 1 : weight[0] / output[1],
                    .input = strides_of(problem.input, 1),
                    .weight = strides_of(problem.weight, 0),
                    .output = strides_of(problem.output, 1),
                    .scales = {problem.epilogue.alpha, problem.epilogue.beta, problem.epilogue.gamma}};
  if (problem.bias && has_full_bias(problem)) {
    geometry.full_bias = strides_of(*problem.bias, 1);
  } else if (problem.bias && weight[0] > 1) {
    geometry.bias_stride = problem.bias->strides[0];
  }
  if (const Quantization& q = problem.quantization; is_quantized(problem)) {
    geometry.scales = {.alpha = q.input_scale * q.weight_scale / q.output_scale,
                       .gamma = q.residual_scale / q.output_scale,
                       .step = q.output_scale};
    geometry.has_weight_scales = q.weight_scales.has_value();
    if (q.weight_scales) geometry.scale_stride = step_of(*q.weight_scales, 0);
  }
  if (problem.residual) geometry.residual = strides_of(*problem.residual, 1);
  if (problem.regions) {
    geometry.input_labels = label_strides(problem.regions->input);
    geometry.output_labels = label_strides(problem.regions->output);
  }
  const std::size_t rank = input.size() - 2;
  const Dims stride = per_axis(problem.window.stride, rank, 1, "stride");
  const Dims dilation = per_axis(problem.window.dilation, rank, 1, "dilation");
  const Dims pad = signed_padding(problem.window.pad_before, rank);  // negative for a piece of a filter
  for (std::size_t axis = 0; axis < rank; ++axis) {
    geometry.axes[axis + 3 - rank] = {.input = input[axis + 2],
                                      .output = output[axis + 2],
                                      .taps = weight[axis + 2],
                                      .stride = stride[axis],
                                      .dilation = dilation[axis],
                                      .pad = pad[axis]};
  }
  static_assert(static_cast<int>(PaddingMode::circular) == static_cast<int>(Outside::circular));
  for (Axis& axis : geometry.axes) axis.outside = static_cast<Outside>(problem.padding_mode);
  if (problem.mode == Mode::convolution) mirror_filter(geometry);
  return geometry;
}

std::array<depthwise::Strides*, 7> depthwise::all_strides(Geometry& geometry) {
  return {&geometry.input,    &geometry.weight,       &geometry.output,       &geometry.full_bias,
          &geometry.residual, &geometry.input_labels, &geometry.output_labels};
}

void depthwise::swap_rows_and_columns(Geometry& geometry) {
  std::swap(geometry.axes[1], geometry.axes[2]);
  for (Strides* strides : all_strides(geometry)) std::swap(strides->spatial[1], strides->spatial[2]);
}

depthwise::Filtering depthwise::filtering_of(const Depthwise& problem) {
  Geometry geometry = geometry_of(problem);
  if (problem.pass == Pass::forward) return {geometry, {input_slot, weight_slot, output_slot, bias_slot}};
  // The input's gradient is the output's, spread out by the stride and filtered with the mirrored filter.
  mirror_filter(geometry);
  geometry.channels = problem.output.sizes[1];
  std::swap(geometry.multiplier, geometry.summands);
  std::swap(geometry.input, geometry.output);
  std::swap(geometry.input_labels, geometry.output_labels);
  for (Axis& axis : geometry.axes) {
    std::swap(axis.input, axis.output);
    std::swap(axis.stride, axis.spread);
    axis.pad = (axis.taps - 1) * axis.dilation - axis.pad;
    axis.outside = Outside::zeros;  // the padding's share is for `schedule_border` to add
  }
  return {geometry, {output_slot, weight_slot, input_slot, bias_slot}};
}

depthwise::PartialSums depthwise::partial_sums_of(const Depthwise& problem, const Geometry& geometry) {
  PartialSums sums{{.filters = problem.weight.sizes[0],
                    .taps = 1,
                    .dense = true,
                    .rows = geometry.axes[1].taps,
                    .columns = geometry.axes[2].taps,
                    .first_tap = geometry.first_tap,
                    .filter_stride = geometry.weight.channel,
                    .bias_stride = geometry.bias_stride},
                   geometry};
  for (int axis = 2; axis >= 0; --axis) {
    sums.dense &= geometry.axes[axis].taps == 1 || geometry.weight.spatial[axis] == sums.taps;
    sums.tap_strides[axis] = geometry.weight.spatial[axis];
    sums.taps *= geometry.axes[axis].taps;
  }
  sums.dense &= sums.filters == 1 || geometry.weight.channel == sums.taps;
  sums.results = sums.taps + (problem.bias ? 1 : 0);
  return sums;
}

Dims depthwise::label_sizes(const Dims& image) {
  Dims sizes{image[0]};
  for (const std::int64_t size : std::span(image).subspan(2)) sizes.push_back(size);
  return sizes;
}

void depthwise::add_regions(const Depthwise& problem, Launch& launch) {
  launch.kernel.add({{"MASKED", problem.regions.has_value()},
                     {"Label", problem.regions ? problem.regions->input.dtype : DType::int32}});
  if (problem.pass == Pass::backward) return;
  const bool swapped = problem.pass == Pass::grad_input;
  launch.pointers.push_back(swapped ? output_labels_slot : input_labels_slot);
  launch.pointers.push_back(swapped ? input_labels_slot : output_labels_slot);
}

}  // namespace chanwise
