// The geometry of a sliding window.
#pragma once

#include <cstdint>
#include <string>

#include "chanwise/window.h"
#include "core/line.h"
#include "device/axis.h"

namespace chanwise {

/// One value for each of `rank` axes, from none (which stands for `least`), one or that many. Errors use `name`.
Dims per_axis(const Dims& given, std::size_t rank, std::int64_t least, const char* name);

/// The same for padding that may be negative.
Dims signed_padding(const Dims& given, std::size_t rank);

/// `window` with one value per axis in every field. Throws if a field has the wrong length or a value is out of range.
Window expanded(const Window& window, std::size_t rank);

/// Throws unless an axis of `size` elements can serve so much padding at either end in this mode.
void check_padding(PaddingMode mode, std::int64_t pad, std::int64_t size, const std::string& axis);

/// One axis of an expanded window. Throws if the filter is empty or does not fit in the padded input.
Axis axis_of(const Window& window, std::size_t axis, std::int64_t input, std::int64_t taps);

/// On one axis of a filter, a window or a patch.
inline constexpr std::int64_t taps_limit = 1 << 24;

/// The distance from a filter's first tap to just past its last. Throws unless it has from 1 to `taps_limit` taps.
std::int64_t span_of(std::int64_t taps, std::int64_t dilation);

/// How far the last window reaches beyond the input.
std::int64_t overhang_of(const Axis& axis);

struct Range {
  std::int64_t begin;
  std::int64_t end;
};

/// The outputs for which `tap` meets the input rather than the padding. `end` is never below `begin`.
Range outputs_inside(const Axis& axis, std::int64_t tap);

/// The outputs for which `tap` meets anything but zero padding.
Range outputs_reading(const Axis& axis, std::int64_t tap);

/// How many pairs of an output and a tap that makes. For thousands of taps it is an estimate.
double meetings_of(const Axis& axis);

}  // namespace chanwise
