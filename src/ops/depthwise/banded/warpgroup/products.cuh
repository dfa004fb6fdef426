// A job's products. Each takes 2 rows by 8 columns of the input, in each of 64 pieces, to a group's rows by 8 columns.
#pragma once

#include "device/non_finite.cuh"
#include "ops/depthwise/banded/warpgroup/inputs.cuh"
#include "ops/depthwise/banded/warpgroup/table.cuh"

namespace chanwise::depthwise::warpgroup {

/// In each row, two columns of the lane's first piece, then of its second.
using Sums = float[GROUPS][GROUP_ROWS][4];

/// A group is in reach of the pairs whose `tap_row` lies between these.
constexpr int start_of(int group) { return group * GROUP_ROWS * ROW_STRIDE - ROW_SPREAD; }
constexpr int end_of(int group) { return start_of(group) + ROW_TAPS + gap_rows; }

struct Factor {
  u32 words[parts][4];

  __device__ explicit Factor(const Pair (&pairs)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      Packet<2> split[parts];
      Split<Element>::split(pairs[i], split);
#pragma unroll
      for (int part = 0; part < parts; ++part) words[part][i] = opaque(split[part].words[0]);
    }
  }

  __device__ __forceinline__ void add_to(Sums& sums, int group, Matrices taps) const {
#pragma unroll
    for (int term = 0; term < Split<Element>::terms; ++term) {
      multiply_async<Part>(sums[group], words[left_part<Element>(term)],
                           taps + (right_part<Element>(term) * part_pitch + start_of(group) * matrix_bytes));
    }
  }
};

/// The inner loop, up to the pair whose `tap_row` is `end`. It has no branch, as the groups from `First` to `End` stay
/// in reach until the next loop takes over. A diagonal's inputs are loaded while the products of those before it are
/// under way.
template <int First = 0, int End = 1>
__device__ __forceinline__ void add_pairs(Sums& sums, const Parameters& p, const Team& team, const Reader& reader,
                                          Cursor& cursor, int end) {
  constexpr bool gains = End < GROUPS && start_of(End) <= end_of(First);
  const int last = lesser(end, gains ? start_of(End) : end_of(First));
  const Matrices table(team.home + matrix_offset(0, 0), ROW_SPREAD * matrix_bytes, ROW_STRIDE * matrix_bytes);
  Matrices taps = table + -cursor.tap_row * matrix_bytes;
#pragma unroll 1
  for (; cursor.tap_row < last; taps = taps + -2 * ROW_SPREAD * matrix_bytes) {
    const auto presence = reader.presence_in(cursor.row);
#pragma unroll
    for (int diagonal = 0; diagonal < DIAGONALS; ++diagonal) {
      Pair pairs[4];
      reader.load(pairs, cursor.offset, presence, diagonal);
      const Factor inputs(pairs);
      begin_products();
#pragma unroll
      for (int group = First; group < End; ++group) inputs.add_to(sums, group, taps + diagonal * diagonal_pitch);
    }
    commit_products();
    cursor.advance(p);
    wait_products<0>();
#pragma unroll
    for (auto& group : sums) claim_sums(group);
  }
  if constexpr (gains || First + 1 < End)
    add_pairs<gains ? First : First + 1, gains ? End + 1 : End>(sums, p, team, reader, cursor, end);
}

/// An input that is not finite spoils all of its piece's sums in a group. Huge sums may fail too.
__device__ inline bool are_finite(const Sums& sums) {
  float probe = 0;
#pragma unroll
  for (const auto& group : sums) probe += group[0][0] * group[0][2];
  return is_finite(probe);
}

}  // namespace chanwise::depthwise::warpgroup
