// What the kernels that give all gradients at once share. Their windows hold the gradient of the convolution's output.
#pragma once

#include "ops/depthwise/direct/filtering.cuh"
#include "ops/depthwise/direct/totals.cuh"

namespace chanwise::depthwise::direct {

/// Adds the products of a row of dy and a row of x to a row of taps. Columns of dy past its edge are left out rather
/// than taken as zeros, which would carry a NaN in x to taps that never meet it.
__device__ __forceinline__ void add_products(Totals& totals, int row_tap, const Window& gradients,
                                             const Source::Columns& present, const Sum* inputs) {
  unrolled<window_columns>([&](auto column) {
    if (!present.has(column)) return;
#pragma unroll
    for (int i = 0; i < COLUMNS * CHANNELS; ++i) {
      const int channel = i % CHANNELS;
      const int tap = column_pace.tap_between(i / CHANNELS, column);
      if (tap >= 0)
        totals[channel][row_tap * COLUMN_TAPS + tap] += gradients.at[column * CHANNELS + channel] * inputs[i];
    }
  });
}

/// Windows overlap, so an element of dy counts for the bias in the piece that holds its index times the stride.
__device__ __forceinline__ void add_to_bias(Totals& totals, const Window& gradients) {
#pragma unroll
  for (int i = 0; i < COLUMNS / COLUMN_SPREAD * CHANNELS; ++i) {
    totals[i % CHANNELS][section_taps] += gradients.at[OWN_COLUMN * CHANNELS + i];
  }
}

}  // namespace chanwise::depthwise::direct
