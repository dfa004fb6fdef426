// The lookups in the form that planners and kernels work on. Strides are in elements, and 0 on an axis of size 1.
#pragma once

#include "device/arithmetic.h"

namespace chanwise::lookup {

inline constexpr int most_levels = 8;

struct Point {
  int x = 0;
  int y = 0;
};

/// Its right and bottom edges lie just outside it.
struct Box {
  int left = 0;
  int top = 0;
  int right = 0;
  int bottom = 0;

  /// The empty box that changes nothing when it is joined to another.
  static constexpr Box none() { return {1 << 29, 1 << 29, -(1 << 29), -(1 << 29)}; }

  [[nodiscard]] constexpr bool is_empty() const { return right <= left || bottom <= top; }
  [[nodiscard]] constexpr int width() const { return right - left; }
  [[nodiscard]] constexpr int area() const { return is_empty() ? 0 : width() * (bottom - top); }
  [[nodiscard]] constexpr bool holds(int x, int y) const { return x >= left && x < right && y >= top && y < bottom; }
  /// Counting row by row.
  [[nodiscard]] constexpr Point at(int index) const { return {left + index % width(), top + index / width()}; }

  [[nodiscard]] constexpr Box within(Box other) const {
    const Box common{greater(left, other.left), greater(top, other.top), lesser(right, other.right),
                     lesser(bottom, other.bottom)};
    return common.is_empty() ? none() : common;
  }
  [[nodiscard]] constexpr Box joined(Box other) const {
    return {lesser(left, other.left), lesser(top, other.top), greater(right, other.right),
            greater(bottom, other.bottom)};
  }
};

/// A pixel of any level is a *position* of the pyramid.
struct Level {
  int height = 0;
  int width = 0;
  int start = 0;  // its first position

  [[nodiscard]] constexpr Box box() const { return {0, 0, width, height}; }
  [[nodiscard]] constexpr int position(Point point) const { return start + point.y * width + point.x; }
};

struct Levels {
  int count = 0;
  int positions = 0;
  Level at[most_levels];

  [[nodiscard]] constexpr int level_of(int position) const {
    int level = 0;
    while (level + 1 < count && position >= at[level + 1].start) ++level;
    return level;
  }
};

/// A pyramid is one row.
struct Strides {
  i64 image = 0;
  i64 channel = 0;
  i64 row = 0;
  i64 column = 0;

  [[nodiscard]] constexpr i64 of(i64 image_index, Point pixel) const {
    return image_index * image + pixel.y * row + pixel.x * column;
  }
};

/// The first image.
struct Extents {
  i64 images = 0;
  int channels = 0;
  int pixels = 0;
  Divisor width;

  [[nodiscard]] constexpr Point pixel(int index) const {
    const int x = width.take_from(index);
    return {x, index};
  }
};

struct PyramidGeometry {
  Extents extents;
  Levels levels;
  Strides input;
  Strides output;
};

struct Geometry {
  Extents extents;
  Levels levels;
  double scale = 1;
  Strides first;
  Strides pyramid;
  Strides coords;
  Strides output;
  Strides first_gradient;
  Strides pyramid_gradient;
  Strides coords_gradient;
};

/// A volume's groups are its channels.
struct VolumeGeometry {
  Extents extents;
  int levels = 0;
  int depth = 0;
  Strides volume;
  Strides coords;
  Strides output;
  Strides volume_gradient;
  Strides coords_gradient;
  i64 volume_step = 0;  // along the depth
  i64 gradient_step = 0;
};

}  // namespace chanwise::lookup
