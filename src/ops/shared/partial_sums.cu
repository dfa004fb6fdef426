// Adds up the parts of a weight gradient in a fixed order, and rounds once.
// Tiles:  block = a run of results, which are taps or biases; thread = every few parts of one of them.
// Limits: fewer than 2^31 results, which the bound on the workspace implies.
#include "ops/shared/partial_sums.cuh"

namespace chanwise {

extern "C" __global__ void add_partial_sums(const __grid_constant__ FilterSums sums, Element* weight, Element* bias,
                                            Sum* partial) {
  follow_earlier_kernels();
  const i64 count = sums.filters * sums.results;
  const int teams = adding_teams(sums.parts);
  const int run = adding_threads / teams;
  const int team = thread_index() / run;
  int index = static_cast<int>(block_index()) * run + thread_index() % run;
  Sum total = 0;
  // Unrolled by the compiler, the last few parts would take a round trip for each bit of their count.
#pragma unroll 1
  for (int first = team; first < sums.parts && index < count; first += adding_batch * teams) {
    Sum terms[adding_batch] = {};
#pragma unroll
    for (int i = 0; i < adding_batch; ++i) {
      const int part = first + i * teams;
      if (part < sums.parts) terms[i] = load_global(partial + part * count + index);
    }
#pragma unroll
    for (const Sum term : terms) total += term;
  }
  store_shared(thread_index() * sizeof(Sum), total);
  sync_block();
  if (index >= count || team > 0) return;
#pragma unroll 4
  for (int other = 1; other < teams; ++other) total += load_shared<Sum>((other * run + thread_index()) * sizeof(Sum));
  const int result = take_from(index, sums.results);
  store_total(sums, {weight, bias, partial}, index, result, total);
}

}  // namespace chanwise
