// y[p, c] = (x[p, c] - mean[p]) / sqrt(variance[p] + epsilon) * weight[c] + bias[c], for each pixel p.
// Tiles:  block = DOWN runs of pixels, with all their channels in its registers; see pixels.cuh.
// Limits: none.
#include "ops/layer_norm/pixels.cuh"

namespace chanwise::layer_norm {

extern "C" __global__ __launch_bounds__(threads, RESIDENT_BLOCKS) void layer_norm_forward(
    const __grid_constant__ Parameters parameters, const Element* input, const Parameter* weight, const Parameter* bias,
    Output* output) {
  follow_earlier_kernels();
  for (auto tile = static_cast<Index>(block_index()); tile < parameters.tiles; tile += block_count()) {
    const Pixels pixels(parameters, tile);
    matrix::Run<input_slot, Element> x[RUNS];
    if constexpr (WHOLE) pixels.load(x, input, 0);
    Normalizer normalizer(pixels, x, input);

    Sum sums[2][run_rows] = {};
    pixels.for_rounds([&](Index first) {
      if constexpr (!WHOLE) pixels.load(x, input, first);
#pragma unroll
      for (int run = 0; run < RUNS; ++run) {
#pragma unroll
        for (int i = 0; i < WIDTH; ++i) {
          const Sum distance = normalizer.distance(x[run][i], i, pixels.has(first, run));
          sums[0][row_in_run(i)] += distance;
          sums[1][row_in_run(i)] += distance * distance;
        }
      }
    });
    pixels.average(sums);
    normalizer.finish(pixels, sums[0], sums[1]);

    pixels.for_rounds([&](Index first) {
      if constexpr (!WHOLE) pixels.load(x, input, first);
#pragma unroll
      for (int run = 0; run < RUNS; ++run) {
        const auto weights = pixels.parameter<weight_slot, WEIGHT>(weight, first, run);
        const auto biases = pixels.parameter<bias_slot, BIAS>(bias, first, run);
        Sum y[WIDTH];
#pragma unroll
        for (int i = 0; i < WIDTH; ++i) {
          y[i] = normalizer(x[run][i], i, pixels.has(first, run));
          if constexpr (WEIGHT) y[i] *= weights[column_in_run(i)];
          if constexpr (BIAS) y[i] += biases[column_in_run(i)];
        }
        pixels.store<output_slot>(output, first, run, y);
      }
    });
  }
}

}  // namespace chanwise::layer_norm
