// One axis of the input, and the one or two axes of the output that it becomes.
#pragma once

#include "device/arithmetic.h"
#include "device/axis.h"

namespace chanwise::gather {

/// Strides are in elements, and 0 on an axis of size 1.
struct Dimension {
  i64 size = 1;
  i64 first = 0;  // of the inputs that `axis` counts. Only circular padding leaves any out, as it wraps after a crop.
  Axis axis;
  i64 input_stride = 0;
  i64 output_stride = 0;
  i64 tap_stride = 0;
  i64 tap_period = 1;  // between the taps that meet one input

  /// Whether each output is the input of the same index.
  [[nodiscard]] constexpr bool is_plain() const {
    return !has_windows() && axis.pad == 0 && axis.output == size && axis.input == size;
  }
  /// Otherwise it is only padded or cropped.
  [[nodiscard]] constexpr bool has_windows() const { return axis.taps > 1 || axis.stride > 1; }
};

/// The offsets in the output of the windows' copies of one input. They are evenly spaced.
template <class Index>
class WindowCopies {
 public:
  constexpr WindowCopies(const Dimension& dimension, Index input) {
    const Axis& axis = dimension.axis;
    const auto stride = static_cast<Index>(axis.stride);
    const auto dilation = static_cast<Index>(axis.dilation);
    const auto period = static_cast<Index>(dimension.tap_period);
    const Index place = input + static_cast<Index>(axis.pad);
    const Index last_tap = lesser(static_cast<Index>(axis.taps - 1), quotient(place, dilation));
    const Index beyond = place - static_cast<Index>((axis.output - 1) * axis.stride);
    Index tap = beyond > 0 ? quotient(beyond + dilation - 1, dilation) : 0;
    const Index end = lesser(tap + period, last_tap + 1);
    if (stride > 1 && tap < end && dilation == 1) tap += (place - tap) % stride;
    while (stride > 1 && tap < end && dilation > 1 && (place - tap * dilation) % stride != 0) ++tap;
    if (tap >= end) return;
    const auto output_stride = static_cast<Index>(dimension.output_stride);
    const auto tap_stride = static_cast<Index>(dimension.tap_stride);
    count_ = quotient(last_tap - tap, period) + 1;
    first_ = quotient(place - tap * dilation, stride) * output_stride + tap * tap_stride;
    if (count_ > 1) step_ = period * tap_stride - quotient(period * dilation, stride) * output_stride;
  }

  [[nodiscard]] constexpr Index count() const { return count_; }
  constexpr Index operator[](Index copy) const { return first_ + copy * step_; }

 private:
  // Most divisors are 1, and a test is far cheaper than a division.
  static constexpr Index quotient(Index number, Index divisor) { return divisor == 1 ? number : number / divisor; }

  Index count_ = 0;
  Index first_ = 0;
  Index step_ = 0;
};

/// The same for padding.
template <class Index>
class PaddingCopies {
 public:
  constexpr PaddingCopies(const Dimension& dimension, Index input)
      : lead_(static_cast<Index>(dimension.axis.pad)),
        stride_(static_cast<Index>(dimension.output_stride)),
        places_(dimension.axis.outside, input - static_cast<Index>(dimension.first),
                static_cast<Index>(dimension.axis.input), -lead_, static_cast<Index>(dimension.axis.output) - lead_) {}

  [[nodiscard]] constexpr Index count() const { return places_.count(); }
  constexpr Index operator[](Index copy) const { return (places_[copy] + lead_) * stride_; }

 private:
  Index lead_;
  Index stride_;
  Copies<Index> places_;
};

}  // namespace chanwise::gather
