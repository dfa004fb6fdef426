// Adds up the parts of a weight gradient in a fixed order, and rounds once.
// Tiles:  block = a run of results, which are taps or biases; thread = every few parts of one of them.
// Limits: fewer than 2^31 results, which the bound on the workspace implies.
#include "ops/depthwise/partial_sums.cuh"

namespace chanwise::depthwise {

extern "C" __global__ void add_partial_sums(const __grid_constant__ PartialSums sums, Element* weight, Element* bias,
                                            Sum* partial) {
  const i64 count = sums.filters * sums.results;
  const int teams = adding_teams(sums.parts);
  const int run = adding_threads / teams;
  const int team = thread_index() / run;
  int index = static_cast<int>(block_index()) * run + thread_index() % run;
  Sum total = 0;
  if (index < count) {
#pragma unroll adding_batch
    for (int part = team; part < sums.parts; part += teams) total += load_global(partial + part * count + index);
  }
  store_shared(thread_index() * sizeof(Sum), total);
  sync_block();
  if (index >= count || team > 0) return;
#pragma unroll 4
  for (int other = 1; other < teams; ++other) total += load_shared<Sum>((other * run + thread_index()) * sizeof(Sum));
  const int result = take_from(index, sums.results);
  store_total(sums, {weight, bias, partial}, index, result, total);
}

}  // namespace chanwise::depthwise
