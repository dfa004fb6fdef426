// The formula of banded/gradient.cu, for small filters with the channels last, on the rows of filter.cu. For one row of
// the filter, input^T * gradient over the 16 pieces is one product, and tap s is the sum of one of its diagonals.
//
// Tiles:  block = 32 channels of 16 pieces, marching down a band of the sheet.
//         warp  = 4 channels, with their products and the latest rows of the gradient in registers.
// Limits: those of filter.cu.
#include "ops/depthwise/banded_last/march.cuh"
#include "ops/shared/partial_sums.cuh"

namespace chanwise::depthwise::last {

using Products = float[ROW_TAPS][4];

// No window reaches a piece's last input. Ones take its place, and so give the gradient of the bias.
inline constexpr int ones_column = 15;

// The zeros around an image turn a NaN or Inf into NaNs in taps that it never meets, so such a total is made again.
__device__ __noinline__ float repaired(const March& p, const Element* input, const Element* gradient, int channel,
                                       int result) {
  int tap[3];
  tap_of(p.sums.geometry, result, tap);
  double total = 0;
  WorkRange(p).for_outputs(p, channel, 0, 1, [&](const Position<int>& at) {
    total += term_at(p.sums, input, gradient, result, tap, at);
    return !is_nan(total);
  });
  return static_cast<float>(total);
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

extern "C" __global__ void __launch_bounds__(32 * warps, 1)
    banded_last_gradient(const __grid_constant__ March p, const Element* input, const Element* gradient,
                         Element* weight, Element* bias, float* partial) {
  const WorkRange share(p);
  const int steps = share.rows + ROW_TAPS - 1;
  Rows<true, const Element> inputs(p, share, input, p.sums.geometry.input);
  Rows<false, const Element> gradients(p, share, gradient, p.sums.geometry.output);
  // A word's two pieces lie 4 apart, which leaves neighbouring lanes different banks.
  const int column = pixel_offset(lane_index() / 4);
  int own_pieces[4];
#pragma unroll
  for (int i = 0; i < 4; ++i)
    own_pieces[i] = output_row_bytes + share.input_offset(p, lane_index() % 4 + 4 * i) + column;
  const int own_gradient = lane_index() % 4 * piece_bytes + column;

  Products products[warp_channels] = {};
  u32 latest[ROW_TAPS][warp_channels][2] = {};
  march(
      steps, Stages(0, output_row_bytes + p.input_row_pieces * piece_bytes),
      [&](int step, int offset) {
        gradients.load(offset, step < share.rows);
        inputs.load(offset + output_row_bytes, step < steps);
      },
      [] {},
      [&](int turn, int /*step*/, int offset) {
        u32 matrices[warp_channels][4];
#pragma unroll
        for (int word = 0; word < 4; ++word) {
          const int place = offset + word % 2 * piece_bytes;
          load_word(matrices, word, place + own_pieces[word / 2 * 2], place + own_pieces[word / 2 * 2 + 1]);
#pragma unroll
          for (auto& matrix : matrices) {
            if (word % 2 == 1 && lane_index() / 4 + 8 == ones_column) matrix[word] = narrow_pair<Element>(1, 1);
          }
        }
#pragma unroll
        for (int word = 0; word < 2; ++word) {
          const int place = offset + own_gradient + 8 * word * piece_bytes;
          load_word(latest[turn], word, place, place + 4 * piece_bytes);
        }
#pragma unroll
        for (int i = warp_channels * ROW_TAPS - 1; i >= 0; --i) {
          const int row = i / warp_channels, channel = i % warp_channels;
          const auto& own = latest[(turn + ROW_TAPS - row) % ROW_TAPS][channel];
          multiply_16<Element>(products[channel][row], matrices[channel], own[0], own[1]);
        }
      });

  sync_block();
  const int scratch = warp_index() * warp_channels * ROW_TAPS * products_bytes;
  const int first_channel = share.first_channel + warp_index() * warp_channels;
  if (first_channel >= p.sums.filters) return;
#pragma unroll
  for (int channel = 0; channel < warp_channels; ++channel)
    spread_out(products[channel], scratch + channel * ROW_TAPS * products_bytes);
  sync_warp();
#pragma unroll 1
  for (int index = lane_index(); index < warp_channels * p.sums.results; index += 32) {
    int channel = index;
    const int result = take_from(channel, p.sums.results);
    float total = total_of(p.sums, scratch + channel * ROW_TAPS * products_bytes, result);
    if (total * 0 != 0) total = repaired(p, input, gradient, first_channel + channel, result);
    store_part(p.sums, {weight, bias, partial}, share.part, first_channel + channel, result, total);
  }
}

}  // namespace chanwise::depthwise::last
