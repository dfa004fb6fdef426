// Where a pixel looks, and how its results follow from the products at the corners of its window. CPU and GPU share it.
//
// All taps of a pixel have the same fractions at a level, so n x n taps need only (n + 1) x (n + 1) corners.
#pragma once

#include "ops/lookup/geometry_parameters.h"

namespace chanwise::lookup {

/// Further out than any window reaches, at any level.
inline constexpr int far_off = -(1 << 28);

/// A NaN or a huge coordinate is `far_off`.
template <class Wide>
constexpr int floor_of(Wide coordinate) {
  if (!(coordinate > far_off && coordinate < -far_off)) return far_off;
  const int whole = static_cast<int>(coordinate);
  return static_cast<Wide>(whole) > coordinate ? whole - 1 : whole;
}

/// The weights of the corners before and after a tap, on one axis.
template <class Sum>
struct Blend {
  Sum before = 0;
  Sum after = 0;

  template <class Wide>
  static constexpr Blend of(Wide coordinate, int level) {
    const int whole = floor_of(coordinate);
    if (whole == far_off) return {};
    const Wide scaled = coordinate * (1 / static_cast<Wide>(1 << level));
    const auto corner = static_cast<Wide>(whole >> level);
    return {static_cast<Sum>(corner + 1 - scaled), static_cast<Sum>(scaled - corner)};
  }

  constexpr Sum operator()(Sum first, Sum second) const { return before * first + after * second; }
};

/// A pixel's coordinates in the second image. In stereo, y is its own row.
template <class Wide>
struct Aim {
  Wide x;
  Wide y;

  [[nodiscard]] constexpr Point centre() const { return {floor_of(x), floor_of(y)}; }
};

/// The shape of a window.
struct Reach {
  int radius = 0;
  bool stereo = false;

  [[nodiscard]] constexpr int taps_across() const { return 2 * radius + 1; }
  [[nodiscard]] constexpr int taps_down() const { return stereo ? 1 : taps_across(); }
  [[nodiscard]] constexpr int taps() const { return taps_across() * taps_down(); }
  [[nodiscard]] constexpr int columns() const { return 2 * radius + 2; }
  [[nodiscard]] constexpr int rows() const { return stereo ? 1 : columns(); }
  [[nodiscard]] constexpr int corners() const { return columns() * rows(); }

  /// The corners, of which some may lie outside the level.
  [[nodiscard]] constexpr Box window(Point centre, int level) const {
    const int left = (centre.x >> level) - radius, top = stereo ? centre.y : (centre.y >> level) - radius;
    return {left, top, left + columns(), top + rows()};
  }

  /// The centres whose windows meet this part of a level.
  [[nodiscard]] constexpr Box centres(Box part, int level) const {
    const int block = 1 << level;
    return {(part.left - radius - 1) * block, stereo ? part.top : (part.top - radius - 1) * block,
            (part.right + radius) * block, stereo ? part.bottom : (part.bottom + radius) * block};
  }
};

/// The order in which pixels that look at neighbouring places follow each other. It cuts the second image into strips
/// of rows, and runs along them to the right and to the left by turns. A *cell* is one column of a strip.
struct Order {
  Level image;
  int strip_rows = 1;
  Box reached;  // No window whose centre lies outside it meets any level.

  static constexpr Order of(const Levels& levels, Reach reach, int strip_rows) {
    Box reached = Box::none();
    for (int level = 0; level < levels.count; ++level) {
      if (levels.at[level].box().is_empty()) continue;
      reached = reached.joined(reach.centres(levels.at[level].box(), level));
    }
    return {levels.at[0], reach.stereo ? 1 : strip_rows, reached};
  }

  [[nodiscard]] constexpr int strip_of(int y) const { return greater(lesser(y, image.height - 1), 0) / strip_rows; }
  [[nodiscard]] constexpr u32 cell_of(int strip, int x) const {
    const int column = greater(lesser(x, image.width - 1), 0);
    return strip * image.width + (strip % 2 == 0 ? column : image.width - 1 - column);
  }

  /// Keys sort by cell, and then by the pixel's index, which is their lower half. Pixels that see nothing come last.
  [[nodiscard]] constexpr u64 key_of(Point centre, int pixel) const {
    const u32 cell = reached.holds(centre.x, centre.y) ? cell_of(strip_of(centre.y), centre.x) : 1U << 31;
    return u64{cell} << 32 | static_cast<u32>(pixel);
  }
  static constexpr int pixel_of(u64 key) { return static_cast<int>(static_cast<u32>(key)); }
};

/// One pixel at one level. `corner(i, j)` is the product at column i and row j of its window, and `tap(index)` the
/// gradient of a result.
template <class Sum>
struct Sampler {
  Reach reach;
  Blend<Sum> across;
  Blend<Sum> down;

  template <class Wide>
  static constexpr Sampler of(Reach reach, Aim<Wide> aim, int level) {
    return {reach, Blend<Sum>::of(aim.x, level), Blend<Sum>::of(aim.y, level)};
  }

  /// Calls `emit(index, result)` for the taps of row j.
  template <class Corner, class Emit>
  constexpr void interpolate(int j, const Corner& corner, const Emit& emit) const {
    Sum before = between_rows(0, j, corner);
    for (int i = 0; i < reach.taps_across(); ++i) {
      const Sum after = between_rows(i + 1, j, corner);
      emit(i * reach.taps_down() + j, across(before, after));
      before = after;
    }
  }

  /// The gradient of the product at a corner. It is never a negative zero.
  template <class Tap>
  [[nodiscard]] constexpr Sum weight(int i, int j, const Tap& tap) const {
    const auto along_row = [&](int row) {
      Sum sum = 0;
      if (i < reach.taps_across()) sum += across.before * tap(i * reach.taps_down() + row);
      if (i > 0) sum += across.after * tap((i - 1) * reach.taps_down() + row);
      return sum;
    };
    if (reach.stereo) return along_row(0);
    Sum sum = 0;
    if (j < reach.taps_down()) sum += down.before * along_row(j);
    if (j > 0) sum += down.after * along_row(j - 1);
    return sum;
  }

  /// Adds this level's part of the coordinates' gradient.
  template <class Corner, class Tap>
  constexpr void add_slopes(int level, const Corner& corner, const Tap& tap, Aim<Sum>& slopes) const {
    const Sum shrink = 1 / static_cast<Sum>(1 << level);
    for (int j = 0; j < reach.taps_down(); ++j) {
      Aim<Sum> row{};
      for (int i = 0; i < reach.taps_across(); ++i) {
        const Sum change = tap(i * reach.taps_down() + j);
        row.x += change * (between_rows(i + 1, j, corner) - between_rows(i, j, corner));
        if (reach.stereo) continue;
        row.y += change * across(corner(i, j + 1) - corner(i, j), corner(i + 1, j + 1) - corner(i + 1, j));
      }
      slopes = {slopes.x + shrink * row.x, slopes.y + shrink * row.y};
    }
  }

  template <class Corner>
  [[nodiscard]] constexpr Sum between_rows(int i, int j, const Corner& corner) const {
    return reach.stereo ? corner(i, j) : down(corner(i, j), corner(i, j + 1));
  }
};

}  // namespace chanwise::lookup
