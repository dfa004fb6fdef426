// output[n, i, j, c] = epilogue(sum over r, s of input[n, i + r - pad, j + s - pad, c] * weight[c, r, s]), for tensors
// whose channels are innermost. With the filter mirrored, this is also the input gradient.
//
// The copy engine brings tiles of a few channels, and takes their results away, while the block works on others. It
// fills in the padding and cuts off the edges. In between, the block turns the pixels into planes where they lie,
// multiplies each plane with its filter's band, and turns the results back.
//
// Tiles:  block = CHANNELS channels, and a share of their tiles;
//         warp  = a job: 8 pieces of PAIRS pairs of rows by 8 columns, summed in registers. Diagonals of the band on
//         which no piece meets the image are skipped.
// Limits: sm_90, 16-bit elements, and no stride. No addend but a bias for each channel.
#include "ops/depthwise/banded/planes/products.cuh"
#include "ops/depthwise/epilogue.cuh"

namespace chanwise::depthwise::planes {

// Rows that the tile lacks go to the thread's spare bytes.
__device__ __forceinline__ void keep(const float (&sums)[PAIRS][4], const Parameters& p, const Piece& piece, int slot,
                                     int channel, const Finisher& finisher) {
  const Cells& cells = p.result_cells;
  const int pitch = cells.blocks.value * cell_bytes;
  const int first = slot + place_in_tile(p, cells, channel, piece.image, piece.block) + piece.lane_row() * pitch;
  const int spare = p.spare + thread_index() * block_bytes;
  const int rows =
      piece.exists ? lesser(cells.rows.value - piece.lane_row(), 2 * PAIRS - lane_index() / job_pieces) : 0;
#pragma unroll
  for (int row = 0; row < 2 * PAIRS; row += 4) {
    u32 matrices[4] = {};
#pragma unroll
    for (int i = 0; i < lesser(2 * PAIRS - row, 4); ++i) {
      const float* own = sums[(row + i) / 2] + i % 2 * 2;
      const auto result = [&](int which) { return FUSED ? finisher(p.geometry.scales, own[which], 0, 0) : own[which]; };
      matrices[i] = narrow_pair<Element>(result(0), result(1));
    }
    store_matrices<true>(row < rows ? first + row * pitch : spare, matrices);
  }
}

extern "C" __global__ void __launch_bounds__(32 * resident_warps, 1)
    banded_planes(const __grid_constant__ Parameters p, const Element* /*input*/, const Element* weight,
                  Element* /*output*/, const Element* bias) {
  follow_earlier_kernels();
  int sharer = static_cast<int>(block_index());
  const int first_channel = p.groups.take_from(sharer) * CHANNELS;
  const bool copies = thread_index() == thread_count() - 1;
  const auto load = [&](int item) {
    const int number = sharer + item * p.sharers;
    if (number >= p.tiles) return;
    const Tile tile(p, number);
    const Ring::Place slot = p.inputs[item];
    arrive_expecting(slot.full, p.input_cells.count * cell_bytes);
    load_box(slot.offset, p.input, {first_channel, tile.input_left(p), tile.input_top(), tile.image, 0}, slot.full);
  };
  if (copies) {
#pragma unroll 1
    for (int slot = 0; slot < p.inputs.slots.value; ++slot) init_barrier(p.inputs.at(slot).full, 1);
    init_barrier(p.results.at(0).empty, 1);
    publish_shared();
#pragma unroll 1
    for (int item = 0; item < p.inputs.slots.value; ++item) load(item);
  }
  if (thread_index() < bank_bytes / 4) store_shared(first_zero + 4 * thread_index(), 0);
  fill_tables(p, weight, first_channel);
  sync_block();

#pragma unroll 1
  for (int item = 0; sharer + item * p.sharers < p.tiles; ++item) {
    const Tile tile(p, sharer + item * p.sharers);
    const Ring::Place inputs = p.inputs[item];
    const int results = p.results[item].offset, has_room = p.results.at(0).empty;
    wait_barrier(inputs.full, inputs.phase);
    turn_cells<true>(p, p.input_cells, inputs.offset);
    sync_block();
    if (copies) {
      if (p.results.slots.value == 1) wait_stores<0>();
      wait_stores<1>();
      arrive(has_room);
    }
#pragma unroll 1
    for (u32 index = warp_index(); index / CHANNELS * job_pieces < p.pieces; index += thread_count() >> 5) {
      const int channel = index % CHANNELS;
      const Finisher finisher = Finisher::of(p.geometry, p.has_bias ? bias : nullptr, nullptr,
                                             lesser(first_channel + channel, p.channels - 1));
      const int first_piece = index / CHANNELS * job_pieces;
      const Piece piece(p, first_piece + lane_index() % job_pieces);
      const Job job(p, tile, piece, inputs.offset, channel);
      float sums[PAIRS][4] = {};
      multiply(sums, job);
      if (!are_finite(sums)) repair(sums, p, tile, job, first_piece);
      if (!FUSED && p.has_bias) {  // in a branch, since most layers have none
#pragma unroll
        for (int i = 0; i < 4 * PAIRS; ++i) sums[i / 4][i % 4] += finisher.bias;
      }
      wait_barrier(has_room, item);
      keep(sums, p, piece, results, channel, finisher);
    }
    sync_block();
    if (copies) load(item + p.inputs.slots.value);
    turn_cells<false>(p, p.result_cells, results);
    sync_block();
    if (copies) store_box(p.output, {first_channel, tile.left, tile.top, tile.image, 0}, results);
  }
  if (copies) wait_stores<0>();
}

}  // namespace chanwise::depthwise::planes
