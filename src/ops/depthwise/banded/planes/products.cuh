// A job's products. Each takes 2 rows by 8 columns of the input, in each of 8 pieces, to as many outputs.
//
// The filter is the left factor. A lane's sums are column lane / 4 of two pieces in a pair's first row, then in its
// second.
#pragma once

#include "ops/depthwise/banded/careful_sums.cuh"
#include "ops/depthwise/banded/planes/tiles.cuh"

namespace chanwise::depthwise::planes {

/// Pair i of the input's rows reaches pair j of the output's through step i - j, so a job meets this many. Those of its
/// core lie beside its own rows, and the others are its halos.
inline constexpr int input_pairs = STEPS + PAIRS - 1;
inline constexpr int first_core = ROW_LEAD / 2;
inline constexpr int end_of_core = lesser(ceil_div(ROW_LEAD, 2) + PAIRS, input_pairs);

inline constexpr int column_pitch = table_pitch(STEPS);

__device__ inline int table_offset(const Parameters& p, int channel, int column) {
  return first_table + (channel * table_columns(p.diagonals) + column) * column_pitch;
}

// The filter's own number for a row or a column of its table, or -1 if it has none.
__device__ inline int tap_of(const Axis& axis, const Divisor& dilation, int position) {
  return position >= 0 && dilation.take_from(position) == 0 && position < axis.taps ? position : -1;
}
__device__ inline int tap_row(const Parameters& p, int row) {
  const Axis& height = p.geometry.axes[1];
  return tap_of(height, p.row_dilation, row - ROW_LEAD + static_cast<int>(height.pad));
}
__device__ inline int tap_column(const Parameters& p, int column) {
  const Axis& width = p.geometry.axes[2];
  return tap_of(width, p.column_dilation, column - (block_columns - 1) + p.first_column + static_cast<int>(width.pad));
}

/// Where the band has no tap, a table holds -0, which no tap is: so the two can be told apart.
__device__ inline void fill_tables(const Parameters& p, const Element* weight, int first_channel) {
  const Strides& strides = p.geometry.weight;
  const int columns = table_columns(p.diagonals);
  const int own_rows[2] = {tap_row(p, 2 * lane_index()), tap_row(p, 2 * lane_index() + 1)};
  const u32 absent[2] = {lanes_where(own_rows[0] < 0), lanes_where(own_rows[1] < 0)};
#pragma unroll 1
  for (int first = 32 * warp_index(); first < CHANNELS * columns; first += thread_count()) {
    const int index = first + lane_index(), channel = index / columns, column = tap_column(p, index % columns);
    const bool wanted = channel < CHANNELS, present = wanted && first_channel + channel < p.channels && column >= 0;
    const Element* taps =
        weight + p.geometry.first_tap + (first_channel + channel) * strides.channel + column * strides.spatial[2];
    u32 words[STEPS][2];
#pragma unroll
    for (int i = 0; i < 2 * STEPS; ++i) {
      const int row = static_cast<int>(read_lane(own_rows[i % 2], i / 2));
      words[i / 2][i % 2] = load_global_if<1>(present && row >= 0, taps + row * strides.spatial[1]).words[0];
    }
    const u32 gaps[2] = {present ? absent[0] : ~0U, present ? absent[1] : ~0U};
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      const u32 word = with_gaps(join_halves(words[step][0], words[step][1], 0),
                                 (gaps[0] >> step & 1) << 15 | gaps[1] >> step << 31);
      store_shared_if(wanted, first_table + index * column_pitch + 4 * step, Packet<2>{word});
    }
  }
}

/// A block of columns of a strip of rows, in the tile of results.
struct Piece {
  bool exists;
  int image;
  int block;
  int top;

  __device__ Piece(const Parameters& p, int number) : exists(number < p.pieces) {
    image = p.images.take_from(number);
    block = p.result_cells.blocks.take_from(number);
    top = number * 2 * PAIRS;
  }

  /// A lane gives every fourth row of one piece to the loads and stores of matrices, from this one on.
  [[nodiscard]] __device__ int lane_row() const { return top + lane_index() / job_pieces; }
};

