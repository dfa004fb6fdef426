// output = activation(input * scale + shift + branch * its scale + its shift + residual), and parts of its sum.
// Tiles:  as in walk_parameters.h. With a mean, a group is an image.
// Limits: none.
#include "ops/norm/streaming/argument.cuh"

namespace chanwise::norm {

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    norm_apply(const __grid_constant__ Streams streams, const Element* input, const Element* branch, const Sum* moments,
               const Sum* branch_moments, const Element* residual, Element* output, Sum* parts) {
  follow_earlier_kernels();
  const Walker walker(streams);
  const Argument argument(walker, {{input, branch}, {moments, branch_moments}, residual});
  auto results = walker.lane_of<output_stream>(output);
  PlainSum sums[WIDTH];
  walker.each_row([&](const Batch& batch) { return argument.load(batch); },
                  [&](const Batch& batch, int row, const Loaded& loaded) {
                    Sum values[GRAIN];
#pragma unroll
                    for (int i = 0; i < GRAIN; ++i) values[i] = curve_at<ACTIVATION>(argument.at(loaded, row, i)).value;
                    const Piece result = Piece::rounded(values);
                    results.store(batch, row, result);
#pragma unroll
                    for (int i = 0; MEAN && i < GRAIN; ++i) sums[column_of(i)].sum += result.widened(i);
                  });
  if constexpr (MEAN) walker.store_part(sums, parts);
}

}  // namespace chanwise::norm
