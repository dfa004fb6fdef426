#include "ops/tile_layout.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>

namespace chanwise {
namespace {

constexpr int bank_groups = 8;  // of one block each

int conflicts_of(MatrixRows rows, int row_blocks, int image_blocks) {
  std::array<int, bank_groups> hits{};
  for (int piece = 0; piece < 8; ++piece) {
    const int image = piece & ((1 << rows.image_bits) - 1);
    ++hits[(image * image_blocks + (piece >> rows.image_bits) * rows.strip_distance * row_blocks) % bank_groups];
  }
  return std::ranges::max(hits);
}

int grain_of(const TiledTensor& tensor, const TileSizes& size, int innermost) {
  if (tensor.stride[innermost] != 1) return 1;
  // Tiles of rows overlap by their halos, so they start anywhere.
  if (innermost == row_axis && size[row_axis] != tensor.extent[row_axis]) return 1;
  i64 lengths = block_columns | tensor.alignment / 2 | tensor.extent[innermost] | size[innermost];
  for (int axis = 0; axis < tile_axes; ++axis) lengths |= axis == innermost ? 0 : tensor.stride[axis];
  return static_cast<int>(lengths & -lengths);
}

// How many elements of the tile are neighbours in global memory.
double run_length(const TileCopy& copy, const TileSizes& size) {
  double run = 1;
  for (int place = 0; place < tile_axes; ++place) {
    const int axis = axis_in_place(copy.innermost, place);
    if (static_cast<double>(std::abs(copy.layout.stride[axis])) > run) break;
    run *= size[axis];
  }
  return run;
}

}  // namespace

int TiledTensor::innermost() const {
  int best = column_axis;
  for (const int axis : {row_axis, channel_axis}) {
    if (stride[axis] != 0 && (extent[best] == 1 || std::abs(stride[axis]) < std::abs(stride[best]))) best = axis;
  }
  return best;
}

Plane plane_of(const TileSizes& size, MatrixRows rows) {
  Plane best{.conflicts = bank_groups + 1};
  const int blocks = ceil_div(size[column_axis], block_columns);
  for (int row_blocks = blocks; row_blocks <= blocks + 1; ++row_blocks) {
    for (int gap = 0; gap < (rows.image_bits == 0 ? 1 : bank_groups) && best.conflicts > 1; ++gap) {
      const int image_blocks = size[row_axis] * row_blocks + gap;
      const int conflicts = conflicts_of(rows, row_blocks, image_blocks);
      if (conflicts >= best.conflicts) continue;
      best = {.row_pitch = row_blocks * block_bytes,
              .image_pitch = image_blocks * block_bytes,
              .bytes = size[image_axis] * image_blocks * block_bytes,
              .conflicts = conflicts};
    }
  }
  return best;
}

TileCopy tile_copy(const TiledTensor& tensor, const TileSizes& size, const Plane& plane, int channel_pitch,
                   int threads) {
  const int innermost = tensor.innermost();
  TileCopy copy{.innermost = innermost,
                .grain = grain_of(tensor, size, innermost),
                .layout = {.pitch = {2, plane.row_pitch, channel_pitch, plane.image_pitch}}};
  TileLayout& layout = copy.layout;
  std::ranges::copy(tensor.stride, layout.stride);

  TileSizes starts = size;
  starts[column_axis] = round_up(size[column_axis], block_columns);
  starts[innermost] /= copy.grain;
  const auto count = [&] { return starts[0] * starts[1] * starts[2] * starts[3]; };
  // Walking the images leaves a warp whole planes to coalesce, but needs enough of them to pay for the coordinates.
  const int outer = outer_spatial_axis(innermost);
  layout.walks_images = starts[image_axis] >= std::min(starts[outer], longest_walk / 2);
  int& walked = starts[layout.walks_images ? image_axis : outer];
  walked = layout.step = ceil_div(walked, std::clamp(ceil_div(count(), threads), 1, longest_walk));
  layout.walks = count();
  std::ranges::transform(starts, layout.starts, Divisor::of);
  return copy;
}

Demand demand_of(const TileCopy& copy, const TileSizes& size, int threads, Direction direction) {
  const double elements = static_cast<double>(size[0]) * size[1] * size[2] * size[3];
  const double accesses = elements / size[column_axis] * round_up(size[column_axis], block_columns) / copy.grain / 32;
  const double walks = std::ceil(copy.layout.walks / 32.0);
  const double run_bytes = 2 * run_length(copy, size);
  const double runs = 2 * elements / run_bytes;
  const bool scatters = copy.innermost != column_axis;
  const double conflicts = scatters ? std::min(copy.layout.starts[copy.innermost].value, 8) : 1;
  const double shared_accesses = accesses * (scatters ? copy.grain : 1);
  const double waits = copy.is_asynchronous() ? 1 : ceil_div(copy.layout.walks, threads);
  return {.shared_passes = std::max(shared_accesses * conflicts, elements / 64) +
                           std::max(accesses, runs * std::ceil(run_bytes / 128)),
          .instructions = 60.0 * threads / 32 + 70 * walks + 6 * accesses + 2 * shared_accesses,
          .sectors = runs * std::ceil(run_bytes / 32),
          .round_trips = direction == Direction::load ? waits : 0};
}

}  // namespace chanwise
