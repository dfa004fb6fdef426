// How a batch norm's kernels see their operands, and how they share them out. walk_parameters.h has the terms.
#pragma once

#include <optional>
#include <span>

#include "ops/norm/problem.h"
#include "ops/norm/streaming/walk_parameters.h"

namespace chanwise::norm {

/// Images of one shape, as groups of matrices.
struct Matrix {
  enum class Rows : std::uint8_t { pixels, images, vectors };

  Rows kind = Rows::pixels;
  DType dtype = DType::float32;
  int grain = 1;
  int fold = 1;  // pixels in a row
  i64 run = 1;   // neighbouring elements of a row that share a channel
  int turn = 0;  // with both layouts: the pixels that a thread takes together
  i64 channels = 0, pixels = 0, groups = 0, rows = 0, lanes = 0;

  /// Columns in a lane.
  [[nodiscard]] int width() const { return run % grain == 0 ? 1 : grain; }
  [[nodiscard]] bool is_planar(const View& image) const;
  [[nodiscard]] Steps steps_of(const View& image) const;
};

/// Whether the kernels can take an image as it is, if they have the channels inside or the pixels.
bool is_streamable(const View& image, bool channels_inside);

/// The most that a thread transposes, if the images have both layouts.
struct Patch {
  int channels, pixels;
};

/// None unless each image is streamable, and those of both layouts move in vectors. `channels_inside` is for images
/// that are streamable either way. With `by_image`, a group is an image.
std::optional<Matrix> matrix_of(const Shape& shape, std::span<const View> images, bool channels_inside, bool by_image,
                                Patch most);

/// What a kernel does, as far as its tiling depends on that.
struct Footprint {
  int threads = 0;
  int resident_blocks = 0;
  int unroll = 0;
  int images = 0;  // that it reads or writes
  int fields = 0;  // that it sums for each channel
  int turns = 0;   // for each block, or 0 for as many as let all blocks run in a few waves
  int planar_images = 0;
  int planar_results = 0;  // of those
};

struct Tiling {
  Walk walk;
  double estimate_us = 0;
};

Tiling tiling_of(const Matrix& matrix, const Footprint& footprint, const Request& request);

/// With all that follows from its arrangement.
Block block_of(int threads, int lanes, int depth, int width, int span);

}  // namespace chanwise::norm
