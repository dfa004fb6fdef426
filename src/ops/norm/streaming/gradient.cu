// Each input's gradient, g * scale + input * slope + offset, where g is the gradient of the activation's argument.
// Tiles:  as in walk_parameters.h.
// Limits: none. Without CORRECTED or BRANCH_CORRECTED, that norm has only the first term.
#include "ops/norm/streaming/argument.cuh"

namespace chanwise::norm {

constexpr bool is_corrected(int side) { return side == 0 ? CORRECTED : BRANCH_CORRECTED; }

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    norm_gradient(const __grid_constant__ Streams streams, const Element* input, const Element* branch,
                  const Sum* moments, const Sum* branch_moments, const Element* residual, const Element* of_output,
                  const Element* of_mean, const Sum* correction, const Sum* branch_correction, Element* of_input,
                  Element* of_branch) {
  follow_earlier_kernels();
  const Walker walker(streams);
  const ArgumentGradient gradient(streams, walker, {{input, branch}, {moments, branch_moments}, residual}, of_output,
                                  of_mean);
  auto results = walker.lane_of<result_stream>(of_input);
  auto branch_results = walker.lane_of<result_stream + 1>(of_branch);
  PerColumn slopes[sides], offsets[sides];
#pragma unroll
  for (int side = 0; side < sides; ++side) {
    if (!is_corrected(side)) continue;
    slopes[side] = walker.numbers(side == 0 ? correction : branch_correction, slope_row);
    offsets[side] = walker.numbers(side == 0 ? correction : branch_correction, offset_row);
  }

  walker.each_row([&](const Batch& batch) { return gradient.load(batch); },
                  [&](const Batch& batch, int row, const Loaded& loaded) {
#pragma unroll
                    for (int side = 0; side < sides; ++side) {
                      Sum values[GRAIN];
#pragma unroll
                      for (int i = 0; i < GRAIN; ++i) {
                        // A frozen norm must not pass on an input that is not finite.
                        const Sum x = is_corrected(side) ? loaded.input(side, row, i) : 0;
                        values[i] = gradient.at(loaded, row, i) * gradient.argument.scales[side][i] +
                                    (x * slopes[side][i] + offsets[side][i]);
                      }
                      const Piece piece = Piece::rounded(values);
                      side == 0 ? results.store(batch, row, piece) : branch_results.store(batch, row, piece);
                    }
                  });
}

}  // namespace chanwise::norm
