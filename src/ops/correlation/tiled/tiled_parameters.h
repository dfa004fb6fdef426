// The tiles of the banded and direct kernels, in the terms that they share with their planner.
//
// A dilated patch splits each axis into phases that never meet. Within one, pixel m of a block's *own* tile meets pixel
// m * slope + e of its *other* tile under entry e. Stride and dilation are then only a matter of where a tile's pixels
// come from. A block takes one phase of the rows, and one or all of the columns. A large patch is taken in sections.
#pragma once

#include "device/arithmetic.h"
#include "ops/correlation/geometry_parameters.h"

namespace chanwise::correlation::tiled {

/// A tile lies in shared memory as planes, which have 16 bytes for each pixel. A group of channels fills one or more.
inline constexpr int group_channels = 8;
inline constexpr int pixel_bytes = 16;
/// Asynchronous copies take this many columns, of one channel or entry.
inline constexpr int copied_columns = 4;
/// A warp on tensor cores takes two rows of this many pixels.
inline constexpr int band_columns = 8;
/// A thread of the direct backward kernel takes this many channels.
inline constexpr int thread_channels = 16;

/// The distance between the rows of a stage. An odd number of 16 bytes keeps a diagonal in different banks.
constexpr int stage_pitch(int row_bytes) { return round_up(row_bytes, 32) + 16; }

/// What is compiled in.
struct Shape {
  bool backward = false;
  bool tensor_cores = false;
  bool windowed = false;      // whether the window is more than a pixel
  bool layers_inner = false;  // whether the result's entries or channels are innermost
  int element_bytes = 0;
  int rows = 0;
  int columns = 0;  // of one phase
  int phases = 1;   // of the columns
  int row_slope = 1;
  int column_slope = 1;
  int section_rows = 0;
  int section_columns = 0;
  int lead = 0;         // columns that the other tile starts early, to be aligned
  int channels = 0;     // that are in shared memory at once
  int thread_rows = 2;  // of pixels
  int team_rows = 0;    // in the forward pass a section's rows are shared among teams of threads
  // Whether these are copied asynchronously, and so keep their columns innermost.
  bool copies_tiles = false;
  bool copies_volume = false;

  [[nodiscard]] constexpr int width() const { return columns * phases; }
  [[nodiscard]] constexpr int pixels() const { return rows * width(); }
  [[nodiscard]] constexpr int entries() const { return section_rows * section_columns; }
  [[nodiscard]] constexpr int sum_bytes() const { return greater(element_bytes, 4); }

  [[nodiscard]] constexpr int groups() const { return channels / group_channels; }
  [[nodiscard]] constexpr int group_planes() const { return (tensor_cores ? element_bytes : sum_bytes()) / 2; }
  [[nodiscard]] constexpr int planes() const { return groups() * group_planes(); }

  [[nodiscard]] constexpr int team_threads() const { return tensor_cores ? 2 * pixels() : pixels() / thread_rows; }
  [[nodiscard]] constexpr int teams() const {
    return !backward ? section_rows / team_rows : tensor_cores ? 1 : channels / thread_channels;
  }
  [[nodiscard]] constexpr int threads() const { return teams() * team_threads(); }

  /// The other pixels that a row of a warp's own meet, in whole matrices.
  [[nodiscard]] constexpr int band_width() const {
    return round_up((band_columns - 1) * column_slope + lead + section_columns, backward ? 16 : 8);
  }
  [[nodiscard]] constexpr int other_rows() const { return (rows - 1) * row_slope + section_rows; }
  [[nodiscard]] constexpr int other_columns() const {
    return tensor_cores ? (columns - band_columns) * column_slope + band_width()
                        : round_up((columns - 1) * column_slope + lead + section_columns, 2);
  }
  [[nodiscard]] constexpr int other_pixels() const { return other_rows() * other_columns() * phases; }

  /// Planes are skewed so that the groups of one pixel fall into different banks.
  [[nodiscard]] constexpr int plane_bytes(int tile_pixels) const {
    if (copies_tiles) return group_channels * stage_pitch(tile_pixels * element_bytes);
    return round_up(tile_pixels * pixel_bytes, 128) + 128 / lesser(groups(), 8);
  }
  [[nodiscard]] constexpr int other_bytes() const { return planes() * plane_bytes(other_pixels()); }

  /// The backward pass has a section of the output's gradient in place of an own tile. A window makes sums of that.
  [[nodiscard]] constexpr int volume_width() const { return width() + (copies_volume ? copied_columns : 0); }
  [[nodiscard]] constexpr int volume_pitch() const {
    return stage_pitch(rows * volume_width() * (windowed ? sum_bytes() : element_bytes));
  }
  [[nodiscard]] constexpr int own_bytes() const {
    return backward ? entries() * volume_pitch() : planes() * plane_bytes(pixels());
  }

  /// The results are staged where the tiles were. A layer of them is an entry or a channel.
  [[nodiscard]] constexpr int layers() const { return backward ? channels : entries(); }
  [[nodiscard]] constexpr int result_pitch() const {
    return stage_pitch((layers_inner ? layers() : pixels()) * sum_bytes());
  }
  /// `rounds` counts the chunks of the forward pass. Copies of the next one need a second place.
  [[nodiscard]] constexpr int shared_bytes(int rounds) const {
    const int places = copies_tiles && !backward && rounds > 1 ? 2 : 1;
    return greater(places * (other_bytes() + own_bytes()), (layers_inner ? pixels() : layers()) * result_pitch());
  }
};

/// The part of an axis that is an argument.
struct Cut {
  int input = 0;
  int results = 0;   // outputs, or inputs in the backward pass
  int own_step = 0;  // between a tile's pixels in their image
  int other_step = 0;
  Divisor phases;  // that different blocks take
  Divisor tiles;
  Divisor sections;
};

struct Parameters {
  Sides sides;
  Cut rows;
  Cut columns;
  Divisor chunks;  // of channels
};

}  // namespace chanwise::correlation::tiled
