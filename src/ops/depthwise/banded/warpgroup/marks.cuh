// The band's zeros spread a NaN or Inf beyond its window. So a team that has met one does its jobs again. It marks the
// sums that such inputs reach, and then erases those from the chunk. A NaN counts as an Inf of each sign.
#pragma once

#include "device/non_finite.cuh"
#include "ops/depthwise/banded/warpgroup/inputs.cuh"
#include "ops/depthwise/banded/warpgroup/table.cuh"

namespace chanwise::depthwise::warpgroup {

/// A word of two parts, each of which is finite if its element is, and otherwise the same.
__device__ inline u32 kinds_of(Pair pair) {
  if (parts == 1) return pair.words[0];
  const auto kind = [](u32 word) { return float_of_bits(word) * 0.5F; };
  return narrow_pair<Part>(kind(pair.words[0]), kind(pair.words[parts - 1]));
}

/// For each of a lane's four columns of sums, a bit for each row. They wait in shared memory, as the registers are
/// full.
struct Marks {
  u32 positive[4];
  u32 negative[4];

  /// A sum that is no result starts as a NaN, so that nothing waits for it to become one.
  static __device__ void clear(const Parameters& p, const Team& team, const Job& job) {
    Marks marks;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Piece piece = Piece::of_lane(p, job, i / 2);
      const int rows = lesser(piece.rows_in(p, piece.position(p, job), i % 2), strip_rows);
      marks.positive[i] = marks.negative[i] = static_cast<u32>(~u64{0} << rows);
    }
    marks.store(team);
  }

  static __device__ Marks load(const Team& team) {
    Marks marks;
#pragma unroll
    for (int i = 0; i < mark_words; ++i) marks.word(i) = load_shared<u32>(team.home + place_of(i));
    return marks;
  }

  __device__ void store(const Team& team) {
#pragma unroll
    for (int i = 0; i < mark_words; ++i) store_shared(team.home + place_of(i), word(i));
  }

  /// The rows in which one of the lane's sums is not NaN yet.
  [[nodiscard]] __device__ u32 open_rows() const {
    u32 closed = ~0U;
#pragma unroll
    for (int i = 0; i < 4; ++i) closed &= positive[i] & negative[i];
    return ~closed;
  }

  [[nodiscard]] __device__ float added_to(float sum, int row, int index) const {
    const float infinity = float_of_bits(0x7f800000);
    if ((positive[index] >> row & 1) != 0) sum += infinity;
    if ((negative[index] >> row & 1) != 0) sum -= infinity;
    return sum;
  }

 private:
  static __device__ int place_of(int index) { return first_mark + 4 * (index * team_threads + member_index()); }
  __device__ u32& word(int index) { return index < 4 ? positive[index % 4] : negative[index % 4]; }
};

/// A row of the input, and the rows of the strip that it reaches. A lane stands for each of those.
class Reach {
 public:
  __device__ explicit Reach(int tap_row) : tap_row_(tap_row - lane_index() * ROW_STRIDE) {}

  [[nodiscard]] __device__ u32 rows() const { return lanes_where(has_tap()); }

  /// Marks what one of the row's columns on a diagonal reaches. `kinds` are those of the lane's two pieces.
  __device__ void mark(Marks& marks, const Parameters& p, const Team& team, int diagonal, int column,
                       const float (&kinds)[2]) const {
    // For the lane's two columns of sums, the rows whose tap keeps an Inf's sign, and those that flip it. Zero does
    // both.
    u32 keeping[2] = {}, flipping[2] = {};
#pragma unroll 1
    for (int first = 0; first < block_columns; first += 2) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const bool present = has_tap() && tap_column(p, diagonal, column, first + i) >= 0;
        const int offset = team.home + matrix_offset(diagonal, tap_row_) + (first + i) * block_bytes + 2 * column;
        const float tap = widen(Part{load_shared_if<1>(present, offset).words[0]});
        const u32 keeps = lanes_where(present && !(tap < 0)), flips = lanes_where(present && !(tap > 0));
        if (first == lane_index() % 4 * 2) keeping[i] = keeps, flipping[i] = flips;
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float kind = is_finite(kinds[i / 2]) ? 0 : kinds[i / 2];
      if (!(kind <= 0)) marks.positive[i] |= keeping[i % 2], marks.negative[i] |= flipping[i % 2];
      if (!(kind >= 0)) marks.positive[i] |= flipping[i % 2], marks.negative[i] |= keeping[i % 2];
    }
  }

 private:
  [[nodiscard]] __device__ bool has_tap() const {
    return static_cast<u32>(tap_row_) < ROW_TAPS && tap_row_ % ROW_DILATION == 0;
  }

  int tap_row_;
};

