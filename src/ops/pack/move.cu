// buffer[piece.begin + i] = piece.tensor[i], or the reverse, for every piece of a table. A gap's source is zeros.
// Tiles:  block = what one piece has in one chunk of the buffer; thread = four aligned vectors of the destination, and
//         one of the bytes before and after those.
// Limits: none. Either side may start at any byte, and nothing outside a piece is read.
#include "device/arithmetic.h"
#include "device/ptx.cuh"
#include "ops/pack/move_parameters.h"

namespace chanwise::pack {

using Bits = Packet<vector_bytes, u8>;

/// The vector that starts `shift` bytes into `first`, and goes on into `second`. A variable index would put the words
/// in local memory, so they move by two, then by one, then by bytes.
__device__ inline Bits shifted(Bits first, Bits second, int shift) {
  u32 words[8];
#pragma unroll
  for (int at = 0; at < 8; ++at) words[at] = at < 4 ? first.words[at % 4] : second.words[at % 4];
#pragma unroll
  for (int at = 0; at < 6; ++at) words[at] = (shift & 8) != 0 ? words[at + 2] : words[at];
#pragma unroll
  for (int at = 0; at < 5; ++at) words[at] = (shift & 4) != 0 ? words[at + 1] : words[at];
  Bits result;
#pragma unroll
  for (int at = 0; at < 4; ++at) {
    result.words[at] = static_cast<u32>((u64{words[at + 1]} << 32 | words[at]) >> (shift & 3) * 8);
  }
  return result;
}

/// At most a chunk. It writes zeros unless `reads`.
__device__ inline void copy(u64 to, u64 from, int bytes, bool reads) {
  // The vectors start on a cache line of the destination, and stay clear of the source's ends by what a shift reads.
  constexpr int line_bytes = 128;
  static_assert(line_bytes + 3 * vector_bytes <= threads);
  const int shift = reads ? static_cast<int>((from - to) % vector_bytes) : 0;
  const int head = lesser(shift + static_cast<int>((0 - to - shift) % line_bytes), bytes);
  const int vectors = greater(bytes - head - (shift == 0 ? 0 : vector_bytes - shift), 0) / vector_bytes;
  const int edge = thread_index() + (thread_index() < head ? 0 : vectors * vector_bytes);
  const auto* const source = reinterpret_cast<const Bits*>(from + head - shift);
  auto* const destination = reinterpret_cast<Bits*>(to + head);

  // All loads come before the first store, so that they are in flight together.
  u8 byte = 0;
  if (reads && edge < bytes) byte = load_global(reinterpret_cast<const u8*>(from + edge));
  Bits first[vectors_per_thread]{};
  Bits second[vectors_per_thread]{};
#pragma unroll
  for (int turn = 0; turn < vectors_per_thread; ++turn) {
    const int at = turn * threads + thread_index();
    if (reads && at < vectors) first[turn] = load_global(source + at);
    if (shift != 0 && at < vectors) second[turn] = load_global(source + at + 1);
  }
#pragma unroll
  for (int turn = 0; turn < vectors_per_thread; ++turn) {
    const int at = turn * threads + thread_index();
    if (at < vectors) store_global(destination + at, shifted(first[turn], second[turn], shift));
  }
  if (edge < bytes) store_global(reinterpret_cast<u8*>(to + edge), byte);
}

extern "C" __global__ void __launch_bounds__(threads)
    pack_move(const __grid_constant__ Move move, const Piece* table, u8* buffer) {
  follow_earlier_kernels();
  u32 index = 0;
  for (u32 beyond = move.pieces; beyond - index > 1;) {
    const u32 middle = (index + beyond) / 2;
    if (first_block(middle, load_global(&table[middle].begin)) <= block_index()) {
      index = middle;
    } else {
      beyond = middle;
    }
  }
  const Piece piece = load_global(table + index);
  const i64 chunk = i64{block_index() - index} * chunk_bytes;
  const i64 begin = greater(piece.begin, chunk);
  const auto bytes = static_cast<int>(lesser(load_global(&table[index + 1].begin), chunk + chunk_bytes) - begin);
  const u64 packed = reinterpret_cast<u64>(buffer) + begin;
  const u64 loose = piece.tensor + (begin - piece.begin);
  if (move.splits && piece.tensor == 0) return;
  copy(move.splits ? loose : packed, move.splits ? packed : loose, bytes, piece.tensor != 0);
}

/// Stores a part of the table. It runs as one block.
extern "C" __global__ void __launch_bounds__(threads) pack_page(const __grid_constant__ Page page, Piece* table) {
  follow_earlier_kernels();
  static_assert(Page::capacity <= threads);
  if (thread_index() < page.count) store_global(table + thread_index(), page.pieces[thread_index()]);
}

}  // namespace chanwise::pack
