// A job's products. Each takes 2 rows by 8 columns of the input, in each of 8 pieces, to as many outputs.
//
// The filter is the left factor. A lane's sums are two neighbouring columns of row lane / 16, in two pieces.
#pragma once

#include "ops/depthwise/banded/careful_sums.cuh"
#include "ops/depthwise/banded/pipeline/tables.cuh"

namespace chanwise::depthwise::pipeline {

/// Of two rows of a job's two blocks: the first column of both pieces, then the second.
using PairSums = Total[2][4];

__device__ inline int lane_row() { return lane_index() / 16; }
__device__ inline int lane_column() { return lane_index() / 4 % 4 * 2; }
__device__ inline int lane_piece(int which) { return lane_index() % 4 * 2 + which; }

/// The input's blocks that a job's two meet on the same diagonal are this many apart.
inline constexpr int second_input = second_block * COLUMN_STRIDE / band.block_step();

/// What a job reads. Its first block of outputs meets the tile's blocks up to `last_block`, and its second those that
/// lie `second_input` further.
struct alignas(16) JobInputs {
  int tile = 0;   // the offset of its channel
  int table = 0;  // and of the diagonal on which it meets block 0
  int top = 0;    // of its first window, from the tile's first row
  int rows = 0;   // of the tile
  int front = 0;  // the same two along the slices
  int slices = 0;
  int first_block = 0;
  int last_block = -1;
  int paired_end = 0;  // From this block on, the second meets none.

  JobInputs() = default;
  __device__ JobInputs(const Pipeline& p, const Run& run, const Job& job) {
    constexpr int block_step = band.block_step();
    const Box& input = job.box.tile.input;
    const int channel = job.start_in_tile(channel_axis), blocks = ceil_div(input.size[column_axis], block_width);
    const int diagonal = input.first[column_axis] / block_width * block_step -
                         job.start(column_axis) / block_columns * COLUMN_STRIDE - p.first_diagonal;
    tile = p.tiles[job.box.tile_number].offset + tile_offset(p.input, channel * SUMMANDS, 0, 0, 0);
    table = p.tables[run.group_of(job.box.tile_number)].offset +
            table_offset(p, channel, 0, 0, diagonal * (block_columns / 2));
    top = job.start(row_axis) * ROW_STRIDE - static_cast<int>(p.geometry.axes[1].pad) -
          input.first[row_axis] * ROW_SPREAD;
    rows = input.size[row_axis];
    front = job.start(slice_axis) * SLICE_STRIDE - static_cast<int>(p.geometry.axes[0].pad) -
            input.first[slice_axis] * SLICE_SPREAD;
    slices = input.size[slice_axis];
    first_block = greater(ceil_div(-diagonal, block_step), job.has_second_block() ? -second_input : 0);
    last_block = lesser(floor_div(p.last_diagonal - p.first_diagonal - diagonal, block_step), blocks - 1);
    paired_end = job.has_second_block() ? blocks - second_input : 0;
  }
};

/// Pair i of the input's rows reaches pair j of the output's through step i - j, so a job meets this many.
inline constexpr int input_pairs = STEPS + PAIRS - 1;
inline constexpr int halo = halo_of(STEPS);

/// One diagonal of one section of a table, on its way down the input.
struct Sweep {
  int rows;        // the offset of the row that this lane loads of pair 0, for the job's first block
  int next_block;  // from there to that for its second
  u32 present;     // a bit for each pair whose row this lane finds in the tile
  bool above;      // whether any lane finds a row of the upper halo
  bool below;
  int table;  // the offset of this lane's first entry

  // Zeros are read from the bank that the row would have had.
  template <int Words>
  __device__ void load_inputs(u32 (&inputs)[Words], int pair, int block) const {
    const int own = rows + block * next_block, zeros = first_zero + (own & (bank_bytes - 1));
    load_matrices<false>(inputs, ((present >> pair & 1) != 0 ? own : zeros) + 2 * pair * input_step * block_bytes);
  }

  __device__ void load_step(u32 (&taps)[4], int step) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const auto entry = load_shared<Packet<4>>(table + (2 * step + row) * entry_bytes);
      taps[2 * row] = entry.words[0];
      taps[2 * row + 1] = entry.words[1];
    }
  }
};

/// Calls `use(sweep, first, second)` for all that adds to these pairs of a job's rows, and tells it to which blocks.
/// `place` is that of the job's descriptor.
template <class Use>
__device__ __forceinline__ void for_each_sweep(const Pipeline& p, int place, Interval pairs, const Use& use) {
  const int piece = lane_index() % job_pieces;
  const int entry = entry_of(band, 0, lane_index() % 4 * word_taps, lane_column());
#pragma unroll 1
  for (u32 pass = 0; pass < planes * tap_step * SECTIONS; ++pass) {
    const auto job = load_shared<JobInputs>(opaque(place));  // anew, as the registers are full
    u32 rest = pass;
    const int first_step = take_from(rest, SECTIONS) * STEPS;
    const int phase = take_from(rest, tap_step);
    const int plane = take_from(rest, planes);
    const int top = job.top + phase * ROW_DILATION;
    if (top % ROW_SPREAD != 0) continue;
    const int row = top / ROW_SPREAD +
                    (2 * (pairs.first + first_step) + lane_index() / job_pieces % 2 + steps_to(p, piece)) * input_step;
    const int front = job.front + slices_to(p, piece) * SLICE_STRIDE + plane % SLICE_TAPS * SLICE_DILATION;
    const bool inside = front % SLICE_SPREAD == 0 && static_cast<u32>(front / SLICE_SPREAD) < job.slices;
    const auto pairs_from = [&](int first) {
      return ~0U << lesser(greater(ceil_div(first - row, 2 * input_step), 0), STEPS + pairs.size - 1);
    };
    const u32 present = inside ? pairs_from(0) & ~pairs_from(job.rows) : 0;
    if (lanes_where(present != 0) == 0) continue;
    const bool above = halo > 0 && lanes_where(present % (1U << halo) != 0) != 0;
    const bool below = halo > 0 && lanes_where(present >> (input_pairs - halo) != 0) != 0;

    const int rows = job.tile + plane / SLICE_TAPS * p.input.pitch[channel_axis] +
                     front / SLICE_SPREAD * p.input.pitch[slice_axis] + row * block_bytes;
    const int pitch = p.input.block_pitch;
    const int table =
        job.table + table_offset(p, 0, plane, phase, entry) + (2 * first_step + 1 - lane_row()) * entry_bytes;
#pragma unroll 1
    for (int block = job.first_block; block <= job.last_block; ++block) {
      use(Sweep{rows + block * pitch, second_input * pitch, opaque(present), above, below,
                table + block * (band.block_step() * block_columns / 2 * entry_rows * entry_bytes)},
          block >= 0, block < job.paired_end);
    }
  }
}

