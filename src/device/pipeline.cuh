// What warps that feed each other need: barriers in shared memory, and the copy engine.
// As with ptx.cuh, AMD cards and the test emulator replace this file.
#pragma once

#if defined(__HIP__) && defined(CHANWISE_TWIN_LANES)
#include "device/amd/barriers.cuh"
#elif defined(__HIP__)
#include "device/ptx.cuh"  // which has `read_lane`, and the rest needs twin lanes
#else
#include "device/ptx.cuh"
#include "device/tensor_map.h"

namespace chanwise {

// Warps.

/// A barrier for `warps` whole warps. Its name is 1 to 15, and always stands for as many. An `init_barrier` must
/// come first, with its `sync_block`.
__device__ inline void sync_warps(int name, int warps) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(32 * warps) : "memory");
}

/// A bit for each lane that passed true. All lanes take part.
__device__ inline u32 lanes_where(bool value) { return __ballot_sync(~0U, value); }

/// The value of lane `lane`. All lanes take part.
__device__ inline u32 read_lane(u32 value, int lane) { return __shfl_sync(~0U, value, lane); }

/// Adds to a word of shared memory, atomically, and returns what it held. It orders nothing.
__device__ inline int add_shared(int offset, int value) {
  return atomicAdd(reinterpret_cast<int*>(shared_memory + offset), value);
}

/// On sm_90 four warps together go down or up to `Count` registers a thread, a multiple of 8. Other cards keep theirs.
template <int Count>
__device__ inline void lend_registers() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
#endif
}
template <int Count>
__device__ inline void borrow_registers() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
#endif
}

/// A half of one word and a half of another, as one word. The compiler takes results with different tags to differ,
/// and so keeps each in its place among a product's four registers. Otherwise it moves them there for every product.
__device__ inline u32 pick_halves(u32 low, int low_half, u32 high, int high_half, int tag) {
  const u32 selector = 0x5410 + 0x22 * low_half + 0x2200 * high_half + ((tag + 1) << 16);
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selector));
  return low;
}

// Matrices, as in ptx.cuh. All lanes take part.

__device__ inline u32 transposed_matrix(u32 matrix) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(matrix));
  return matrix;
}

/// The reverse of `load_matrices`.
template <bool Transpose>
__device__ inline void store_matrices(int offset, const u32 (&matrices)[4]) {
#if __CUDA_ARCH__ >= 900
  if constexpr (Transpose) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(shared_address(offset)),
                 "r"(matrices[0]), "r"(matrices[1]), "r"(matrices[2]), "r"(matrices[3])
                 : "memory");
  } else {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(shared_address(offset)),
                 "r"(matrices[0]), "r"(matrices[1]), "r"(matrices[2]), "r"(matrices[3])
                 : "memory");
  }
#else
  const int lane = thread_index() % 32;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    store_shared(read_lane(offset, 8 * i + lane / 4) + lane % 4 * 4,
                 Transpose ? transposed_matrix(matrices[i]) : matrices[i]);
  }
#endif
}

// A barrier takes 8 aligned bytes of shared memory. It goes through phases, from 0 on, each of which ends with the last
// of a fixed number of arrivals. A warp that has waited for a phase sees what the arriving threads had seen or done.

/// Lets the copy engine, and a warpgroup's products, see what this thread has written to shared memory. A barrier must
/// follow.
__device__ inline void publish_shared() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

/// One thread does this, before a `sync_block`. The copy engine sees it after `publish_shared`.
__device__ inline void init_barrier(int barrier, int arrivals) {
#if __CUDA_ARCH__ >= 800
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(arrivals) : "memory");
#else
  // Older cards count all arrivals in one word, and keep those of a phase in the other.
  store_shared(barrier, Packet<4>{{0, static_cast<u32>(arrivals)}});
#endif
}

/// For one lane to arrive for its warp, a `sync_warp` must come first.
__device__ inline void arrive(int barrier, int count = 1) {
#if __CUDA_ARCH__ >= 900
  asm volatile("mbarrier.arrive.shared.b64 _, [%0], %1;" ::"r"(shared_address(barrier)), "r"(count) : "memory");
#elif __CUDA_ARCH__ >= 800
  for (int i = 0; i < count; ++i) {
    asm volatile("{.reg .b64 state; mbarrier.arrive.shared.b64 state, [%0];}" ::"r"(shared_address(barrier))
                 : "memory");
  }
#else
  __threadfence_block();
  add_shared(barrier, count);
#endif
}

/// Arrives once all of this thread's `copy_async`s so far have landed, and returns at once. It covers only those.
__device__ inline void arrive_after_copies(int barrier) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(barrier)) : "memory");
#else
  arrive(barrier);
#endif
}

/// Waits for the end of a phase, of which only the parity counts: the barrier must be in that phase or in the next.
/// So phase -1 has ended from the start. All lanes take part.
__device__ inline void wait_barrier(int barrier, int phase) {
#if __CUDA_ARCH__ >= 800
#if __CUDA_ARCH__ >= 900
#define CHANWISE_POLL "try_wait"
#else
#define CHANWISE_POLL "test_wait"
#endif
  asm volatile("{.reg .pred p; again: mbarrier." CHANWISE_POLL
               ".parity.shared.b64 p, [%0], %1; @!p bra again;}" ::"r"(shared_address(barrier)),
               "r"(phase & 1)
               : "memory");
#undef CHANWISE_POLL
#else
  while ((load_shared_here(barrier) / load_shared_here(barrier + 4) ^ phase) % 2 == 0) __nanosleep(20);
  __threadfence_block();
  sync_warp();
#endif
}

// The copy engine, from sm_90 on. One thread starts a copy. A box lies at a multiple of 128 bytes in shared memory, and
// starts at a multiple of 16 bytes along axis 0.

/// True in one lane, which is always the same. Unlike a test of its number, this tells the compiler that there is just
/// one. All lanes take part.
__device__ inline bool is_elected() {
  u32 elected = 0;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected != 0;
}

/// Arrives, and makes the phase last until the engine has brought so many more bytes.
__device__ inline void arrive_expecting(int barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(barrier)), "r"(bytes)
               : "memory");
}

/// The whole box counts towards the barrier's bytes, its zeros too. Coordinates may be negative.
__device__ inline void load_box(int offset, const TensorMap& map, const int (&at)[TensorMap::axes], int barrier) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2,%3,%4,%5,%6}], "
      "[%7];" ::"r"(shared_address(offset)),
      "l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]), "r"(shared_address(barrier))
      : "memory");
}

/// Contiguous bytes, with no map. The offset, the source and the size are multiples of 16.
__device__ inline void load_span(int offset, const void* source, int bytes, int barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                   shared_address(offset)),
               "l"(source), "r"(bytes), "r"(shared_address(barrier))
               : "memory");
}

/// The box's writers must have called `publish_shared`. Coordinates may not be negative.
__device__ inline void store_box(const TensorMap& map, const int (&at)[TensorMap::axes], int offset) {
  asm volatile(
      "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%0, {%1,%2,%3,%4,%5}], [%6];"
      "cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]), "r"(shared_address(offset))
      : "memory");
}

/// Waits until the engine has read all but the newest `Pending` of this thread's boxes. None may be left at the end.
template <int Pending>
__device__ inline void wait_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
}

/// Waits until all of this thread's boxes are in global memory, too.
__device__ inline void finish_stores() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

}  // namespace chanwise
#endif
