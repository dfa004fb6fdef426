// How a block adds up what its workers have summed.
#pragma once

#include "ops/depthwise/direct/stages.cuh"

namespace chanwise::depthwise::direct {

// What can be added up: each has `merge`, and `for_fields`, which calls `use(index, field)`.
__device__ inline void merge(Sum& total, Sum other) { total += other; }
template <class Value>
__device__ inline void merge(Value& total, const Value& other) {
  total.merge(other);
}

template <class Use>
__device__ inline void for_fields(Sum& value, const Use& use) {
  use(0, value);
}
template <class Use>
__device__ inline void for_fields(Moments<Sum>& value, const Use& use) {
  use(0, value.count), use(1, value.mean), use(2, value.squares);
}
template <class Use>
__device__ inline void for_fields(GradientSums<Sum>& value, const Use& use) {
  use(0, value.sum), use(1, value.centered);
}

/// Adds up each lane's `Count` values `own(index)` over the workers, in a fixed order, through shared memory. One
/// thread then calls `store(lane * Count + index, total)`.
template <int Count, class Own, class Store>
__device__ __forceinline__ void add_up_workers(const Division& division, const ThreadPosition& position, const Own& own,
                                               const Store& store) {
  using Value = decltype(own(0));
  constexpr int size = sizeof(Value);
  constexpr int thread_bytes = (Count * size / sizeof(Sum) | 1) * sizeof(Sum);  // odd, to spread over the banks
#pragma unroll
  for (int i = 0; i < Count; ++i) store_shared(thread_index() * thread_bytes + i * size, own(i));
  sync_block();

  const int lanes = division.lanes.value;
  const int jobs = lesser(lanes, division.groups - position.first_group) * Count;
  int team_bits = 0;  // Threads that would be idle share a job.
  while (team_bits < 5 && jobs << (team_bits + 1) <= thread_count()) ++team_bits;
  const int team = 1 << team_bits;
  const int member = thread_index() & (team - 1);
#pragma unroll 1
  for (int first_job = 0; first_job < jobs; first_job += thread_count()) {
    const int job = first_job + (thread_index() >> team_bits);
    const int workers = job < jobs ? division.workers : 0;
    const int first = job / Count * thread_bytes + job % Count * size;
    Value total{};
#pragma unroll 4
    for (int worker = member; worker < workers; worker += team)
      merge(total, load_shared<Value>(first + worker * lanes * thread_bytes));
#pragma unroll 1
    for (int distance = team / 2; distance > 0; distance /= 2) {
      Value other = total;
      for_fields(other, [&](int /*index*/, Sum& field) { field = exchange_lanes(field, distance); });
      merge(total, other);
    }
    if (job < jobs && member == 0) store(job, total);
  }
}

/// Stores the block's part of the sums for a norm, as that operator takes them: by field, part and channel. Each
/// thread has added `count` results to each of its channels.
__device__ __forceinline__ void store_sums(const ThreadStages& stages, int count, const StageParameters& p,
                                           const Division& division, const ThreadPosition& position, int part,
                                           Sum* parts) {
  sync_block();  // they take the place of what was in shared memory
  add_up_workers<CHANNELS>(
      division, position, [&](int channel) { return stages.part(channel, count); },
      [&](int channel, auto total) {
        Sum* to = parts + (part * p.channels + position.first_group * CHANNELS + channel);
        for_fields(total, [&](int field, Sum value) { store_global(to + field * p.parts * p.channels, value); });
      });
}

}  // namespace chanwise::depthwise::direct
