// A quantised convolution with one filter for each channel. With one tap it converts a tensor.
// Tiles:  thread = CHANNELS channels by a patch of ROWS x COLUMNS outputs, the channels varying fastest. It loads each
//         input of the patch once, a row at a time. Neighbouring patches meet in the L1 cache.
//         With a RUN of 4, a row of int8 is transposed in registers, and one instruction multiplies four taps.
//         Otherwise the sums are float32.
// Limits: an axis with a dilation has patches of length 1. The filter must fit in registers.
#include "ops/dense_conv/quantized/finish.cuh"

namespace chanwise::dense_conv::quantized {

constexpr int window_rows = (ROWS - 1) * ROW_STRIDE + ROW_TAPS;
constexpr int window_columns = (COLUMNS - 1) * COLUMN_STRIDE + COLUMN_TAPS;

using Inputs = Channels<Element, CHANNELS, GRAIN>;
using Factor = Choose<RUN == 1, float, u32>;  // one channel of RUN neighbouring pixels or taps
using Sum = Choose<RUN == 1, float, int>;

/// The factors that start at each place of a row. The compiler keeps those that are used.
template <class Place, int Length>
__device__ __forceinline__ void take_apart(const Place (&row)[Length], Factor (&factors)[Length][CHANNELS]) {
#pragma unroll
  for (int at = 0; at < Length * CHANNELS; ++at) {
    const int j = at / CHANNELS, c = at % CHANNELS;
    if constexpr (RUN == 1) {
      factors[j][c] = row[j][c];
    } else {
      const auto word = [&](int place) { return place < Length ? row[place].parts[0].words[0] : 0; };
      factors[j][c] = join_halves(interleave_bytes(word(j), word(j + 1), c / 2),
                                  interleave_bytes(word(j + 2), word(j + 3), c / 2), c % 2);
    }
  }
}

__device__ inline void add_product(float& sum, float a, float b) { sum += a * b; }
__device__ inline void add_product(int& sum, u32 a, u32 b) { sum = add_byte_products(sum, a, b); }

/// Along one axis, of the window that starts with this output.
__device__ inline int source_in_window(const Axis& axis, int output, int place) {
  return source_on(axis, output * static_cast<int>(axis.stride) - static_cast<int>(axis.pad) +
                             place * static_cast<int>(axis.dilation));
}

extern "C" __global__ void __launch_bounds__(direct_threads)
    quantized_depthwise(const __grid_constant__ DirectParameters p, const Element* input, const Element* weight,
                        Result* output, const Addend* residual, const Element* padding, const float* affine,
                        const float* rounded_affine, const float* output_affine) {
  follow_earlier_kernels();
  const Geometry& g = p.geometry;
  int number = static_cast<int>(block_index()) * direct_threads + thread_index();
  if (number >= p.threads) return;
  const int channel = p.lanes.take_from(number) * CHANNELS;
  const Pixel patch = Pixel::take(p.patches, number), first{patch.image, patch.row * ROWS, patch.column * COLUMNS};
  input += Pixel{first.image, 0, 0}.offset(g.input) + channel * static_cast<Index>(g.input.channel);

  Inputs outside;
  if constexpr (PADDING_VALUES) outside.load(padding + channel * g.padding_stride, g.padding_stride);
  int columns[window_columns];
#pragma unroll
  for (int j = 0; j < window_columns; ++j) columns[j] = source_in_window(g.axes[1], first.column, j);

  Factor taps[ROW_TAPS][COLUMN_TAPS][CHANNELS];
  Sum sums[ROWS * COLUMNS][CHANNELS] = {};
#pragma unroll
  for (int i = 0; i < window_rows; ++i) {
    if (i < ROW_TAPS) {
      Channels<Element, CHANNELS, WEIGHT_GRAIN> weights[COLUMN_TAPS];
#pragma unroll
      for (int j = 0; j < COLUMN_TAPS; ++j)
        weights[j].load(weight + Pixel{channel, i, j}.offset(g.weight), g.weight.outer);
      take_apart(weights, taps[i]);
    }
    const int row = source_in_window(g.axes[0], first.row, i);
    Inputs loaded[window_columns];
#pragma unroll
    for (int j = 0; j < window_columns; ++j) {
      loaded[j] = outside;
      loaded[j].load(input + Pixel{0, row, columns[j]}.offset(g.input), g.input.channel,
                     (row | columns[j]) >= 0 ? CHANNELS : 0);
    }
    Factor values[window_columns][CHANNELS];
    take_apart(loaded, values);
#pragma unroll
    for (int at = 0; at < ROWS * COLUMNS; ++at) {
      const int down = i - at / COLUMNS * ROW_STRIDE, left = at % COLUMNS * COLUMN_STRIDE;
      if (down < 0 || down >= ROW_TAPS) continue;
#pragma unroll
      for (int term = 0; term < ceil_div(COLUMN_TAPS, RUN) * CHANNELS; ++term) {
        const int across = term / CHANNELS * RUN, c = term % CHANNELS;
        add_product(sums[at][c], values[left + across][c], taps[down][across][c]);
      }
    }
  }

  Destination destinations[ROWS * COLUMNS];
#pragma unroll
  for (int at = 0; at < ROWS * COLUMNS; ++at) {
    const Pixel pixel{first.image, first.row + at / COLUMNS, first.column + at % COLUMNS};
    destinations[at] = Destination::of(
        g, pixel, pixel.row < static_cast<int>(g.axes[0].output) && pixel.column < static_cast<int>(g.axes[1].output));
  }
  Finisher{g, output, residual, affine, rounded_affine, output_affine}(sums, destinations, channel, CHANNELS);
}

}  // namespace chanwise::dense_conv::quantized
