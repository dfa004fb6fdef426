// The count, the mean and the squared deviations of each channel, in one part of the batch.
// Tiles:  as in walk_parameters.h. A thread sums distances from its first row, so that a large mean cancels exactly.
// Limits: a thread has fewer than 2^31 elements.
#include "ops/norm/streaming/walk.cuh"

namespace chanwise::norm {

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    norm_statistics(const __grid_constant__ Streams streams, const Element* input, const Element* branch, Sum* parts,
                    Sum* branch_parts) {
  follow_earlier_kernels();
  const Walker walker(streams);
  const auto lane = walker.lane_of<input_stream>(input);
  [[maybe_unused]] const auto branch_lane = walker.lane_of<input_stream + 1>(branch);
  struct Loaded {
    Pieces inputs[sides];
  };
  ShiftedSums<Sum> sums[sides][WIDTH];
  int count = 0;
  walker.each_row(
      [&](const Batch& batch) {
        Loaded loaded{{lane.load(batch)}};
        if constexpr (BRANCH) loaded.inputs[sides - 1] = branch_lane.load(batch);
        return loaded;
      },
      [&](const Batch& /*batch*/, int row, const Loaded& loaded) {
#pragma unroll
        for (int side = 0; side < sides; ++side) {
          const Piece& piece = loaded.inputs[side].rows[row];
          if (count == 0) {
#pragma unroll
            for (int column = 0; column < WIDTH; ++column) sums[side][column].pivot = piece.widened(column);
          }
#pragma unroll
          for (int i = 0; i < GRAIN; ++i) sums[side][column_of(i)].add(piece.widened(i));
        }
        count += GRAIN / WIDTH;
      });
#pragma unroll
  for (int side = 0; side < sides; ++side) {
    Moments<Sum> moments[WIDTH];
#pragma unroll
    for (int column = 0; column < WIDTH; ++column) moments[column] = sums[side][column].moments(count);
    if (side > 0) sync_block();
    walker.store_part(moments, side == 0 ? parts : branch_parts);
  }
}

}  // namespace chanwise::norm
