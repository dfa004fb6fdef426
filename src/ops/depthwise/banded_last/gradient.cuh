// The formula of banded/gradient/, for small filters with the channels last, on the rows of filter.cuh. For one row of
// the filter, input^T * gradient over the 16 pieces is one product, and tap s is the sum of one of its diagonals.
//
// Tiles:  block = 32 channels of two strips, marching down a band of the sheet.
//         warp  = 4 channels, with their products and the latest rows of the gradient in registers.
// Limits: those of filter.cuh, and up to 7 by 8 taps.
#pragma once

#include "ops/depthwise/banded_last/march.cuh"
#include "ops/shared/partial_sums.cuh"

namespace chanwise::depthwise::last {

using Products = float[ROW_TAPS][4];

// No window reaches a piece's last input. Ones take its place, and so give the gradient of the bias.
inline constexpr int ones_column = 15;

// Where a total that is made again waits. Those of the bias follow the last row.
__device__ inline int repaired_offset(int channel, int row, int column) {
  return ring_offset + block_channels * (ROW_TAPS * products_bytes + 4 * (row * piece_columns + column)) + 4 * channel;
}

// A NaN or Inf in the gradient meets only inputs and padding. One in the input also meets the zeros around the
// gradient, so then all totals are made again. Returns whether they were.
__device__ __noinline__ bool repair_totals(const March& p, u32 block, const Element* input, const Element* gradient) {
  constexpr int taps = ROW_TAPS * piece_columns;
  const Geometry& geometry = p.sums.geometry;
  const WorkRange share(p, block);
  const Packets<input_map, const Element> inputs(p, nullptr, share, input, geometry.input);
  bool found = false;
#pragma unroll 4
  for (int step = 0; step < share.rows + ROW_TAPS - 1; ++step) found |= inputs.finds_non_finite(step);
  if (!sync_block_any(found)) return false;

  float sums[taps + 1] = {};
#pragma unroll 1
  for (int patch = warp_index(); patch < share.rows * pieces * piece_patches; patch += warps) {
    const auto [at, columns] =
        share.span(p, patch / piece_patches, patch % piece_patches * patch_columns, lane_index());
    if (columns <= 0) continue;
    const Element* first = gradient + offset_of(geometry.output, at);
    float changes[patch_columns];
#pragma unroll
    for (int i = 0; i < patch_columns; ++i)
      changes[i] = element_if(i < columns, first + i * geometry.output.spatial[2]);
    const Window<ROW_TAPS> window(geometry, input, at);
#pragma unroll
    for (int i = 0; i < patch_columns; ++i) {
      if (i >= columns) break;
#pragma unroll
      for (int tap = 0; tap < taps; ++tap)
        sums[tap] += window.values[tap / piece_columns][i + tap % piece_columns] * changes[i];
      sums[taps] += changes[i];
    }
    bool open = false;  // a NaN is final
#pragma unroll
    for (int tap = 0; tap < taps; ++tap) open = open || !is_nan(sums[tap]);
    if (!open && is_nan(sums[taps])) break;
  }
#pragma unroll 1
  for (int turn = 0; turn < warps; ++turn) {
    if (turn == warp_index()) {
#pragma unroll
      for (int i = 0; i <= taps; ++i) {
        const int offset = repaired_offset(lane_index(), 0, i);
        store_shared(offset, (turn > 0 ? load_shared<float>(offset) : 0) + sums[i]);
      }
    }
    sync_block();
  }
  return true;
}

// Puts one channel's products at `offset`. Of two inputs that lie 8 apart, only one can be in an output's window.
__device__ inline void spread_out(const Products& products, int offset) {
#pragma unroll
  for (int i = 0; i < 2 * ROW_TAPS; ++i) {
    const int row = i / 2, neighbour = i % 2;
    const int distance = lane_index() / 4 - (lane_index() % 4 * 2 + neighbour);
    const int term = lane_index() % 4 + 4 * neighbour;
    store_shared(offset + row * products_bytes + 4 * (term * piece_columns + (distance & 7)),
                 distance >= 0 ? products[row][neighbour] : products[row][2 + neighbour]);
    if (row == 0 && lane_index() / 4 + 8 == ones_column)
      store_shared(offset + 4 * (bias_terms + term), products[row][2 + neighbour]);
  }
}

__device__ inline float total_of(const PartialSums& sums, int offset, int result) {
  const bool is_bias = result == sums.taps;
  int row = is_bias ? 0 : result;
  const int first = is_bias ? bias_terms : take_from(row, sums.geometry.axes[2].taps);
  float total = 0;
#pragma unroll
  for (int term = 0; term < piece_columns; ++term)
    total += load_shared<float>(offset + row * products_bytes + 4 * (first + term * (is_bias ? 1 : piece_columns)));
  return total;
}

// No box reaches the gradient's pieces that a strip does not use. Each lane zeroes the places that it reads there.
__device__ inline void clear_unused(const March& p, int own) {
#pragma unroll 1
  for (int slot = 0; slot < STAGES; ++slot) {
#pragma unroll
    for (int piece = 0; piece < pieces; piece += 4) {
      store_shared_if(!is_used(p, lane_index() % 4 + piece), Step::at(slot).stage(p) + own + output_offset(piece),
                      Pixel{});
    }
  }
}

__device__ __forceinline__ void march_gradient(const March& p, const TensorMap* maps, u32 block, const Element* input,
                                               const Element* gradient, const Gradients& to) {
  const WorkRange share(p, block);
  const Rows<input_map, const Element> inputs(p, maps, share, input, p.sums.geometry.input);
  const Rows<output_map, const Element> gradients(p, maps, share, gradient, p.sums.geometry.output);
  // A word's two pieces lie 4 apart, which leaves neighbouring lanes different strips.
  int own_pieces[4];
#pragma unroll
  for (int i = 0; i < 4; ++i)
    own_pieces[i] = opaque(place_of(input_offset(p, lane_index() % 4 + 4 * i), lane_index() / 4));
  const int own_gradient = opaque(place_of(output_offset(lane_index() % 4), lane_index() / 4));

  Pixel fetched[4][2], fetched_gradients[2][2];
  const u32 ones = narrow_pair<Element>(1, 1);
  Products products[warp_channels] = {};
  u32 latest[ROW_TAPS][warp_channels][2] = {};
  march<2, false>(
      p, share.rows + ROW_TAPS - 1,
      [&](int step, int stage, int barrier) {
        gradients.load(step, stage, barrier, step < share.rows);
        inputs.load(step, stage, barrier);
      },
      [&] {
        if constexpr (has_boxes) clear_unused(p, own_gradient);
      },
      [&](int stage) {
#pragma unroll
        for (int i = 0; i < 8; ++i)
          fetched[i / 2][i % 2] = load_shared<Pixel>(stage + i / 2 % 2 * piece_bytes + own_pieces[i / 4 * 2 + i % 2]);
#pragma unroll
        for (int i = 0; i < 4; ++i)
          fetched_gradients[i / 2][i % 2] = load_shared<Pixel>(stage + own_gradient + output_offset(4 * i));
      },
      [&](int turn, int /*stage*/, const auto& fetch_next) {
        u32 matrices[warp_channels][4];
#pragma unroll
        for (int word = 0; word < 4; ++word) {
          make_word(matrices, word, fetched[word]);
#pragma unroll
          for (auto& matrix : matrices) {
            if (word % 2 == 1 && lane_index() / 4 + 8 == ones_column) matrix[word] = ones;
          }
        }
#pragma unroll
        for (int word = 0; word < 2; ++word) make_word(latest[turn], word, fetched_gradients[word]);
        fetch_next();
#pragma unroll
        for (int i = warp_channels * ROW_TAPS - 1; i >= 0; --i) {
          const int row = i / warp_channels, channel = i % warp_channels;
          const auto& own = latest[(turn + ROW_TAPS - row) % ROW_TAPS][channel];
          multiply_16<Element>(products[channel][row], matrices[channel], own[0], own[1]);
        }
      },
      [](int /*step*/, int /*stage*/) {});

  sync_block();
  const int scratch = ring_offset + warp_index() * warp_channels * ROW_TAPS * products_bytes;
  const int first_channel = share.first_channel + warp_index() * warp_channels;
#pragma unroll
  for (int channel = 0; channel < warp_channels; ++channel)
    spread_out(products[channel], scratch + channel * ROW_TAPS * products_bytes);
  sync_warp();
#pragma unroll 1
  for (bool repaired = false;; repaired = true) {
    bool spoilt = false;
#pragma unroll 1
    for (int index = lane_index(); first_channel < p.sums.filters && index < warp_channels * p.sums.results;
         index += 32) {
      int channel = index;
      const int result = take_from(channel, p.sums.results);
      float total = total_of(p.sums, scratch + channel * ROW_TAPS * products_bytes, result);
      spoilt = spoilt || total * 0 != 0;
      if (repaired && total * 0 != 0) {
        int row = result;
        const int column = take_from(row, p.sums.geometry.axes[2].taps);
        total = load_shared<float>(repaired_offset(warp_index() * warp_channels + channel, row, column));
      }
      store_part(p.sums, to, share.part, first_channel + channel, result, total);
    }
    if (repaired || !sync_block_any(spoilt) || !repair_totals(p, block, input, gradient)) return;
  }
}

}  // namespace chanwise::depthwise::last
