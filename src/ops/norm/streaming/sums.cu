// Parts of the sums of g and of g * (input - mean), where g is the gradient of the activation's argument.
// Tiles:  as in walk_parameters.h.
// Limits: none. With GRAD_RESIDUAL it also stores g.
#include "ops/norm/streaming/argument.cuh"

namespace chanwise::norm {

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    norm_sums(const __grid_constant__ Streams streams, const Element* input, const Element* branch, const Sum* moments,
              const Sum* branch_moments, const Element* residual, const Element* of_output, const Element* of_mean,
              Element* of_residual, Sum* parts, Sum* branch_parts) {
  follow_earlier_kernels();
  const Walker walker(streams);
  const Sources sources{{input, branch}, {moments, branch_moments}, residual};
  const ArgumentGradient gradient(streams, walker, sources, of_output, of_mean);
  [[maybe_unused]] auto results = walker.lane_of<result_stream>(of_residual);
  PerColumn means[sides];
#pragma unroll
  for (int side = 0; side < sides; ++side) means[side] = walker.numbers(sources.moments[side], mean_row);

  GradientSums<Sum> sums[sides][WIDTH];
  walker.each_row([&](const Batch& batch) { return gradient.load(batch); },
                  [&](const Batch& batch, int row, const Loaded& loaded) {
                    Sum values[GRAIN];
#pragma unroll
                    for (int i = 0; i < GRAIN; ++i) {
                      values[i] = gradient.at(loaded, row, i);
#pragma unroll
                      for (int side = 0; side < sides; ++side) {
                        sums[side][column_of(i)].add(values[i], loaded.input(side, row, i) - means[side][i]);
                      }
                    }
                    if constexpr (GRAD_RESIDUAL) results.store(batch, row, Piece::rounded(values));
                  });
  walker.store_part(sums[0], parts);
  if constexpr (BRANCH) {
    // The first sum is the same for both, and this spares its registers.
#pragma unroll
    for (int column = 0; column < WIDTH; ++column) sums[sides - 1][column].sum = sums[0][column].sum;
    sync_block();
    walker.store_part(sums[sides - 1], branch_parts);
  }
}

}  // namespace chanwise::norm
