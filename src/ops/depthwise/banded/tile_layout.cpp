#include "ops/depthwise/banded/tile_layout.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdlib>
#include <limits>

namespace chanwise {
namespace {

constexpr int bank_groups = bank_bytes / block_bytes;

int conflicts_of(MatrixRows rows, int row_blocks, int slice_blocks) {
  std::array<int, bank_groups> hits{};
  for (int piece = 0; piece < 8; ++piece) {
    const int slice = (piece & ((1 << rows.slice_bits) - 1)) * rows.slice_distance;
    ++hits[(slice * slice_blocks + (piece >> rows.slice_bits) * rows.strip_distance * row_blocks) & (bank_groups - 1)];
  }
  return std::ranges::max(hits);
}

}  // namespace

int grain_of(const TiledTensor& tensor, const TileSizes& size, int innermost) {
  if (tensor.stride[innermost] != 1) return 1;
  // Tiles of rows overlap by their halos, so they start anywhere.
  if (innermost == row_axis && size[row_axis] != tensor.extent[row_axis]) return 1;
  i64 lengths = block_bytes / tensor.element_bytes() | tensor.grain | tensor.extent[innermost] | size[innermost];
  for (int axis = 0; axis < tile_axes; ++axis) lengths |= axis == innermost ? 0 : tensor.stride[axis];
  return static_cast<int>(lengths & -lengths);
}

double run_length(const TiledTensor& tensor, const TileSizes& size) {
  double run = 1;
  for (int place = 0; place < tile_axes; ++place) {
    const int axis = axis_in_place(tensor.innermost(), place);
    if (static_cast<double>(std::abs(tensor.stride[axis])) > run) break;
    run *= size[axis];
  }
  return run;
}

int TiledTensor::innermost() const {
  int best = column_axis;
  for (const int axis : {row_axis, channel_axis}) {
    if (stride[axis] != 0 && (extent[best] == 1 || std::abs(stride[axis]) < std::abs(stride[best]))) best = axis;
  }
  return best;
}

Pitches pitches_of(const TiledTensor& tensor, const TileSizes& size, MatrixRows rows) {
  // A packet that is scattered over rows or channels needs an odd pitch there, to reach all the banks.
  const int innermost = tensor.innermost();
  const int blocks = ceil_div(size[column_axis], tensor.block_width()) | (innermost == row_axis ? 1 : 0);
  Pitches best{.conflicts = bank_groups + 1};
  for (int row_blocks = blocks; row_blocks <= blocks + (innermost == row_axis ? 0 : 1); ++row_blocks) {
    for (int gap = 0; gap < (rows.slice_bits == 0 ? 1 : bank_groups) && best.conflicts > 1; ++gap) {
      const int slice_blocks = size[row_axis] * row_blocks + gap;
      const int conflicts = conflicts_of(rows, row_blocks, slice_blocks);
      if (conflicts >= best.conflicts) continue;
      best = {.row = row_blocks * block_bytes,
              .slice = slice_blocks * block_bytes,
              .part = size[slice_axis] * slice_blocks * block_bytes,
              .channel =
                  (tensor.parts * size[slice_axis] * slice_blocks | (innermost == channel_axis ? 1 : 0)) * block_bytes,
              .conflicts = conflicts};
    }
  }
  return best;
}

Pitches column_pitches_of(const TiledTensor& tensor, const TileSizes& size, MatrixRows rows) {
  // Odd pitches spread a copy's neighbouring packets over the banks, and so do the gaps between packets of channels.
  const int blocks = ceil_div(size[column_axis], tensor.block_width());
  const int height = size[row_axis] | (blocks > 1 ? 1 : 0);
  const auto packets = std::bit_ceil(static_cast<unsigned>(ceil_div(size[channel_axis], 8)));
  Pitches best{.row = block_bytes,
               .conflicts = bank_groups + 1,
               .channel_gap = bank_bytes / static_cast<int>(std::min<unsigned>(packets, bank_groups)),
               .block = height * block_bytes};
  for (int more = 0; more < (rows.slice_bits == 0 ? 1 : bank_groups) && best.conflicts > 1; ++more) {
    const int conflicts = conflicts_of(rows, 1, blocks * height + more);
    if (conflicts >= best.conflicts) continue;
    best.conflicts = conflicts;
    best.slice = (blocks * height + more) * block_bytes;
  }
  best.part = size[slice_axis] * best.slice;
  best.channel = tensor.parts * best.part;
  return best;
}

TileCopy tile_copy(const TiledTensor& tensor, const TileSizes& size, const Pitches& pitches, int threads,
                   Direction direction, bool in_rounds) {
  const int innermost = tensor.innermost();
  TileCopy copy{.direction = direction,
                .innermost = innermost,
                .parts = tensor.parts,
                .element_bytes = tensor.element_bytes(),
                .layout = {.pitch = {tensor.unit_bytes, pitches.row, pitches.channel, pitches.slice},
                           .block_pitch = pitches.block,
                           .channel_gap = pitches.channel_gap,
                           .part_pitch = pitches.part,
                           .grain = grain_of(tensor, size, innermost)}};
  TileLayout& layout = copy.layout;
  std::ranges::copy(tensor.stride, layout.stride);
  copy.loose = direction == Direction::load && innermost == column_axis && tensor.stride[innermost] == 1 &&
               layout.grain == 1 && tensor.parts == 1;

  TileSizes starts = size;
  starts[column_axis] = round_up(size[column_axis], tensor.block_width()) / copy.step_packets();
  starts[innermost] /= layout.grain;
  // Walking the slices leaves a warp whole planes to coalesce, but takes enough of them to pay for the coordinates.
  layout.walks_slices = innermost == row_axis || starts[slice_axis] >= std::min(starts[row_axis], 8);
  const int walked = layout.walks_slices ? slice_axis : row_axis;
  layout.round_rows = size[row_axis];
  if (in_rounds && layout.walks_slices && innermost != row_axis) {
    const int in_row = starts[column_axis] * (innermost == channel_axis ? starts[channel_axis] : 1);
    const int others = innermost == channel_axis ? 1 : starts[channel_axis];
    // Fewer rows make a warp's accesses less contiguous.
    const int rows = std::max({threads / in_row / others, 32 / in_row, 1});
    starts[row_axis] = layout.round_rows = even_part(size[row_axis], rows);
  }
  layout.round_pitch = layout.round_rows * layout.pitch[row_axis];
  layout.round_bytes = layout.round_rows * layout.stride[row_axis] * copy.element_bytes;
  const int across = starts[0] * starts[1] * starts[2] * starts[3] / starts[walked];
  // Few walks, but not so few that the last round of them leaves most threads idle.
  const auto time_at = [&](int step) {
    return ceil_div(across * step, threads) * (ceil_div(starts[walked], step) * copy.step_packets() + 6);
  };
  const int fewest = std::clamp(threads / across, 1, starts[walked]);
  const int more = std::clamp(2 * threads / across, 1, starts[walked]);
  int step = time_at(more) < time_at(fewest) ? more : fewest;
  // A step that 32 bits cannot hold is never taken: each walk is then one packet.
  if (std::abs(layout.stride[walked]) > std::numeric_limits<int>::max() / (copy.element_bytes * step))
    step = starts[walked];
  layout.step = Divisor::of(step);
  layout.step_pitch = step * layout.pitch[walked];
  layout.step_bytes = step < starts[walked] ? static_cast<int>(layout.stride[walked] * copy.element_bytes * step) : 0;
  layout.walks = across * step;
  starts[walked] = step;
  std::ranges::transform(starts, layout.starts, Divisor::of);
  return copy;
}

Demand demand_of(const TileCopy& copy, const TileSizes& size, int threads, CostWeights weights) {
  const Direction direction = copy.direction;
  const TileLayout& layout = copy.layout;
  const bool scatters = copy.innermost != column_axis;
  const bool asynchronous = direction == Direction::load && copy.can_be_asynchronous();
  const double halves = copy.element_bytes / 2.0 * size[0] * size[1] * size[2] * size[3];
  const int length =
      ceil_div(size[layout.walks_slices ? slice_axis : row_axis], layout.step.value) * copy.step_packets();
  const int batch = direction == Direction::store ? 4
                    : asynchronous                ? 1
                                                  : packets_in_flight(copy.element_bytes * layout.grain);
  const double walks = std::ceil(layout.walks / 32.0);
  const double accesses = walks * length;
  const double shared_accesses = accesses * copy.parts * (scatters ? layout.grain : 1) / copy.step_packets();
  const double conflicts = !scatters ? 1 : copy.innermost == row_axis && layout.starts[row_axis].value > 4 ? 8 : 4;
  const double run_bytes =
      copy.element_bytes * run_length({.stride = std::to_array(layout.stride), .extent = size}, size);
  const double runs = 2 * halves / run_bytes;
  const double waits = asynchronous ? 1 : ceil_div(layout.walks, threads) * ceil_div(length, batch);
  return {.shared_passes = std::max(shared_accesses * conflicts, halves / 64) + accesses,
          .instructions =
              weights["banded.walk"] * walks + weights["banded.packet"] * walks * round_up(length, batch) +
              (scatters ? weights["banded.transposed_access"] : weights["banded.plain_access"]) * shared_accesses +
              (copy.parts - 1) * halves / 32,
          .lines = runs * std::ceil(run_bytes / 128),
          .sectors = run_bytes < 32 && direction == Direction::store ? weights["banded.short_run_sectors"] * runs : 0,
          .round_trips = direction == Direction::load ? waits : 0};
}

}  // namespace chanwise
