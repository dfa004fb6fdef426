// The input's way to the registers. The copy engine brings its bytes as they lie, from the multiple of 16 before a span
// to that after it. A lane then picks its elements from those, and masks whatever lies outside the image.
#pragma once

#include "ops/depthwise/banded/warpgroup/job.cuh"

namespace chanwise::depthwise::warpgroup {

/// Where a span lies in a job's first chunk.
struct alignas(16) Span {
  i64 source;
  int place;
  int row;
};

/// Gives a team the chunks of a job, and counts them. One warp does this.
__device__ inline void feed(const Parameters& p, const Team& team, const Job& job, const Element* input, int& chunk) {
  const i64 row_bytes = p.geometry.input.spatial[1] * element_bytes;
  const int spans = team.home + first_span;
#pragma unroll 1
  for (int index = lane_index(); index < p.spans; index += 32) {
    int number = index;
    const int down = p.line_spans.take_from(number);
    number += job.first_line;
    const Line line(p, number);
    const i64 source = job.source_of(p, line);
    const int row = number <= job.last_line ? line.first_input_row(p) + job.first_row + down : p.rows.inputs;
    store_shared(spans + index * sizeof(Span),
                 Span{source + down * row_bytes, job.place_of(p, number, source) + down * p.row_pitch, row});
  }

  const int right = job.first_column(p, p.blocks.value - 1) + DIAGONALS * block_columns;
  const int columns = (p.span_rows > 1 ? p.columns.inputs : lesser(right, p.columns.inputs)) - job.left(p);
  const int job_rows = job.end_row - job.first_row;
#pragma unroll 1
  for (int top = 0; top < job_rows; top += p.chunk_rows) {
    const Ring::Place slot = team.slot_of(p, chunk++);
    wait_barrier(slot.empty, slot.phase - 1);
#pragma unroll 1
    for (int index = lane_index(); index < p.spans; index += 32) {
      const auto span = load_shared<Span>(spans + index * sizeof(Span));
      const int first = greater(top, -span.row);
      const int rows = lesser(lesser(top + p.span_rows, job_rows), p.rows.inputs - span.row) - first;
      const int place = slot.offset + span.place + (first - top) * p.row_pitch, skew = place & (block_bytes - 1);
      const int bytes = rows > 0 && columns > 0
                            ? round_up(skew + (rows - 1) * p.row_pitch + columns * element_bytes, block_bytes)
                            : 0;
      arrive_expecting(slot.full, bytes);
      const u8* source = reinterpret_cast<const u8*>(input) + (span.source + first * row_bytes - skew);
      if (bytes > 0) load_span(place - skew, source, bytes, slot.full);
    }
    sync_warp();
  }
}

/// A pair of the input's rows, on its way down a chunk.
struct Cursor {
  int offset;
  int row;      // counted as the job's are
  int tap_row;  // through which its first row meets the strip's

  __device__ Cursor(const Parameters& p, int offset, int row) : offset(offset), row(row), tap_row(tap_row_of(p, row)) {}

  static __device__ int tap_row_of(const Parameters& p, int row) {
    return (p.rows.first + row) * ROW_SPREAD + p.rows.pad;
  }

  __device__ void advance(const Parameters& p) {
    offset += 2 * p.row_pitch;
    row += 2;
    tap_row += 2 * ROW_SPREAD;
  }
};

/// Loads a lane's four words of a left factor: two columns of both its pieces in the second row of a pair, and then in
/// the first. GRAIN columns are one aligned access. If that is a whole block, lanes give the rows of matrices instead.
class Reader {
 public:
  /// Which of a lane's accesses lie in the image: four bits for each diagonal, or with matrices one.
  struct Presence {
    u32 columns[GRAIN == 1 ? 2 : 1];
  };

  __device__ Reader(const Parameters& p, const Job& job) : p_(p) {
#pragma unroll
    for (int i = 0; i < own_pieces; ++i) {
      const Piece piece = loads_matrices ? Piece(p, job, lane_index() % 16) : Piece::of_lane(p, job, i);
      const Line line(p, piece.line_number);
      const int below = loads_matrices && lane_index() < 16 ? 1 : 0;
      const int column = job.first_column(p, piece.block) + (loads_matrices ? 0 : lane_index() % 4 * 2);
      top_[i] = line.first_input_row(p) + below;
      place_[i] = job.place_of(p, piece.line_number, job.source_of(p, line)) + below * p.row_pitch +
                  (column - job.left(p)) * element_bytes;
      int next = column;
#pragma unroll
      for (u32& bits : across_.columns) {
        const auto from = [&](int edge) {
          return static_cast<u32>(~u64{0} << diagonal_bits * lesser(greater((edge - next + 7) >> 3, 0), DIAGONALS));
        };
        bits |= from(0) & ~from(p.columns.inputs) & (loads_matrices ? ~0U : 0x55555555U << i);
        ++next;
      }
    }
  }

  [[nodiscard]] __device__ Presence presence_in(int row) const {
    u32 down = 0;
#pragma unroll
    for (int i = 0; i < diagonal_bits; ++i) {
      const u32 own = top_[i % own_pieces] + row + (!loads_matrices && i < 2 ? 1 : 0);
      if (own < static_cast<u32>(p_.rows.inputs)) down |= loads_matrices ? ~0U : 0x11111111U << i;
    }
    Presence presence = across_;
#pragma unroll
    for (u32& bits : presence.columns) bits = opaque(bits & down);
    return presence;
  }

  /// `offset` is that of the pair's first row, in the job's first line. What lies outside the image is zero.
  __device__ __forceinline__ void load(Pair (&pairs)[4], int offset, const Presence& presence, int diagonal) const {
    const int shift = diagonal * block_columns * element_bytes;
    const auto if_present = [&](u32 bits, int word, int column) {
      return keep_if_set(bits, presence.columns[GRAIN == 1 ? column : 0], 1U << (diagonal * diagonal_bits + word));
    };
    if constexpr (loads_matrices) {
      // Zeros are read from the bank that the row would have had.
      const int own = offset + place_[0];
      u32 words[4];
      load_matrices<false>(words, ((presence.columns[0] >> diagonal & 1) != 0 ? own : own & (bank_bytes - 1)) + shift);
#pragma unroll
      for (int i = 0; i < 4; ++i) pairs[i].words[0] = words[i];
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int place = offset + (i < 2 ? p_.row_pitch : 0) + place_[i % own_pieces] + shift;
        if constexpr (GRAIN == 2) {
          pairs[i] = load_shared<Pair>(place);
#pragma unroll
          for (u32& word : pairs[i].words) word = if_present(word, i, 0);
        } else {
          const auto element = [&](int column) {
            return if_present(load_shared<Packet<parts>>(place + column * element_bytes).words[0], i, column);
          };
          pairs[i] = pair_of(element(0), element(1));
        }
      }
    }
  }

 private:
  static constexpr bool loads_matrices = GRAIN == block_columns;
  static constexpr int own_pieces = loads_matrices ? 1 : 2;
  static constexpr int diagonal_bits = loads_matrices ? 1 : 4;

  const Parameters& p_;
  int top_[own_pieces];
  int place_[own_pieces];
  Presence across_{};
};

}  // namespace chanwise::depthwise::warpgroup
