// What the pack's kernels and their planner share.
#pragma once

#include "device/types.h"

namespace chanwise::pack {

/// A range of the buffer, which is not empty and ends where the next piece begins. The last piece only marks the end.
struct Piece {
  u64 tensor;  // its address, or 0 for a gap
  i64 begin;   // in bytes
};

/// A part of the table of pieces. With one pointer it fits in 4 KB, which every GPU allows a kernel's arguments.
struct Page {
  static constexpr int capacity = 252;

  i64 count;
  Piece pieces[capacity];
};

struct Move {
  u32 pieces;  // without the one that marks the end
  bool splits;
};

inline constexpr int threads = 256;
inline constexpr int vectors_per_thread = 4;
inline constexpr int vector_bytes = 16;
inline constexpr int chunk_bytes = threads * vectors_per_thread * vector_bytes;

/// Block `index + c` moves what piece `index` has in chunk c of the buffer. So no two pieces share a block.
constexpr u32 first_block(u32 index, u64 begin) { return index + static_cast<u32>(begin / chunk_bytes); }

}  // namespace chanwise::pack