/// Marks what a pair of rows reaches. It starts on the middle diagonal, which joins the most columns, and ends once all
/// in reach is NaN.
__device__ inline void mark_pair(const Parameters& p, const Team& team, const Reader& reader, const Cursor& cursor) {
  const auto presence = reader.presence_in(cursor.row);
  const auto load = [&](u32(&inputs)[4], int diagonal) {
    Pair pairs[4];
    reader.load(pairs, cursor.offset, presence, diagonal);
#pragma unroll
    for (int i = 0; i < 4; ++i) inputs[i] = kinds_of(pairs[i]);
  };
  u32 inputs[4];
  bool any = false;
#pragma unroll
  for (int diagonal = 0; diagonal < DIAGONALS; ++diagonal) {
    load(inputs, diagonal);
    any |= any_non_finite<Part>(inputs);
  }
  if (lanes_where(any) == 0) return;

  Marks marks = Marks::load(team);
#pragma unroll 1
  for (int turn = 0; turn < 2 * DIAGONALS; ++turn) {
    const int diagonal = (turn + DIAGONALS / 2) % DIAGONALS;
    const bool is_second = turn < DIAGONALS;
    const Reach reach(cursor.tap_row + (is_second ? ROW_SPREAD : 0));
    const u32 rows = reach.rows();
    if (lanes_where((marks.open_rows() & rows) != 0) == 0) continue;
    load(inputs, diagonal);
    const u32 words[2] = {is_second ? inputs[0] : inputs[2], is_second ? inputs[1] : inputs[3]};
    const u32 spoilt = non_finite<Part>(words[0]) | non_finite<Part>(words[1]);
    const u32 lanes[2] = {lanes_where((spoilt & 1) != 0), lanes_where(spoilt >> 16 != 0)};
#pragma unroll 1
    for (int column = 0; (lanes[0] | lanes[1]) != 0 && column < block_columns; ++column) {
      if (((column % 2 == 0 ? lanes[0] : lanes[1]) >> column / 2 & 0x11111111) == 0) continue;
      const auto kind_in = [&](u32 word) {
        return widen_field<Part>(read_lane(word, (lane_index() & -4) + column / 2), column % 2);
      };
      reach.mark(marks, p, team, diagonal, column, {kind_in(words[0]), kind_in(words[1])});
      if (lanes_where((marks.open_rows() & rows) != 0) == 0) break;
    }
  }
  marks.store(team);
}

/// Marks what a chunk reaches, and leaves zeros in it for what is not finite. The whole team takes part.
__device__ inline void mark_and_erase(const Parameters& p, const Team& team, const Reader& reader, Cursor cursor,
                                      int end) {
  const int slot = cursor.offset;
#pragma unroll 1
  for (; cursor.tap_row < end; cursor.advance(p)) mark_pair(p, team, reader, cursor);
  team.sync();
#pragma unroll 1
  for (int at = member_index() * block_bytes; at < p.chunk_bytes; at += team_threads * block_bytes) {
    auto block = load_shared<Packet<block_columns>>(slot + at);
#pragma unroll
    for (u32& word : block.words)
      word = parts == 1 ? word & ~non_finite<Part>(word) : is_finite(float_of_bits(word)) ? word : 0;
    store_shared(slot + at, block);
  }
  publish_shared();
  team.sync();
}

}  // namespace chanwise::depthwise::warpgroup
