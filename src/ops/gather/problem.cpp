#include "ops/gather/problem.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <numeric>
#include <utility>

#include "core/checked.h"
#include "core/element.h"
#include "core/window.h"

namespace chanwise {
namespace {

using gather::Dimension;
using gather::Gather;

// How many inputs the padding is made from.
i64 source_size(const Pad& problem, i64 size, i64 before, i64 after) {
  return problem.mode == PaddingMode::circular ? size + std::min<i64>(before, 0) + std::min<i64>(after, 0) : size;
}

u64 fill_of(const Pad& problem) {
  u64 bits = 0;
  write_element(problem.input.dtype, &bits, 0, problem.value);
  return bits;
}

Gather without_dimensions(const auto& problem) {
  return {.dtype = problem.input.dtype,
          .output_dtype = problem.output.dtype,
          .backward = problem.backward,
          .input_alignment = problem.input.alignment,
          .output_alignment = problem.output.alignment};
}

Dimension dimension_of(const auto& problem, std::size_t axis) {
  const i64 size = problem.input.sizes[axis];
  return {.size = size,
          .axis = {.input = size, .output = problem.output.sizes[axis]},
          .input_stride = step_of(problem.input, axis),
          .output_stride = step_of(problem.output, axis)};
}

// Whether its backward pass only moves elements, as a forward pass with the opposite padding does.
bool is_reversible(const Dimension& dimension) {
  return !dimension.has_windows() && dimension.axis.outside == Outside::zeros;
}

void reverse(Gather& gather) {
  gather.backward = false;
  gather.fill = 0;
  std::swap(gather.input, gather.output);
  std::swap(gather.input_alignment, gather.output_alignment);
  for (Dimension& dimension : gather.dimensions) {
    std::swap(dimension.input_stride, dimension.output_stride);
    std::swap(dimension.axis.input, dimension.axis.output);
    dimension.size = dimension.axis.input;
    dimension.axis.pad *= -1;
  }
}

}  // namespace

Dims pad_output_sizes(const Dims& input, const Dims& before, const Dims& after) {
  if (input.empty()) throw InvalidArgument("input must have at least one axis");
  element_count(input, "input");
  const Dims befores = signed_padding(before, input.size());
  const Dims afters = signed_padding(after, input.size());
  Dims sizes;
  for (std::size_t axis = 0; axis < input.size(); ++axis) {
    sizes.push_back(checked_multiply_add(input[axis], 1, befores[axis] + afters[axis], "the padded input"));
    if (sizes[axis] < 0) {
      throw InvalidArgument("padding (" + join({befores[axis], afters[axis]}, ',') + ") crops more than the " +
                            std::to_string(input[axis]) + " elements of axis " + std::to_string(axis));
    }
  }
  return sizes;
}

Dims sliding_window_output_sizes(const Dims& input, const Dims& size, const Window& window) {
  check_image(input);
  const Dims taps = per_axis(size, 2, 1, "window");
  const Window full = expanded(window, 2);
  return {input[0], input[1], axis_of(full, 0, input[2], taps[0]).output, axis_of(full, 1, input[3], taps[1]).output,
          taps[0],  taps[1]};
}

void validate(const Pad& problem) {
  const Dims& input = problem.input.sizes;
  const DType dtype = problem.input.dtype;
  pad_output_sizes(input, problem.before, problem.after);
  if (problem.backward && !is_floating(dtype)) throw InvalidArgument("only a floating-point dtype has a gradient");
  if (problem.value != 0 && problem.mode != PaddingMode::zeros) throw InvalidArgument("value needs the constant mode");
  if (const u64 fill = fill_of(problem); !is_floating(dtype) && read_element(dtype, &fill, 0) != problem.value) {
    throw InvalidArgument("value (" + real_text(problem.value) + ") does not fit in " + name_of(dtype, dtype_names));
  }
  const Dims before = signed_padding(problem.before, input.size());
  const Dims after = signed_padding(problem.after, input.size());
  for (std::size_t axis = 0; axis < input.size(); ++axis) {
    if (const i64 pad = std::max(before[axis], after[axis]); pad > 0) {
      check_padding(problem.mode, pad, source_size(problem, input[axis], before[axis], after[axis]),
                    "axis " + std::to_string(axis));
    }
  }
}

void validate(const SlidingWindow& problem) {
  const Dims& output = problem.output.sizes;
  if (output.size() != 6) {
    throw InvalidArgument("output (" + join(output) + ") must be batch x channels x 2 positions x 2 window sizes");
  }
}

Work work_of(const Pad& problem) { return {.bytes = gather::gather_of(problem).bytes()}; }
Work work_of(const SlidingWindow& problem) { return {.bytes = gather::gather_of(problem).bytes()}; }

i64 Gather::inputs() const {
  i64 count = 1;
  for (const Dimension& dimension : dimensions) count *= dimension.size;
  return count;
}

i64 Gather::outputs() const {
  i64 count = 1;
  for (const Dimension& dimension : dimensions) count *= dimension.axis.output * dimension.axis.taps;
  return count;
}

Gather gather::gather_of(const Pad& problem) {
  const std::size_t rank = problem.input.sizes.size();
  const Dims before = signed_padding(problem.before, rank);
  const Dims after = signed_padding(problem.after, rank);
  Gather gather = without_dimensions(problem);
  gather.fill = fill_of(problem);
  for (std::size_t axis = 0; axis < rank; ++axis) {
    Dimension& dimension = gather.dimensions.emplace_back(dimension_of(problem, axis));
    dimension.axis.pad = before[axis];
    if (std::max(before[axis], after[axis]) <= 0) continue;
    dimension.axis.outside = static_cast<Outside>(problem.mode);
    dimension.axis.input = source_size(problem, dimension.size, before[axis], after[axis]);
    if (problem.mode == PaddingMode::circular) dimension.first = std::max<i64>(-before[axis], 0);
    dimension.axis.pad += dimension.first;
  }
  return gather;
}

Gather gather::gather_of(const SlidingWindow& problem) {
  const std::size_t rank = problem.input.sizes.size() - 2;
  const Dims stride = per_axis(problem.window.stride, rank, 1, "stride");
  const Dims dilation = per_axis(problem.window.dilation, rank, 1, "dilation");
  const Dims pad = signed_padding(problem.window.pad_before, rank);
  Gather gather = without_dimensions(problem);
  for (std::size_t axis = 0; axis < rank + 2; ++axis) {
    Dimension& dimension = gather.dimensions.emplace_back(dimension_of(problem, axis));
    if (axis < 2) continue;
    dimension.axis.taps = problem.output.sizes[axis + rank];
    dimension.axis.stride = stride[axis - 2];
    dimension.axis.dilation = dilation[axis - 2];
    dimension.axis.pad = pad[axis - 2];
    // A step that is never taken could be any size.
    if (dimension.axis.taps == 1) dimension.axis.dilation = 1;
    if (dimension.axis.output == 1) dimension.axis.stride = 1;
    dimension.tap_stride = step_of(problem.output, axis + rank);
    dimension.tap_period = dimension.axis.stride / std::gcd(dimension.axis.stride, dimension.axis.dilation);
  }
  return gather;
}

Gather gather::simplified(Gather gather) {
  if (gather.backward && gather.dtype == gather.output_dtype && std::ranges::all_of(gather.dimensions, is_reversible))
    reverse(gather);
  std::vector<Dimension> given = std::exchange(gather.dimensions, {});
  std::erase_if(given, [](const Dimension& dimension) { return dimension.is_plain() && dimension.size == 1; });
  std::ranges::stable_sort(given, std::greater{}, [](const Dimension& one) { return std::abs(one.input_stride); });
  for (const Dimension& inner : given) {
    Dimension* outer = gather.dimensions.empty() ? nullptr : &gather.dimensions.back();
    if (outer != nullptr && outer->is_plain() && inner.is_plain() &&
        outer->input_stride == inner.size * inner.input_stride &&
        outer->output_stride == inner.size * inner.output_stride) {
      const i64 size = outer->size * inner.size;
      *outer = inner;
      outer->size = outer->axis.input = outer->axis.output = size;
    } else {
      gather.dimensions.push_back(inner);
    }
  }
  if (gather.dimensions.empty()) gather.dimensions.emplace_back();
  return gather;
}

}  // namespace chanwise
