// With n the normalized input and g = dy * weight, from one reading of x and dy:
//   dx = (g - mean(g) - n * mean(g * n)) / deviation,  dweight = sum of dy * n,  dbias = sum of dy
// The moments are worked out again, which costs less than the memory's time.
// Tiles:  block = every few tiles of pixels.cuh; a thread sums its channels' gradients over all of them, and the
// block's
//         sums are a part. Constant SUMS says whether any are wanted.
// Limits: unless WHOLE, several tiles need several parts.
#include "ops/layer_norm/pixels.cuh"
#include "ops/shared/partial_sums.cuh"

namespace chanwise::layer_norm {
namespace {

/// Those of the weights of a run, and then those of its biases.
using RunSums = Sum[2 * run_columns];

__device__ void store_sums(const Pixels& pixels, const GradientsOf<Parameter>& gradients, Index first, int run,
                           RunSums& sums, bool add) {
  pixels.thread.sum_down(sums);
  if (pixels.thread.y > 0 || !pixels.has(first, run)) return;
  const FilterSums& layout = pixels.parameters.sums;
  const auto part = static_cast<int>(block_index());
#pragma unroll
  for (int i = 0; i < 2 * run_columns; ++i) {
    const Index channel = pixels.channel(first, run) + i % run_columns;
    const auto result = static_cast<Index>(i / run_columns + layout.taps - 1);
    if (result < 0 || result >= layout.results) continue;
    if (add) sums[i] += load_global(gradients.partial + (part * layout.filters + channel) * layout.results + result);
    store_part(layout, gradients, part, channel, result, sums[i]);
  }
}

}  // namespace

extern "C" __global__ __launch_bounds__(threads, RESIDENT_BLOCKS) void layer_norm_backward(
    const __grid_constant__ Parameters parameters, const Element* input, const Parameter* weight,
    const Parameter* /*bias*/, const Output* output_gradient, Element* input_gradient, Parameter* weight_gradient,
    Parameter* bias_gradient, Sum* partial) {
  const GradientsOf<Parameter> gradients{weight_gradient, bias_gradient, partial};
  RunSums totals[RUNS] = {};
  for (auto tile = static_cast<Index>(block_index()); tile < parameters.tiles; tile += block_count()) {
    const Pixels pixels(parameters, tile);
    matrix::Run<input_slot, Element> x[RUNS];
    matrix::Run<output_slot, Output> dy[RUNS];
    const auto load_again = [&](Index first) {
      if constexpr (!WHOLE) {
        pixels.load(x, input, first);
        pixels.load(dy, output_gradient, first);
      }
    };
    if constexpr (WHOLE) pixels.load(dy, output_gradient, 0);
    Normalizer normalizer(pixels, x, input);

    Sum sums[4][run_rows] = {};
    pixels.for_rounds([&](Index first) {
      load_again(first);
#pragma unroll
      for (int run = 0; run < RUNS; ++run) {
        const auto weights = pixels.parameter<weight_slot, WEIGHT>(weight, first, run);
#pragma unroll
        for (int i = 0; i < WIDTH; ++i) {
          const Sum distance = normalizer.distance(x[run][i], i, pixels.has(first, run));
          const Sum g = WEIGHT ? dy[run][i] * weights[column_in_run(i)] : dy[run][i];
          sums[0][row_in_run(i)] += distance;
          sums[1][row_in_run(i)] += distance * distance;
          sums[2][row_in_run(i)] += g;
          sums[3][row_in_run(i)] += g * distance;
        }
      }
    });
    pixels.average(sums);
    normalizer.finish(pixels, sums[0], sums[1]);

    pixels.for_rounds([&](Index first) {
      load_again(first);
#pragma unroll
      for (int run = 0; run < RUNS; ++run) {
        const auto weights = pixels.parameter<weight_slot, WEIGHT>(weight, first, run);
        Sum dx[WIDTH];
#pragma unroll
        for (int i = 0; i < WIDTH; ++i) {
          const int row = row_in_run(i), column = column_in_run(i);
          const Sum n = normalizer(x[run][i], i, pixels.has(first, run));
          const Sum g = WEIGHT ? dy[run][i] * weights[column] : dy[run][i];
          const Sum mean_gn = sums[3][row] * normalizer.scales[row] + sums[2][row] * normalizer.shifts[row];
          dx[i] = (g - sums[2][row] - n * mean_gn) * normalizer.scales[row];
          totals[run][column] += dy[run][i] * n;
          totals[run][run_columns + column] += dy[run][i];
        }
        pixels.store<input_gradient_slot>(input_gradient, first, run, dx);
        if constexpr (SUMS && !WHOLE) {
          store_sums(pixels, gradients, first, run, totals[run], tile >= block_count());
          for (Sum& total : totals[run]) total = 0;
        }
      }
    });
  }
  if constexpr (SUMS && WHOLE) {
#pragma unroll
    for (int run = 0; run < RUNS; ++run) store_sums(Pixels(parameters, 0), gradients, 0, run, totals[run], false);
  }
}

}  // namespace chanwise::layer_norm
