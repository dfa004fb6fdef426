// Adds up the parts of a weight gradient in a fixed order, and rounds once.
// Tiles:  thread = one tap or bias.
// Limits: fewer than 2^31 results, which the bound on the workspace implies.
#include "ops/depthwise/partial_sums.cuh"

namespace chanwise::depthwise {

extern "C" __global__ void add_partial_sums(const __grid_constant__ PartialSums sums, Element* weight, Element* bias,
                                            Sum* partial) {
  const i64 count = sums.filters * sums.results;
  int index = static_cast<int>(block_index()) * thread_count() + thread_index();
  if (index >= count) return;
  Sum total = 0;
#pragma unroll 8
  for (int part = 0; part < sums.parts; ++part) total += load_global(partial + part * count + index);
  const int result = take_from(index, sums.results);
  store_total(sums, {weight, bias, partial}, index, result, total);
}

}  // namespace chanwise::depthwise
