#include "ops/norm/streaming/tiling.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <numeric>
#include <vector>

#include "ops/shared/cost.h"

namespace chanwise::norm {
namespace {

constexpr int fewest_threads = 256;  // of any block, which must hold all of a channel's lanes
constexpr int sector_bytes = 32;
constexpr int line_bytes = 128;

// Bounds the rounding errors of a thread's sums.
constexpr i64 most_thread_rows = 2048;

// The widest grain, at most `matrix.grain`, at which every lane of every image is aligned.
int aligned_grain(const Matrix& matrix, std::span<const View> images, i64 contiguous) {
  i64 grain = std::gcd<i64>(matrix.grain, contiguous);
  for (const View& image : images) {
    const Steps steps = matrix.steps_of(image);
    for (const i64 step : {steps.group, steps.row, steps.lane, i64{image.alignment / size_of(image.dtype)}}) {
      grain = std::gcd(grain, step);
    }
  }
  return static_cast<int>(grain);
}

Matrix with_pixels_as_rows(Matrix matrix, const Shape& shape, std::span<const View> images, bool by_image) {
  const auto all = [&](const auto& holds) { return std::ranges::all_of(images, holds); };
  const bool is_tall = !by_image && all([&](const View& image) {
    return shape.images == 1 || shape.pixels == 1 || step_of(image, 0) == shape.pixels * *pixel_step_of(image);
  });
  matrix.groups = is_tall ? 1 : shape.images;
  matrix.rows = is_tall ? shape.values() : shape.pixels;
  // A row takes as many pixels as make whole vectors.
  if (matrix.turn == 0 && all([&](const View& image) { return matrix.steps_of(image).row == shape.channels; })) {
    matrix.fold =
        static_cast<int>(std::gcd<i64>(matrix.rows, matrix.grain / std::gcd<i64>(matrix.grain, shape.channels)));
  }
  matrix.rows /= matrix.fold;
  matrix.grain = aligned_grain(matrix, images, shape.channels * matrix.fold);
  matrix.lanes = shape.channels * matrix.fold / matrix.grain;
  return matrix;
}

// With narrower vectors, a copy into the other layout is faster.
std::optional<Matrix> with_both_layouts(Matrix matrix, const Shape& shape, std::span<const View> images, bool by_image,
                                        Patch most) {
  constexpr int fewest = 4;  // elements in a vector
  if (shape.values() > std::numeric_limits<int>::max() / 2) return std::nullopt;
  std::vector<View> inside;
  i64 turn = std::gcd<i64>(std::min(matrix.grain, most.pixels), shape.pixels);
  for (const View& image : images) {
    if (is_streamable(image, true)) {
      inside.push_back(image);
      continue;
    }
    if (!is_streamable(image, false)) return std::nullopt;
    for (const i64 step :
         std::array<i64, 3>{step_of(image, 0), step_of(image, 1), image.alignment / size_of(image.dtype)}) {
      turn = std::gcd(turn, step);
    }
  }
  matrix.turn = static_cast<int>(turn);
  matrix.grain = std::min(matrix.grain, most.channels);
  matrix = with_pixels_as_rows(matrix, shape, inside, by_image);
  return std::min(matrix.turn, matrix.grain) >= fewest ? std::optional(matrix) : std::nullopt;
}

std::optional<Matrix> with_images_as_rows(Matrix matrix, const Shape& shape, std::span<const View> images) {
  const auto has_gaps = [&](const View& image) { return shape.channels > 1 && step_of(image, 1) != shape.pixels; };
  if (std::ranges::any_of(images, has_gaps)) return std::nullopt;
  matrix.kind = Matrix::Rows::images;
  matrix.groups = 1;
  matrix.rows = shape.images;
  matrix.run = shape.pixels;
  matrix.grain = aligned_grain(matrix, images, shape.channels * shape.pixels);
  // A lane within one plane has a fraction of the numbers to hold and to add up, which is worth half a vector.
  if (const i64 within = std::gcd<i64>(matrix.grain, shape.pixels);
      2 * within * size_of(matrix.dtype) >= max_alignment) {
    matrix.grain = static_cast<int>(within);
  }
  matrix.lanes = shape.channels * shape.pixels / matrix.grain;
  if (matrix.run / std::gcd<i64>(matrix.run, matrix.grain) > fewest_threads) return std::nullopt;
  return matrix;
}

Matrix with_vectors_as_rows(Matrix matrix, const Shape& shape, std::span<const View> images) {
  matrix.kind = Matrix::Rows::vectors;
  matrix.groups = shape.images;
  matrix.lanes = shape.channels;
  matrix.run = matrix.grain = aligned_grain(matrix, images, shape.pixels);
  matrix.rows = shape.pixels / matrix.grain;
  return matrix;
}

double share_used(i64 whole, i64 part) {
  return static_cast<double>(whole) / static_cast<double>(round_up(whole, part));
}

// Whether planes start within a sector, which slows the stores to them.
bool splits_sectors(const Matrix& matrix) { return matrix.pixels * size_of(matrix.dtype) % sector_bytes != 0; }

// Memory sets the pace, as long as enough loads are in flight.
double walk_us(const Matrix& matrix, const Footprint& footprint, const Walk& walk, const Gpu& gpu) {
  constexpr double share_of_peak = 0.9;
  constexpr double saturating_share = 0.6;  // of the loads that can be in flight
  const Block& block = walk.block;
  const int piece_bytes = matrix.grain * size_of(matrix.dtype);
  const int run_bytes = (block.rows_are_neighbours ? block.depth : block.lanes) * piece_bytes;
  const double waste = walk.tiles.value == 1 && !block.rows_are_neighbours ? 0
                       : run_bytes % line_bytes == 0                       ? 0.2 * sector_bytes
                       : run_bytes % sector_bytes == 0                     ? 0.5 * sector_bytes
                                                                           : sector_bytes;
  const auto all_parts = static_cast<double>(walk.parts.value) * walk.groups;
  const double image_bytes = static_cast<double>(walk.groups * walk.rows * walk.lanes) * piece_bytes;
  const double part_bytes = all_parts * walk.slots * footprint.fields * size_of(sum_type_of(matrix.dtype));
  const double passes = matrix.turn == 0
                            ? footprint.images * (1 + waste / run_bytes)
                            : 1.05 * footprint.images + (splits_sectors(matrix) ? 0.4 : 0) * footprint.planar_results;
  const double streaming_us = passes * image_bytes / (share_of_peak * gpu.bytes_per_us);

  const double busy = share_used(walk.lanes, block.lanes) * block.lanes * block.depth / footprint.threads *
                      share_used(walk.rows, i64{footprint.unroll} * block.depth);
  const double waves = all_parts * walk.tiles.value / (gpu.multiprocessors * footprint.resident_blocks);
  const double last = waves - std::floor(waves);
  const auto slowness = [&](double fill) { return std::max(1.0, saturating_share / fill) * (1.1 - 0.1 * fill); };
  const double stretch = (std::floor(waves) * slowness(busy) + (last > 0 ? last * slowness(last * busy) : 0)) / waves;
  const double block_us = footprint.fields > 0 ? 1 : 0.1;  // at its start and its end, when it moves nothing
  return launch_us + streaming_us * stretch + std::ceil(waves) * block_us + 4 * part_bytes / gpu.bytes_per_us;
}

std::vector<Block> blocks_for(const Matrix& matrix, const Footprint& footprint) {
  std::vector<Block> blocks;
  if (matrix.kind == Matrix::Rows::vectors) {
    for (int depth = 4; depth <= footprint.threads; depth *= 2) {
      blocks.push_back(block_of(footprint.threads, footprint.threads / depth, depth, 1, 1));
      blocks.back().rows_are_neighbours = true;
      blocks.back().neighbours = Divisor::of(depth);
    }
    return blocks;
  }
  if (matrix.turn > 0) {
    // The less a warp takes of a pixel, the more it takes of a plane.
    const bool favours_planes =
        2 * footprint.planar_images > footprint.images || (footprint.planar_results > 0 && splits_sectors(matrix));
    const int run_bytes = favours_planes ? sector_bytes : 2 * sector_bytes;
    const int lanes = even_part(matrix.lanes, run_bytes / (matrix.grain * size_of(matrix.dtype)));
    return {block_of(footprint.threads, lanes, footprint.threads / lanes, matrix.width(), 1)};
  }
  const auto unit = static_cast<int>(matrix.run / std::gcd<i64>(matrix.run, matrix.grain));  // has whole channels
  const auto span = static_cast<int>(matrix.run * matrix.width() / matrix.grain);
  for (int lanes = unit; lanes <= std::min<i64>(footprint.threads, matrix.lanes); lanes += unit) {
    blocks.push_back(block_of(footprint.threads, lanes, footprint.threads / lanes, matrix.width(), span));
  }
  return blocks;
}

}  // namespace

bool Matrix::is_planar(const View& image) const { return turn > 0 && !is_streamable(image, true); }

Steps Matrix::steps_of(const View& image) const {
  const i64 image_step = step_of(image, 0);
  if (is_planar(image)) {
    const i64 plane_step = step_of(image, 1);
    return {
        .group = groups > 1 ? image_step : 0, .lane = grain * plane_step, .image = image_step, .column = plane_step};
  }
  if (kind == Rows::images) return {.row = image_step, .lane = grain};
  if (kind == Rows::vectors) return {.group = image_step, .row = grain, .lane = step_of(image, 1)};
  const bool has_pixels = element_count(sizes_from(image.sizes, 2)) > 1;
  return {.group = groups > 1 ? image_step : 0,
          .row = fold * (has_pixels ? pixel_step_of(image).value_or(0) : image_step),
          .lane = grain};
}

bool is_streamable(const View& image, bool channels_inside) {
  const std::optional<i64> pixel_step = pixel_step_of(image);
  return channels_inside ? pixel_step && (image.sizes[1] == 1 || step_of(image, 1) == 1) : pixel_step == 1;
}

std::optional<Matrix> matrix_of(const Shape& shape, std::span<const View> images, bool channels_inside, bool by_image,
                                Patch most) {
  const DType dtype = images.front().dtype;
  const Matrix blank{
      .dtype = dtype, .grain = max_alignment / size_of(dtype), .channels = shape.channels, .pixels = shape.pixels};
  const auto all_have = [&](bool inside) {
    return std::ranges::all_of(images, [&](const View& image) { return is_streamable(image, inside); });
  };
  if (!all_have(channels_inside)) channels_inside = !channels_inside;
  if (!all_have(channels_inside)) return with_both_layouts(blank, shape, images, by_image, most);
  if (channels_inside) return with_pixels_as_rows(blank, shape, images, by_image);
  // Either way, a thread should have several rows.
  const Matrix planes = with_vectors_as_rows(blank, shape, images);
  const auto batch = by_image ? std::nullopt : with_images_as_rows(blank, shape, images);
  return batch && batch->rows * batch->grain * 8 >= planes.rows * planes.grain / 8 ? *batch : planes;
}

Block block_of(int threads, int lanes, int depth, int width, int span) {
  const int slots = lanes * width / span;
  const auto team = static_cast<int>(std::bit_floor(static_cast<unsigned>(std::clamp(threads / slots, 1, 32))));
  // Lone threads read a lane's columns side by side, and teams read rows.
  const int padding = team == 1 ? 4 : 1;
  return {.lanes = lanes,
          .depth = depth,
          .neighbours = Divisor::of(lanes),
          .span = Divisor::of(span),
          .slots = slots,
          .team = Divisor::of(team),
          .pitch = threads + padding};
}

Tiling tiling_of(const Matrix& matrix, const Footprint& footprint, const Request& request) {
  const Gpu& gpu = *request.gpu;
  constexpr int usual_batch = 64;
  Walk walk{.rows = matrix.rows,
            .lanes = matrix.lanes,
            .groups = request.batch_invariant ? usual_batch : static_cast<int>(matrix.groups),
            .slots = static_cast<int>(matrix.channels * matrix.fold),
            .channels = Divisor::of(static_cast<int>(matrix.channels)),
            .pixels = Divisor::of(matrix.turn > 0 ? static_cast<int>(matrix.pixels) : 1)};
  const i64 resident = i64{gpu.multiprocessors} * footprint.resident_blocks;
  // A walk this short is over sooner if each block starts just once.
  const bool is_short = walk.groups * walk.rows * walk.lanes <= 4 * resident * footprint.threads * footprint.unroll;
  const int turns = is_short ? 0 : footprint.turns;
  Tiling best{.estimate_us = std::numeric_limits<double>::infinity()};
  for (const Block& block : blocks_for(matrix, footprint)) {
    walk.block = block;
    walk.tiles = Divisor::of(static_cast<int>(ceil_div(matrix.lanes, block.lanes)));
    const i64 batches = ceil_div(matrix.rows, i64{footprint.unroll} * block.depth);
    const i64 columns = i64{walk.tiles.value} * walk.groups;
    const i64 fewest = footprint.fields > 0 ? ceil_div(batches * footprint.unroll, most_thread_rows) : 1;
    for (const i64 waves : {1, 2, 3, 4, 8}) {
      const i64 wanted = turns > 0 ? ceil_div(batches, turns) : waves * resident / columns;
      const i64 parts = std::clamp(std::min(wanted, most_looping_blocks / columns), fewest, batches);
      walk.turns = ceil_div(batches, parts);
      // Blocks that all run at once then sweep the memory together, as those that come one after another do anyway.
      walk.interleaved = waves == 1 && turns == 0;
      walk.parts = Divisor::of(static_cast<int>(walk.interleaved ? parts : ceil_div(batches, walk.turns)));
      const double estimate = walk_us(matrix, footprint, walk, gpu);
      if (estimate < best.estimate_us) best = {.walk = walk, .estimate_us = estimate};
    }
  }
  best.walk.groups = static_cast<int>(matrix.groups);
  return best;
}

}  // namespace chanwise::norm
