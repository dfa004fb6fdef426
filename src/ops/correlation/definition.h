// One result from the definition, for the GPU and the CPU alike. The fast kernels multiply by zeros that stand for
// nothing, so they ask here for any result that comes out as NaN or Inf.
#pragma once

#include "device/arithmetic.h"
#include "ops/correlation/geometry_parameters.h"

// Unrolled, these loops would be most of a fast kernel's code.
#if defined(__CUDACC_RTC__) || defined(__HIPCC_RTC__)
#define CHANWISE_ROLLED _Pragma("unroll 1")
#else
#define CHANWISE_ROLLED
#endif

namespace chanwise::correlation {

struct Pixel {
  i64 row;
  i64 column;
};

/// The derivative of |own - other| by own, times `gradient`.
template <class Sum>
constexpr Sum signed_by(Sum own, Sum other, Sum gradient) {
  return own > other ? gradient : own < other ? -gradient : 0;
}

/// A `Reader` gives the element at an offset, as a Sum.
template <class Sum, class Reader>
struct Definition {
  const Geometry& geometry;
  const Side& side;
  bool difference;
  Reader own;
  Reader other;
  Reader volume;

  [[nodiscard]] constexpr Sum output(i64 image, Pixel entry, Pixel position) const {
    constexpr int run = 32;  // sums of short runs keep the rounding error small
    const Axis& down = geometry.axes[0].window;
    const Axis& across = geometry.axes[1].window;
    Sum sum = 0;
    CHANWISE_ROLLED
    for (i64 row_tap = 0; row_tap < down.taps; ++row_tap) {
      CHANWISE_ROLLED
      for (i64 column_tap = 0; column_tap < across.taps; ++column_tap) {
        const Pixel at{position.row * down.stride - down.pad + row_tap * down.dilation,
                       position.column * across.stride - across.pad + column_tap * across.dilation};
        const Pixel there = shifted(at, entry);
        if (!difference && !(contains(at) && contains(there))) continue;
        CHANWISE_ROLLED
        for (i64 first = 0; first < geometry.channels && !is_nan(sum); first += run) {  // a NaN is final
          Sum part = 0;
          CHANWISE_ROLLED
          for (i64 channel = first; channel < lesser(first + run, geometry.channels); ++channel) {
            const Sum a = value(own, side.own, image, channel, at);
            const Sum b = value(other, side.other, image, channel, there);
            part += !difference ? a * b : a > b ? a - b : b - a;
          }
          sum += part;
        }
      }
    }
    return sum / static_cast<Sum>(geometry.divisor);
  }

  [[nodiscard]] constexpr Sum gradient(i64 image, i64 channel, Pixel at) const {
    const Sum a = difference ? value(own, side.own, image, channel, at) : 0;
    Sum sum = 0;
    CHANWISE_ROLLED
    for (Pixel entry{}; entry.row < geometry.axes[0].patch && !is_nan(sum); ++entry.row) {
      Sum part = 0;
      CHANWISE_ROLLED
      for (entry.column = 0; entry.column < geometry.axes[1].patch; ++entry.column) {
        const Pixel there = shifted(at, entry);
        if (!difference && !contains(there)) continue;
        const Sum b = value(other, side.other, image, channel, there);
        for_each_window(side.is_second ? there : at, [&](Pixel position) {
          const Sum dy = volume[offset_of(image, entry, position)];
          part += difference ? signed_by(a, b, dy) : dy * b;
        });
      }
      sum += part;
    }
    return sum / static_cast<Sum>(geometry.divisor);
  }

  [[nodiscard]] constexpr i64 offset_of(i64 image, Pixel entry, Pixel position) const {
    const VolumeStrides& strides = side.volume;
    return strides.first_entry + strides.image.offset_of(image) + entry.row * strides.entry[0] +
           entry.column * strides.entry[1] + position.row * strides.spatial[0] + position.column * strides.spatial[1];
  }

  [[nodiscard]] static constexpr i64 offset_of(const ImageStrides& strides, i64 image, i64 channel, Pixel at) {
    return strides.image.offset_of(image) + channel * strides.channel + at.row * strides.spatial[0] +
           at.column * strides.spatial[1];
  }

  [[nodiscard]] constexpr bool contains(Pixel at) const {
    return at.row >= 0 && at.row < geometry.axes[0].window.input && at.column >= 0 &&
           at.column < geometry.axes[1].window.input;
  }

  [[nodiscard]] constexpr Sum value(const Reader& reader, const ImageStrides& strides, i64 image, i64 channel,
                                    Pixel at) const {
    return contains(at) ? reader[offset_of(strides, image, channel, at)] : 0;
  }

  [[nodiscard]] constexpr Pixel shifted(Pixel at, Pixel entry) const {
    return {at.row + side.first_shift[0] + entry.row * geometry.axes[0].patch_dilation,
            at.column + side.first_shift[1] + entry.column * geometry.axes[1].patch_dilation};
  }

  /// The positions of the windows that hold a pixel of the first image.
  template <class Visit>
  constexpr void for_each_window(Pixel at, const Visit& visit) const {
    const auto finds = [](const Axis& axis, i64 place, i64 tap, i64& position) {
      position = place + axis.pad - tap * axis.dilation;
      if (position < 0 || (axis.stride > 1 && take_from(position, axis.stride) != 0)) return false;
      return position < axis.output;
    };
    Pixel position{};
    CHANWISE_ROLLED
    for (i64 row_tap = 0; row_tap < geometry.axes[0].window.taps; ++row_tap) {
      if (!finds(geometry.axes[0].window, at.row, row_tap, position.row)) continue;
      CHANWISE_ROLLED
      for (i64 column_tap = 0; column_tap < geometry.axes[1].window.taps; ++column_tap) {
        if (finds(geometry.axes[1].window, at.column, column_tap, position.column)) visit(position);
      }
    }
  }
};

}  // namespace chanwise::correlation
