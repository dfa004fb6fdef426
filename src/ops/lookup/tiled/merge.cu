// Merges sorted runs of distinct keys, up to WAYS at a time.
// Tiles:  thread = a key, whose place is the number of smaller ones. It searches all the runs in step.
#include "device/ptx.cuh"
#include "ops/lookup/tiled/tiled_parameters.h"

namespace chanwise::lookup::tiled {

extern "C" __global__ __launch_bounds__(first_run) void merge_runs(const __grid_constant__ Merging merging,
                                                                   const u64* runs, u64* merged) {
  u32 image = block_index();
  const int own = first_run * static_cast<int>(take_from(image, ceil_div(merging.pixels, first_run))) + thread_index();
  if (own >= merging.pixels) return;
  const int first = own / merging.run / merging.ways * merging.ways * merging.run;
  const auto count = static_cast<int>(lesser<i64>(merging.pixels - first, i64{merging.ways} * merging.run));
  const u64* const keys = runs + i64{image} * merging.pixels + first;
  const u64 key = load_global(keys + own - first);

  // The number of a run's smaller keys lies between `ends[way]` and that plus `length`, less the run's start.
  int ends[WAYS];
#pragma unroll
  for (int way = 0; way < WAYS; ++way) ends[way] = static_cast<int>(lesser<i64>(i64{way} * merging.run, count));
  int place = first;
#pragma unroll
  for (int way = 0; way < WAYS; ++way) place -= ends[way];
  for (int length = merging.run; length > 0; length /= 2) {
    const int step = (length + 1) / 2;
    u64 probes[WAYS];
#pragma unroll
    for (int way = 0; way < WAYS; ++way) probes[way] = load_global(keys + lesser(ends[way] + step, count) - 1);
#pragma unroll
    for (int way = 0; way < WAYS; ++way) ends[way] += ends[way] + step <= count && probes[way] < key ? step : 0;
  }
#pragma unroll
  for (int way = 0; way < WAYS; ++way) place += ends[way];
  store_global(merged + i64{image} * merging.pixels + place, key);
}

}  // namespace chanwise::lookup::tiled
