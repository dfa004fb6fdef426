// The count, the mean and the squared deviations of each channel, in one part of the batch.
// Tiles:  as in walk_parameters.h. A thread sums distances from its first row, so that a large mean cancels exactly.
// Limits: a thread has fewer than 2^31 elements.
#include "ops/norm/streaming/walk.cuh"

namespace chanwise::norm {

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    norm_statistics(const __grid_constant__ Streams streams, const Element* input, Sum* parts) {
  follow_earlier_kernels();
  const Walker walker(streams.walk);
  const auto lane = walker.lane_of(input, streams.input);
  ShiftedSums<Sum> sums[WIDTH];
  int count = 0;
  walker.each_row([&](Index row, bool present) { return lane.load(row, present); },
                  [&](Index /*row*/, const Piece& piece) {
                    if (count == 0) {
#pragma unroll
                      for (int column = 0; column < WIDTH; ++column) sums[column].pivot = piece.widened(column);
                    }
#pragma unroll
                    for (int i = 0; i < GRAIN; ++i) sums[column_of(i)].add(piece.widened(i));
                    count += GRAIN / WIDTH;
                  });
  Moments<Sum> moments[WIDTH];
#pragma unroll
  for (int column = 0; column < WIDTH; ++column) moments[column] = sums[column].moments(count);
  walker.store_part(moments, parts);
}

}  // namespace chanwise::norm
