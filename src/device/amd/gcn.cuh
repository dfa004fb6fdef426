// Stands in for device/ptx.cuh, which documents these functions, on AMD cards with wavefronts of 64 or 32 lanes.
#pragma once

#include "device/types.h"

namespace chanwise {

__device__ inline float widen(Float16 value) { return __builtin_bit_cast(_Float16, value); }
__device__ inline Float16 to_float16(float value) { return __builtin_bit_cast(Float16, static_cast<_Float16>(value)); }
__device__ inline double exponential(double value) { return exp(value); }
__device__ inline double error_complement(double value) { return erfc(value); }

__device__ inline int lane_in_block() { return threadIdx.x; }

/// The same value. What depends on it stays in its loop, where the compiler would hold it in a register from the start.
__device__ inline int anew(int value) {
  asm volatile("" : "+v"(value));
  return value;
}

}  // namespace chanwise

#include "device/amd/lanes.cuh"
#include "device/plain_numbers.cuh"

namespace chanwise {

// Threads.

#ifdef CHANWISE_TWIN_LANES
__device__ inline int thread_count() { return blockDim.x / 2; }
#else
__device__ inline int thread_count() { return blockDim.x; }
#endif
__device__ inline u32 block_index() { return blockIdx.x; }
__device__ inline u32 block_count() { return gridDim.x; }

/// A wavefront arrives as one, so both of its warps must be at the same call.
__device__ inline void sync_block() { __syncthreads(); }

/// Lanes run in step, so only the order of their accesses is at stake.
__device__ inline void sync_warp() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

// Global memory.

template <class T>
__device__ inline T load_global(const T* address) {
  return *address;
}
__device__ inline u32 load_global_half(const u16* address) { return *address; }
template <class T>
__device__ inline void store_global(T* address, T value) {
  *address = value;
}

// Shared memory.

extern __shared__ __attribute__((aligned(16))) unsigned char shared_memory[];

template <class T>
__device__ inline T load_shared(int offset) {
  return *reinterpret_cast<const T*>(shared_memory + offset);
}
template <class T>
__device__ inline void store_shared(int offset, T value) {
  *reinterpret_cast<T*>(shared_memory + offset) = value;
}

template <int Count, class Unit = u16>
__device__ inline Packet<Count, Unit> load_global_if(bool wanted, const void* address) {
  return wanted ? load_global(static_cast<const Packet<Count, Unit>*>(address)) : Packet<Count, Unit>{};
}
template <int Count, class Unit = u16>
__device__ inline Packet<Count, Unit> load_shared_if(bool wanted, int offset) {
  return wanted ? load_shared<Packet<Count, Unit>>(offset) : Packet<Count, Unit>{};
}
template <int Count, class Unit>
__device__ inline void store_global_if(bool wanted, void* address, Packet<Count, Unit> packet) {
  if (wanted) store_global(static_cast<Packet<Count, Unit>*>(address), packet);
}
template <int Count, class Unit>
__device__ inline void store_shared_if(bool wanted, int offset, Packet<Count, Unit> packet) {
  if (wanted) store_shared(offset, packet);
}

__device__ inline u32 load_shared_here(int offset) { return load_shared<u32>(offset); }

// A copy may land at any time before its wait. Here it does so at once.
template <int Bytes>
__device__ inline void copy_async(int offset, const void* source, bool present) {
  store_shared(offset, load_global_if<Bytes / 2>(present, source));
}
__device__ inline void commit_copies() {}
template <int Pending>
__device__ inline void wait_copies() {}

#ifdef CHANWISE_TWIN_LANES

/// A word for `sync_block_any`, and one for each named barrier of barriers.cuh.
inline constexpr int barrier_names = 16;
__device__ inline int* barrier_words() {
  __shared__ int words[barrier_names];
  static_assert(sizeof words <= twinned_barrier_bytes);
  return words;
}

__device__ inline bool sync_block_any(bool value) {
  int* const any = barrier_words();
  sync_block();
  *any = 0;
  sync_block();
  if (value) *any = 1;
  sync_block();
  return first_lane(*any) != 0;
}

// Matrix cores.

/// A load whose value goes to other lanes.
template <class T>
__device__ inline T load_shared_for_warp(int offset) {
  return load_shared<T>(offset);
}

/// a * b, of 16x16. Lane 16q + r brings quarter q of the depth of a's row r and of b's column r, and gets rows 4q to
/// 4q + 3 of column r.
template <class T>
__device__ inline auto multiply_wavefront(Packet<4> a, Packet<4> b) {
  using Halves = _Float16 __attribute__((ext_vector_type(4)));
  using Shorts = short __attribute__((ext_vector_type(4)));
  using Floats = float __attribute__((ext_vector_type(4)));
  using Integers = int __attribute__((ext_vector_type(4)));
  Choose<is_same<T, i8>, Integers, Floats> sums = {};
  if constexpr (is_same<T, Float16>) {
    sums = __builtin_amdgcn_mfma_f32_16x16x16f16(__builtin_bit_cast(Halves, a), __builtin_bit_cast(Halves, b), sums, 0,
                                                 0, 0);
  } else if constexpr (is_same<T, BFloat16>) {
    sums = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(__builtin_bit_cast(Shorts, a), __builtin_bit_cast(Shorts, b), sums,
                                                     0, 0, 0);
  } else {
#ifdef __gfx90a__
    sums = __builtin_amdgcn_mfma_i32_16x16x16i8(a.words[0], b.words[0], sums, 0, 0, 0);
    sums = __builtin_amdgcn_mfma_i32_16x16x16i8(a.words[1], b.words[1], sums, 0, 0, 0);
#else
    sums =
        __builtin_amdgcn_mfma_i32_16x16x32_i8(__builtin_bit_cast(long, a), __builtin_bit_cast(long, b), sums, 0, 0, 0);
#endif
  }
  return sums;
}

/// The value is made here. The compiler would put the additions of many products off, and spill their terms. It also
/// keeps the jump over a short branch that no lane takes, where a matrix instruction would still write its registers.
template <class T>
__device__ inline void settle_here(T& value) {
  asm("" : "+v"(value));
}

#else

// Other kernels name these in discarded branches.
__device__ bool sync_block_any(bool value);
template <bool Transpose, int Count>
__device__ void load_matrices(u32 (&matrices)[Count], int offset);
template <class T, class Sum>
__device__ void multiply_16(Sum (&sum)[4], const u32 (&a)[4], u32 b0, u32 b1);

#endif

// So they do these, of device/warpgroup.cuh, which planners refuse here.

struct Matrix {
  __device__ explicit Matrix(int offset);
  __device__ Matrix operator+(int bytes) const;
};
__device__ void publish_shared();
__device__ void begin_products();
__device__ void commit_products();
template <int Pending>
__device__ void wait_products();
template <class Sum, int Blocks>
__device__ void claim_sums(Sum (&sums)[Blocks][4]);
template <class T, bool TransposedA, bool TransposedB, class Sum, int Blocks>
__device__ void multiply_async(Sum (&sums)[Blocks][4], Matrix a, Matrix b);

}  // namespace chanwise

#ifdef CHANWISE_TWIN_LANES
#include "device/amd/matrices.cuh"
#endif