/// One diagonal of a table, on its way down the input.
struct Sweep {
  int rows;  // the offset of this lane's first
  int pitch;
  u32 present;  // a bit for each of its rows that the tile has
  int table;    // the offset of its first column

  /// Two pairs of rows. Zeros are read from the bank that the row would have had.
  __device__ void load_inputs(u32 (&inputs)[4], int index) const {
    const int zeros = first_zero + (rows & (bank_bytes - 1));
    load_matrices<false>(inputs, (present >> index & 1) != 0 ? rows + 4 * index * pitch : zeros);
  }

  /// A step spans three rows of taps, of which the first is the last of the step before.
  __device__ void load_step(u32 (&taps)[4], int step) const {
    const auto entry = [&](int own, int column) {
      return own < 0 ? pair_signs : load_shared<u32>(table + column * column_pitch + 4 * own);
    };
    taps[0] = pick_halves(entry(step, 0), 0, entry(step, 1), 0, 0);
    taps[1] = pick_halves(entry(step - 1, 0), 1, entry(step - 1, 1), 1, 1);
    taps[2] = pick_halves(entry(step, 0), 1, entry(step, 1), 1, 2);
    taps[3] = pick_halves(entry(step, 0), 0, entry(step, 1), 0, 3);
  }
};

/// Eight pieces of one channel of a tile.
class Job {
 public:
  __device__ Job(const Parameters& p, const Tile& tile, const Piece& piece, int slot, int channel)
      : p_(p), channel_(channel), image_(piece.image), first_block_(piece.block - tile.absent_blocks) {
    const int row = piece.lane_row() - tile.absent_rows;
    const auto rows_from = [&](int first) { return ~u64{0} << lesser(greater(ceil_div(first - row, 4), 0), 32); };
    present_ = piece.exists ? static_cast<u32>(rows_from(0) & ~rows_from(p.input_cells.rows.value)) : 0;
    rows_ = slot + row * pitch();
  }

  /// Whether any piece finds one of these pairs of rows in the tile.
  [[nodiscard]] __device__ bool meets(int first_pair, int end_pair) const {
    const auto from = [](int pair) { return ~u64{0} << (pair + 1 - lane_index() / 16) / 2; };
    return lanes_where((present_ & from(first_pair) & ~from(end_pair)) != 0) != 0;
  }

  /// The middle diagonal joins the most inputs and outputs.
  template <bool FromMiddle = false, class Use>
  __device__ __forceinline__ void for_each_sweep(const Use& use) const {
    const int first_column = block_columns - 1 + lane_index() % 4 * 2 - lane_index() / 4;
#pragma unroll 1
    for (int turn = 0; turn < p_.diagonals; ++turn) {
      const int turned = turn + (FromMiddle ? p_.diagonals / 2 : 0);
      const int diagonal = FromMiddle && turned >= p_.diagonals ? turned - p_.diagonals : turned;
      const int block = first_block_ + diagonal;
      const u32 present = static_cast<u32>(block) < p_.input_cells.blocks.value ? present_ : 0;
      if (lanes_where(present != 0) == 0) continue;
      use(Sweep{rows_ + place_in_tile(p_, p_.input_cells, channel_, image_, block), pitch(), present,
                table_offset(p_, channel_, first_column + diagonal * block_columns)});
    }
  }

 private:
  [[nodiscard]] __device__ int pitch() const { return p_.input_cells.blocks.value * cell_bytes; }

  const Parameters& p_;
  int channel_;
  int image_;
  int first_block_;
  int rows_;
  u32 present_;
};

