// Stands in for device/pipeline.cuh, which documents these functions, for the twin lanes of twins.h. A warp is then a
// wavefront, and so may spin while others work. Only what the banded kernels use is here.
#pragma once

#include "device/ptx.cuh"

namespace chanwise {

__device__ inline int add_for_twins(int* word, int value) {
  int before = 0;
  if (own_twin() == 0) before = __hip_atomic_fetch_add(word, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_WORKGROUP);
  return of_twin<0>(before);
}

__device__ inline int add_shared(int offset, int value) {
  return add_for_twins(reinterpret_cast<int*>(shared_memory + offset), value);
}

// Spins until the warps' count of arrivals is one that `suffices`.
template <class Test>
__device__ inline void wait_for_arrivals(int* count, const Test& suffices) {
  while (
      !suffices(static_cast<u32>(first_lane(__hip_atomic_load(count, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_WORKGROUP)))))
    __builtin_amdgcn_s_sleep(1);
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

__device__ inline void sync_warps(int name, int warps) {
  int* const count = barrier_words() + name;
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  sync_warp();
  const u32 earlier = first_lane(thread_index() % 32 == 0 ? add_for_twins(count, 1) : 0);
  const u32 wanted = earlier - earlier % warps + warps;
  wait_for_arrivals(count, [&](u32 arrivals) { return arrivals >= wanted; });
}

__device__ inline u32 pick_halves(u32 low, int low_half, u32 high, int high_half, int /*tag*/) {
  return (low >> 16 * low_half & 0xffff) | high >> 16 * high_half << 16;
}

// One word counts all arrivals, and the other holds those of a phase. The named barriers start here too.
__device__ inline void init_barrier(int barrier, int arrivals) {
  store_shared(barrier, Packet<4>{{0, static_cast<u32>(arrivals)}});
  for (int name = 1; name < barrier_names; ++name) barrier_words()[name] = 0;
}

__device__ inline void arrive(int barrier, int count = 1) {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  add_shared(barrier, count);
}

__device__ inline void arrive_after_copies(int barrier) { arrive(barrier); }

__device__ inline void wait_barrier(int barrier, int phase) {
  const u32 in_phase = first_lane(load_shared<int>(barrier + 4));
  wait_for_arrivals(reinterpret_cast<int*>(shared_memory + barrier),
                    [&](u32 arrivals) { return (arrivals / in_phase ^ phase) % 2 != 0; });
}

}  // namespace chanwise
