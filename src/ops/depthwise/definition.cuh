// One result from the definition, read straight from global memory. Coordinates have type Index; offsets are 64-bit.
#pragma once

#include "device/arithmetic.h"
#include "device/ptx.cuh"
#include "ops/depthwise/geometry_parameters.h"

namespace chanwise::depthwise {

inline constexpr bool quantized = is_same<Element, i8>;
using Sum = decltype(widen(Element{}));
using Total = Choose<quantized, int, Sum>;  // of any number of products

template <class Index>
struct Position {
  Index image;
  Index channel;
  Index spatial[3];
};

template <class Index>
__device__ inline i64 offset_of(const Strides& strides, const Position<Index>& at) {
  return at.image * strides.image + at.channel * strides.channel + at.spatial[0] * strides.spatial[0] +
         at.spatial[1] * strides.spatial[1] + at.spatial[2] * strides.spatial[2];
}

/// Whether this output and tap meet an element of the input, and if so which.
template <class Index>
__device__ inline bool meets(const Axis& axis, Index output, Index tap, Index& input) {
  input =
      output * static_cast<Index>(axis.stride) - static_cast<Index>(axis.pad) + tap * static_cast<Index>(axis.dilation);
  input = source_of(axis.outside, input, static_cast<Index>(axis.input));
  if (input < 0) return false;
  if (const auto spread = static_cast<Index>(axis.spread); spread != 1) {
    if (input % spread != 0) return false;
    input /= spread;
  }
  return input < static_cast<Index>(axis.input);
}

/// The taps first, first + step, ... are all that can meet an input for one output.
template <class Index>
struct TapRange {
  Index first = 0;
  Index step = 1;

  __device__ TapRange(const Axis& axis, Index output) {
    if (axis.spread == 1 || axis.dilation != 1) return;
    step = static_cast<Index>(axis.spread);
    first = (static_cast<Index>(axis.pad) - output) % step;
    if (first < 0) first += step;
  }
};

/// Stands in for the Regions of a problem that has none.
struct Everywhere {
  template <class Index>
  __device__ bool operator()(const Position<Index>& /*source*/, const Position<Index>& /*at*/) const {
    return true;
  }
};

/// Up to `Count` neighbouring taps of a filter row, and the input columns that they meet for one output. Those are the
/// same in every row, so they are found once, and a row's loads are in flight together.
template <int Count, class Index>
class Columns {
 public:
  __device__ Columns(const Geometry& geometry, Index output, Index first_tap, Index step) {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const Index tap = first_tap + i * step;
      met_[i] = tap < geometry.axes[2].taps && meets(geometry.axes[2], output, tap, columns_[i]);
      input_[i] = columns_[i] * geometry.input.spatial[2];
      any_ = any_ || met_[i];
    }
  }

  [[nodiscard]] __device__ bool any() const { return any_; }

  /// `row` is the input's first column, and `taps` the first of these taps.
  template <class Counts>
  __device__ void add_to(Total& sum, const Element* row, const Element* taps, i64 tap_stride,
                         const Counts& counts) const {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      if (met_[i] && counts(columns_[i]))
        sum += static_cast<Total>(widen(load_global(row + input_[i])) * widen(load_global(taps + i * tap_stride)));
    }
  }

 private:
  Index columns_[Count] = {};
  i64 input_[Count];
  bool met_[Count];
  bool any_ = false;
};

/// The output at `at`, without bias. A larger `Batch` of columns is faster, but takes more registers.
template <class Index, int Batch = 1, class Mask = Everywhere>
__device__ inline Total filter_at(const Geometry& geometry, const Element* input, const Element* weight,
                                  const Position<Index>& at, const Mask& mask = {}) {
  const Axis* axes = geometry.axes;
  const auto summands = static_cast<Index>(geometry.summands);
  Position<Index> tap{};
  Position<Index> source{.image = at.image};
  const TapRange<Index> deep(axes[0], at.spatial[0]), down(axes[1], at.spatial[1]), across(axes[2], at.spatial[2]);
  Total sum = 0;
#pragma unroll 1
  for (tap.spatial[2] = across.first; tap.spatial[2] < axes[2].taps; tap.spatial[2] += Batch * across.step) {
    const Columns<Batch, Index> columns(geometry, at.spatial[2], tap.spatial[2], across.step);
    if (!columns.any()) continue;
    if (is_nan(sum)) return sum;  // a NaN is final
#pragma unroll 1
    for (tap.channel = at.channel * summands; tap.channel < (at.channel + 1) * summands; ++tap.channel) {
      source.channel = tap.channel / static_cast<Index>(geometry.multiplier);
#pragma unroll 1
      for (tap.spatial[0] = deep.first; tap.spatial[0] < axes[0].taps; tap.spatial[0] += deep.step) {
        if (!meets(axes[0], at.spatial[0], tap.spatial[0], source.spatial[0])) continue;
#pragma unroll 1
        for (tap.spatial[1] = down.first; tap.spatial[1] < axes[1].taps; tap.spatial[1] += down.step) {
          if (!meets(axes[1], at.spatial[1], tap.spatial[1], source.spatial[1])) continue;
          columns.add_to(sum, input + offset_of(geometry.input, source),
                         weight + geometry.first_tap + offset_of(geometry.weight, tap),
                         across.step * geometry.weight.spatial[2], [&](Index column) {
                           return mask(Position<Index>{at.image, 0, {source.spatial[0], source.spatial[1], column}},
                                       at);
                         });
        }
      }
    }
  }
  return sum;
}

/// What the output at `at` adds to the gradient of `tap`. The channel of `at` is the filter.
template <class Index, class Mask>
__device__ inline Sum tap_gradient_at(const Geometry& geometry, const Element* input, const Element* gradient,
                                      const Index (&tap)[3], Position<Index> at, const Mask& mask) {
  Position<Index> source{.image = at.image, .channel = at.channel / static_cast<Index>(geometry.multiplier)};
#pragma unroll
  for (int axis = 0; axis < 3; ++axis) {
    if (!meets(geometry.axes[axis], at.spatial[axis], tap[axis], source.spatial[axis])) return 0;
  }
  if (!mask(source, at)) return 0;
  at.channel /= static_cast<Index>(geometry.summands);
  return widen(load_global(input + offset_of(geometry.input, source))) *
         widen(load_global(gradient + offset_of(geometry.output, at)));
}

template <class Index>
__device__ inline void tap_of(const Geometry& geometry, Index result, Index (&tap)[3]) {
  tap[2] = take_from(result, geometry.axes[2].taps);
  tap[1] = take_from(result, geometry.axes[1].taps);
  tap[0] = result;
}

/// What the output at `at` adds to a result, which is `tap` or the bias.
template <class Index, class Mask = Everywhere>
__device__ inline Sum term_at(const PartialSums& sums, const Element* input, const Element* gradient, Index result,
                              const Index (&tap)[3], const Position<Index>& at, const Mask& mask = {}) {
  if (result < sums.taps) return tap_gradient_at(sums.geometry, input, gradient, tap, at, mask);
  return widen(load_global(gradient + offset_of(sums.geometry.output, at)));
}

}  // namespace chanwise::depthwise
