#include "core/window.h"

#include <algorithm>
#include <string>

#include "chanwise/error.h"
#include "core/checked.h"
#include "core/view.h"

namespace chanwise {

Dims per_axis(const Dims& given, std::size_t rank, std::int64_t least, const char* name) {
  const auto fail = [&](const std::string& cause) {
    throw InvalidArgument(name + (" (" + join(given, ',') + ") ") + cause);
  };
  if (given.size() > 1 && given.size() != rank) {
    fail("needs one value, or one for each of the " + std::to_string(rank) + " axes");
  }
  Dims values;
  for (std::size_t axis = 0; axis < rank; ++axis) {
    values.push_back(given.empty() ? least : given[std::min(axis, given.size() - 1)]);
    if (values[axis] < least) fail("must be at least " + std::to_string(least));
    if (values[axis] > size_limit) fail("is too large: the limit is 2^60");
  }
  return values;
}

Dims signed_padding(const Dims& given, std::size_t rank) {
  return per_axis(given.empty() ? Dims{0} : given, rank, -size_limit, "padding");
}

Window expanded(const Window& window, std::size_t rank) {
  return {.stride = per_axis(window.stride, rank, 1, "stride"),
          .dilation = per_axis(window.dilation, rank, 1, "dilation"),
          .pad_before = per_axis(window.pad_before, rank, 0, "padding"),
          .pad_after = per_axis(window.pad_after, rank, 0, "padding")};
}

void check_padding(PaddingMode mode, std::int64_t pad, std::int64_t size, const std::string& axis) {
  const std::int64_t needed = mode == PaddingMode::reflect ? pad + 1 : mode == PaddingMode::circular ? pad : 1;
  if (mode == PaddingMode::zeros || size >= needed) return;
  throw InvalidArgument("padding_mode " + name_of(mode, padding_mode_names) + " with padding " + std::to_string(pad) +
                        " needs an input of at least " + std::to_string(needed) + " elements on " + axis +
                        ", but it has " + std::to_string(size));
}

std::int64_t span_of(std::int64_t taps, std::int64_t dilation) {
  if (taps < 1) throw InvalidArgument("weight must have at least one tap on every spatial axis");
  if (taps > taps_limit) {
    throw InvalidArgument("a filter, window or patch may have " + std::to_string(taps_limit) +
                          " taps on an axis, but has " + std::to_string(taps));
  }
  return checked_multiply_add(taps - 1, dilation, 1, "the dilated filter");
}

Axis axis_of(const Window& window, std::size_t axis, std::int64_t input, std::int64_t taps) {
  const std::int64_t span = span_of(taps, window.dilation[axis]);
  const std::int64_t padded =
      checked_multiply_add(input, 1, window.pad_before[axis] + window.pad_after[axis], "the padded input");
  if (padded < span) {
    throw InvalidArgument("on spatial axis " + std::to_string(axis) + " the filter spans " + std::to_string(span) +
                          " elements, but the input with its padding only " + std::to_string(padded));
  }
  return {.input = input,
          .output = (padded - span) / window.stride[axis] + 1,
          .taps = taps,
          .stride = window.stride[axis],
          .dilation = window.dilation[axis],
          .pad = window.pad_before[axis]};
}

std::int64_t overhang_of(const Axis& axis) {
  const std::int64_t end = (axis.output - 1) * axis.stride - axis.pad + span_of(axis.taps, axis.dilation);
  return std::max<std::int64_t>(end - axis.input, 0);
}

Range outputs_inside(const Axis& axis, std::int64_t tap) {
  const std::int64_t shift = axis.pad - tap * axis.dilation;
  const std::int64_t begin = std::max<std::int64_t>(ceil_div(shift, axis.stride), 0);
  const std::int64_t end = std::min<std::int64_t>(ceil_div(axis.input + shift, axis.stride), axis.output);
  return {.begin = begin, .end = std::max(begin, end)};
}

Range outputs_reading(const Axis& axis, std::int64_t tap) {
  return axis.outside == Outside::zeros ? outputs_inside(axis, tap) : Range{.begin = 0, .end = axis.output};
}

double meetings_of(const Axis& axis) {
  constexpr std::int64_t most_samples = 1024;
  const std::int64_t step = ceil_div(axis.taps, most_samples);
  double count = 0;
  for (std::int64_t tap = 0; tap < axis.taps; tap += step) {
    const Range outputs = outputs_reading(axis, tap);
    count += static_cast<double>(outputs.end - outputs.begin) *
             static_cast<double>(std::min<std::int64_t>(step, axis.taps - tap));
  }
  return count;
}

}  // namespace chanwise