// The inner loop. The last PAIRS steps of the filter stay in registers, and each pair of input rows meets them all.
// A branch drains the tensor core and ends the loads' lead, so only a whole halo is ever skipped.
template <int FirstBlock, int Blocks>
__device__ __forceinline__ void add_sweep(PairSums (&sums)[PAIRS], const Sweep& sweep) {
  const int block = Blocks == 1 ? FirstBlock : lane_index() / 16;
  u32 taps[STEPS][4];
  u32 inputs[2][2 * Blocks];
  const auto add = [&]<int First, int End> {
#pragma unroll
    for (int input = First; input < End; ++input) {
      if (input < STEPS) sweep.load_step(taps[input], input);
      if (input + 1 < input_pairs) sweep.load_inputs(inputs[(input + 1) % 2], input + 1, block);
#pragma unroll
      for (int pair = lesser(input, PAIRS - 1); pair >= greater(input - STEPS + 1, 0); --pair) {
#pragma unroll
        for (int i = 0; i < Blocks; ++i) {
          const u32* own = inputs[input % 2] + 2 * i;
          multiply_16<Part>(sums[pair][FirstBlock + i], taps[input - pair], own[0], own[1]);
        }
      }
    }
  };
  if (sweep.above) {
    sweep.load_inputs(inputs[0], 0, block);
    add.template operator()<0, halo>();
  } else {
    sweep.load_inputs(inputs[halo % 2], halo, block);
#pragma unroll
    for (int step = greater(halo - PAIRS + 1, 0); step < halo; ++step) sweep.load_step(taps[step], step);
  }
  add.template operator()<halo, input_pairs - halo>();
  if (sweep.below) add.template operator()<input_pairs - halo, input_pairs>();
}

__device__ __forceinline__ void multiply(PairSums (&sums)[PAIRS], const Pipeline& p, int place) {
#pragma unroll
  for (int i = 0; i < 8 * PAIRS; ++i) sums[i / 8][i / 4 % 2][i % 4] = opaque(Total{});  // or each branch does this
  for_each_sweep(p, place, {0, PAIRS}, [&](const Sweep& sweep, bool first, bool second) {
    if (first && second) {
      add_sweep<0, 2>(sums, sweep);
    } else if (first) {
      add_sweep<0, 1>(sums, sweep);
    } else if (second) {
      add_sweep<1, 1>(sums, sweep);
    }
  });
}

/// Whether the warp's inputs were finite. One that is not spoils its piece's whole block, in STEPS pairs of rows.
/// Huge sums may fail too.
__device__ inline bool are_finite(const PairSums (&sums)[PAIRS]) {
  if constexpr (quantized) return true;
  float probe = 0;
#pragma unroll
  for (int pair = 0; pair < PAIRS; ++pair) {
    if (pair % STEPS != 0 && pair != PAIRS - 1) continue;
    for (const auto& block : sums[pair]) probe += block[0] * block[1];
  }
  return lanes_where(!is_finite(probe)) == 0;
}

/// Adds what one pair of rows of one block is made of.
template <class T>
__device__ inline void multiply_carefully(CarefulSums<T>& sums, const Pipeline& p, int place, int pair, int block) {
  constexpr int batch = even_part(STEPS, 4);  // of steps, whose inputs are tested together
  for_each_sweep(p, place, {pair, 1}, [&](const Sweep& sweep, bool first, bool second) {
    if (!(block == 0 ? first : second)) return;
#pragma unroll 1
    for (int start = 0; start < STEPS && sums.is_open(); start += batch) {
      u32 taps[batch][4];
      u32 inputs[batch][2];
      bool spoilt = false;
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        sweep.load_inputs(inputs[i], start + i, block);
        sweep.load_step(taps[i], lesser(start + i, STEPS - 1));
        spoilt |= any_non_finite<T>(inputs[i]);
      }
      if (lanes_where(spoilt) == 0) {
#pragma unroll
        for (int i = 0; i < batch; ++i) {
          if (start + i < STEPS) sums.add_finite(taps[i], inputs[i]);
        }
        continue;
      }
#pragma unroll 1
      for (int step = start; step < lesser(start + batch, STEPS) && sums.is_open(); ++step) {
        sweep.load_inputs(inputs[0], step, block);
        sweep.load_step(taps[0], step);
        sums.add(taps[0], inputs[0]);
      }
    }
  });
}

}  // namespace chanwise::depthwise::pipeline
