#include "ops/correlation/problem.h"

#include <algorithm>
#include <limits>
#include <string>

#include "core/checked.h"
#include "core/window.h"

namespace chanwise {
namespace {

using namespace correlation;

Reach reach_of(const Comparison& full, const Dims& input, std::size_t axis) {
  const Window window{full.stride, full.dilation, full.padding, full.padding};
  span_of(full.patch[axis], 1);
  checked_multiply_add(full.patch[axis], full.patch_dilation[axis], 0, "the dilated patch");
  return {.window = axis_of(window, axis, input[axis + 2], full.window[axis]),
          .patch = full.patch[axis],
          .patch_dilation = full.patch_dilation[axis]};
}

// A group takes `size` places of axis 1.
BatchStrides batch_strides_of(const View& view, i64 size, i64 groups) {
  const i64 image = step_of(view, 0);
  const i64 group = size * step_of(view, 1);
  if (groups == 1) return {.image = image};
  if (view.sizes[0] == 1 || image == groups * group) return {.image = group};
  return {.image = image, .groups = groups, .group = group};
}

Side side_of(const Correlation& problem, const Geometry& geometry, bool is_second) {
  const Comparison& comparison = problem.comparison;
  const auto strides_of = [&](const View& view) {
    return ImageStrides{.image = batch_strides_of(view, geometry.channels, comparison.groups),
                        .channel = step_of(view, 1),
                        .spatial = {step_of(view, 2), step_of(view, 3)}};
  };
  const View& output = problem.output;
  const std::optional<View>& gradient = is_second ? problem.second_gradient : problem.first_gradient;
  Side side{.is_second = is_second,
            .own = strides_of(is_second ? problem.second : problem.first),
            .other = strides_of(is_second ? problem.first : problem.second),
            .gradient = gradient ? strides_of(*gradient) : ImageStrides{},
            .volume = {.image = batch_strides_of(output, geometry.axes[0].patch, comparison.groups),
                       .spatial = {step_of(output, 3), step_of(output, 4)}}};
  const bool backwards = is_second != comparison.one_sided;
  for (int axis = 0; axis < 2; ++axis) {
    const Reach& reach = geometry.axes[axis];
    const i64 before = comparison.one_sided ? reach.patch - 1 : (reach.patch - 1) / 2;  // as the first image sees it
    side.first_shift[axis] = -(is_second ? reach.patch - 1 - before : before) * reach.patch_dilation;
    side.volume.entry[axis] = (backwards ? -1 : 1) * step_of(output, axis + 1);
    if (backwards) side.volume.first_entry += (reach.patch - 1) * step_of(output, axis + 1);
  }
  return side;
}

// The share of an axis's displacements that stay in the image, roughly.
double share_inside(const Reach& reach) {
  const auto size = static_cast<double>(reach.window.input);
  const auto span = static_cast<double>((reach.patch - 1) * reach.patch_dilation);
  return span < 2 * size ? 1 - span / (4 * size) : size / std::max(span, 1.0);
}

}  // namespace

Comparison correlation::expanded(const Comparison& comparison) {
  return {.patch = per_axis(comparison.patch, 2, 1, "patch"),
          .patch_dilation = per_axis(comparison.patch_dilation, 2, 1, "patch_dilation"),
          .window = per_axis(comparison.window, 2, 1, "window"),
          .stride = per_axis(comparison.stride, 2, 1, "stride"),
          .dilation = per_axis(comparison.dilation, 2, 1, "dilation"),
          .padding = signed_padding(comparison.padding, 2),
          .measure = comparison.measure,
          .mean = comparison.mean,
          .groups = comparison.groups,
          .one_sided = comparison.one_sided};
}

Dims correlation_output_sizes(const Dims& input, const Comparison& comparison) {
  check_image(input);
  const Comparison full = expanded(comparison);
  if (full.groups < 1 || input[1] % full.groups != 0) {
    throw InvalidArgument("groups must be a positive divisor of the " + std::to_string(input[1]) +
                          " channels, but is " + std::to_string(full.groups));
  }
  if (full.groups > 1 && input[0] > std::numeric_limits<int>::max() / full.groups)
    throw InvalidArgument("the batch must have fewer than 2^31 groups in all");
  return {input[0], checked_multiply_add(full.groups, full.patch[0], 0, "groups times the patch"), full.patch[1],
          reach_of(full, input, 0).window.output, reach_of(full, input, 1).window.output};
}

void validate(const Correlation& problem) {
  if (!is_floating(problem.first.dtype)) throw InvalidArgument("input must have a floating-point dtype");
}

Work work_of(const Correlation& problem) {
  const Sides sides = sides_of(problem);
  // A product's gradient reads only the other image.
  const int images =
      !is_backward(problem) ? 2 : sides.count + (problem.comparison.measure == Measure::product ? sides.count : 2);
  const auto elements =
      static_cast<double>(images * element_count(problem.first.sizes) + element_count(problem.output.sizes));
  return {
      .bytes = elements * size_of(problem.first.dtype),
      .multiply_adds = terms_of(problem) * share_inside(sides.geometry.axes[0]) * share_inside(sides.geometry.axes[1])};
}

double correlation::terms_of(const Correlation& problem) {
  const Sides sides = sides_of(problem);
  const auto& [down, across] = sides.geometry.axes;
  return sides.count * static_cast<double>(element_count(problem.output.sizes)) *
         static_cast<double>(sides.geometry.channels) * static_cast<double>(down.window.taps) *
         static_cast<double>(across.window.taps);
}

Sides correlation::sides_of(const Correlation& problem) {
  const Dims& input = problem.first.sizes;
  const Comparison full = expanded(problem.comparison);
  Sides sides{.geometry = {.images = input[0] * full.groups,
                           .channels = input[1] / full.groups,
                           .axes = {reach_of(full, input, 0), reach_of(full, input, 1)}}};
  if (full.mean && input[1] > 0) {
    sides.geometry.divisor = static_cast<double>(sides.geometry.channels) * static_cast<double>(full.window[0]) *
                             static_cast<double>(full.window[1]);
  }
  if (problem.first_gradient || !problem.second_gradient)
    sides.at[sides.count++] = side_of(problem, sides.geometry, false);
  if (problem.second_gradient) sides.at[sides.count++] = side_of(problem, sides.geometry, true);
  return sides;
}

}  // namespace chanwise