// The inner loop, over the input's pairs from `First` to `End`. Each stays in registers for all the steps that meet it.
template <int First, int End>
__device__ __forceinline__ void add_sweeps(float (&sums)[PAIRS][4], const Job& job) {
  job.for_each_sweep([&](const Sweep& sweep) {
    u32 inputs[ceil_div(input_pairs, 2)][4];
    int loaded = First / 2;
#pragma unroll
    for (int step = greater(First - PAIRS + 1, 0); step < lesser(End, STEPS); ++step) {
#pragma unroll
      for (int index = First / 2; index < ceil_div(End, 2); ++index) {
        if (index == loaded && 2 * index <= step + PAIRS) sweep.load_inputs(inputs[index], loaded++);
      }
      u32 taps[4];
      sweep.load_step(taps, step);
#pragma unroll
      for (int pair = greater(First - step, 0); pair < lesser(End - step, PAIRS); ++pair) {
        const u32* own = inputs[(step + pair) / 2] + (step + pair) % 2 * 2;
        multiply_16<Element>(sums[pair], taps, own[0], own[1]);
      }
    }
  });
}

/// A halo that lies outside the image is skipped.
__device__ __forceinline__ void multiply(float (&sums)[PAIRS][4], const Job& job) {
  constexpr bool skips = STEPS >= least_skipping_steps;
  if constexpr (WHOLE_HEIGHT) {
    add_sweeps<first_core, end_of_core>(sums, job);
  } else if (skips && !job.meets(0, first_core)) {
    add_sweeps<first_core, input_pairs>(sums, job);
  } else if (skips && !job.meets(end_of_core, input_pairs)) {
    add_sweeps<0, end_of_core>(sums, job);
  } else {
    add_sweeps<0, input_pairs>(sums, job);
  }
}

/// Whether the warp's inputs were finite. One that is not spoils its piece's whole block, in STEPS pairs of rows.
/// Huge sums may fail too.
__device__ inline bool are_finite(const float (&sums)[PAIRS][4]) {
  float probe = 0;
#pragma unroll
  for (int pair = 0; pair < PAIRS; ++pair) {
    if (pair % STEPS == 0 || pair == PAIRS - 1) probe += sums[pair][0] * sums[pair][1];
  }
  return lanes_where(!is_finite(probe)) == 0;
}

/// Makes again the results that are not finite. The job's pieces start at `first_piece`.
__device__ inline void repair(float (&sums)[PAIRS][4], const Parameters& p, const Tile& tile, const Job& job,
                              int first_piece) {
  u32 spoilt[2] = {};  // a bit for each row of the lane's two pieces
#pragma unroll
  for (int which = 0; which < 2; ++which) {
#pragma unroll
    for (int pair = 0; pair < PAIRS; ++pair) spoilt[which] |= is_finite(sums[pair][which]) ? 0 : 3U << 2 * pair;
    const Piece piece(p, first_piece + lane_index() % 4 * 2 + which);
    const int rows = static_cast<int>(p.geometry.axes[1].output) - tile.top - piece.top;
    const bool exists = tile.left + piece.block * block_columns + lane_index() / 4 < p.geometry.axes[2].output;
    spoilt[which] &= exists ? (1U << lesser(greater(rows, 0), 2 * PAIRS)) - 1 : 0;
  }
#pragma unroll 1
  for (int pair = 0; pair < PAIRS; ++pair) {
    u32 wanted = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) wanted |= (spoilt[i % 2] >> (2 * pair + i / 2) & 1) << i;
    CarefulSums<Element> careful(wanted);
    if (!careful.is_open()) continue;
    job.for_each_sweep</*FromMiddle=*/true>([&](const Sweep& sweep) {
#pragma unroll 1
      for (int index = pair / 2; 2 * index < pair + STEPS && careful.is_open(); ++index) {
        u32 both[4];
        sweep.load_inputs(both, index);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const u32 step = 2 * index + half - pair;
          if (step >= STEPS) continue;
          u32 taps[4], inputs[2] = {both[2 * half], both[2 * half + 1]};
          sweep.load_step(taps, static_cast<int>(step));
          careful.add(taps, inputs);
        }
      }
    });
    float own[4];
    careful.finish(own);
#pragma unroll
    for (int i = 0; i < 4 * PAIRS; ++i)
      sums[i / 4][i % 4] = i / 4 == pair && (wanted >> i % 4 & 1) != 0 ? own[i % 4] : sums[i / 4][i % 4];
  }
}

}  // namespace chanwise::depthwise::planes
