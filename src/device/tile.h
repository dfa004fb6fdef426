// A tile: a box of a tensor, copied to shared memory as 16-bit or 8-bit units whose rows can be read as matrices.
#pragma once

#include "device/arithmetic.h"

namespace chanwise {

/// Slices are the planes of one channel: the images of a batch, or the depths of a volume.
enum TileAxis : int { column_axis, row_axis, channel_axis, slice_axis, tile_axes };

/// Matrix loads read rows in blocks of 16 bytes, so a tile's rows are padded with zeros to whole blocks. A block of
/// results, or of 16-bit inputs, has 8 columns.
inline constexpr int block_columns = 8;
inline constexpr int block_bytes = 16;

/// Shared memory's banks repeat after this many bytes.
inline constexpr int bank_bytes = 128;

/// Kernels keep this many zeros at the start of shared memory, to stand for whatever lies outside a tile.
inline constexpr int zero_bytes = 2 * bank_bytes;

/// Whether packets go to shared memory as they are, and so need not pass through registers.
constexpr bool is_asynchronous(int innermost, int packet_bytes, int parts) {
  return innermost == column_axis && packet_bytes >= 4 && parts == 1;
}

/// Stands for the size of such packets, which is then `TileLayout::grain`. So all rows of whole words share a kernel.
inline constexpr int any_grain = 0;

/// Stands for rows that are too misaligned for those. Their elements are loaded singly, but four to an address.
inline constexpr int loose_grain = -1;

/// How many packets a thread loads before it waits for the first: 32 registers' worth.
constexpr int packets_in_flight(int packet_bytes) { return 128 / greater(packet_bytes, 4); }

/// Packets that lie across the columns move 8 at a time, so that registers can turn them into blocks.
constexpr int packets_in_step(int innermost, int grain) {
  return innermost != column_axis ? block_columns : grain == loose_grain ? 4 : 1;
}

struct Box {
  int first[tile_axes];
  int size[tile_axes];
  int missing = 0;  // columns that the last row lacks, unless rows are innermost
};

/// The order of a tensor's axes in global memory, given the innermost: `place` 0 is that one, and 3 the outermost.
constexpr int axis_in_place(int innermost, int place) {
  if (place == 0 || place == slice_axis) return place == 0 ? innermost : slice_axis;
  return place <= innermost ? place - 1 : place;
}

/// Where a tile's elements lie on both sides, and how threads share the copy.
///
/// A packet is a few neighbours along the innermost axis. A thread works out the place of one packet and walks from
/// it, at a fixed step, along the slices or the rows. `starts` counts the packets that begin a walk.
struct TileLayout {
  i64 stride[tile_axes] = {};     // in global memory, in elements
  int pitch[tile_axes] = {};      // in shared memory, in bytes
  int block_pitch = block_bytes;  // from a block of columns to the next
  int channel_gap = 0;            // more bytes after every 8 channels
  int part_pitch = 0;             // from an element's first part to its second, within a channel
  int offset = 0;                 // of the tile in shared memory
  int grain = 1;                  // the elements in a packet
  Divisor starts[tile_axes];
  int walks = 0;  // the product of `starts`
  bool walks_slices = false;
  Divisor step;
  int step_pitch = 0;
  int step_bytes = 0;  // in global memory
  // A walk is taken again this many rows further down, while the tile has them.
  int round_rows = 0;
  int round_pitch = 0;
  i64 round_bytes = 0;
};

/// How many blocks of 8 columns the largest tile has, along each axis but the slices.
struct BlockCounts {
  Divisor blocks;
  Divisor rows;
  Divisor channels;
  // The elements of the tensor at which a block can start, and lie with the aligned vectors around it in the tensor.
  i64 first_inner = 0;
  u64 inner = 0;
};

}  // namespace chanwise
