// Every instruction and intrinsic that kernels use, behind a name that states its effect.
// AMD cards and the test emulator each replace this one file, so kernels reach memory and other threads only through
// it.
#pragma once

#ifdef __HIP__
#include "device/amd/gcn.cuh"
#else
#include "device/types.h"

namespace chanwise {

// Threads.

__device__ inline int thread_index() { return threadIdx.x; }
__device__ inline int thread_count() { return blockDim.x; }
__device__ inline u32 block_index() { return blockIdx.x; }
__device__ inline u32 block_count() { return gridDim.x; }

/// A kernel whose first statement is this call is launched while its predecessor in the stream drains, and waits here
/// for that one's results. On an H200 that saves 0.3 us. Letting it start any earlier gained no more.
__device__ inline void follow_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ inline void sync_block() { __syncthreads(); }
/// A barrier that also tells whether any thread passed true.
__device__ inline bool sync_block_any(bool value) { return __syncthreads_or(value); }
__device__ inline void sync_warp() { __syncwarp(); }

/// The value of lane `lane ^ mask`. All lanes take part.
template <class T>
__device__ inline T exchange_lanes(T value, int mask) {
  return __shfl_xor_sync(~0U, value, mask);
}

/// Lane 0's value, which the compiler then knows to be the same in all lanes. All lanes take part.
__device__ inline int first_lane(int value) { return __shfl_sync(~0U, value, 0); }

// Numbers.

__device__ inline float float_of_bits(u32 bits) { return __uint_as_float(bits); }
__device__ inline u32 bits_of_float(float value) { return __float_as_uint(value); }

__device__ inline double widen(double value) { return value; }
__device__ inline float widen(float value) { return value; }
__device__ inline int widen(int value) { return value; }
__device__ inline float widen(i8 value) { return value; }
__device__ inline float widen(BFloat16 value) { return __uint_as_float(u32{value.bits} << 16); }
__device__ inline float widen(Float16 value) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
}

/// One of the two or four values in a word, in as few instructions as can be.
template <class T>
__device__ inline float widen_field(u32 pair, int half) {
  return widen(T{static_cast<u16>(pair >> 16 * half)});
}
template <>
__device__ inline float widen_field<BFloat16>(u32 pair, int half) {
  return __uint_as_float(half == 0 ? pair << 16 : pair & 0xffff0000);
}
// The conversion instruction has an eighth of the rate of arithmetic. Instead the byte becomes the end of a fraction.
template <>
__device__ inline float widen_field<i8>(u32 word, int index) {
  return __uint_as_float(__byte_perm(word ^ 0x80808080, 0x4b000000, 0x7440 + index)) - (0x1p23F + 128);
}

/// The same half of two words, as one word.
__device__ inline u32 join_halves(u32 low, u32 high, int half) {
  return __byte_perm(low, high, half == 0 ? 0x5410 : 0x7632);
}

/// The same half of two words, a byte of each in turn.
__device__ inline u32 interleave_bytes(u32 even, u32 odd, int half) {
  return __byte_perm(even, odd, half == 0 ? 0x5140 : 0x7362);
}

/// Each word is four int8.
__device__ inline int add_byte_products(int sum, u32 a, u32 b) {
  asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
  return sum;
}

/// The same value, of which the optimiser then knows nothing. It can neither work the value out again at each use, nor
/// take apart what depends on it. An address must be in global memory.
__device__ inline u32 opaque(u32 value) {
  asm volatile("" : "+r"(value));
  return value;
}
__device__ inline int opaque(int value) { return static_cast<int>(opaque(static_cast<u32>(value))); }
__device__ inline i64 opaque(i64 value) {
  asm volatile("" : "+l"(value));
  return value;
}
__device__ inline float opaque(float value) {
  asm volatile("" : "+f"(value));
  return value;
}
__device__ inline double opaque(double value) {
  asm volatile("" : "+d"(value));
  return value;
}
template <class T>
__device__ inline T* opaque(T* address) {
  const void* untyped = address;  // NVRTC 13.0 fails on a pointer to a struct of one byte
  asm volatile("" : "+l"(untyped));
  __builtin_assume(__isGlobal(untyped));
  return static_cast<T*>(const_cast<void*>(untyped));
}

/// The word if `flags` has that bit, and else 0, as one selection. The compiler would make a mask of the bit, by
/// shifts.
__device__ inline u32 keep_if_set(u32 word, u32 flags, u32 bit) {
  asm("{.reg .pred p; .reg .b32 t; and.b32 t, %1, %2; setp.ne.u32 p, t, 0; selp.b32 %0, %0, 0, p;}"
      : "+r"(word)
      : "r"(flags), "r"(bit));
  return word;
}

__device__ inline float absolute(float value) { return fabsf(value); }
__device__ inline double absolute(double value) { return fabs(value); }

/// A NaN stays one. From sm_80 on each is one instruction, rather than a comparison and a selection.
#if __CUDA_ARCH__ >= 800
__device__ inline float at_least(float value, float bound) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(bound));
  return value;
}
__device__ inline float at_most(float value, float bound) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(bound));
  return value;
}
#else
__device__ inline float at_least(float value, float bound) { return value < bound ? bound : value; }
__device__ inline float at_most(float value, float bound) { return bound < value ? bound : value; }
#endif

/// to = a * b + c if `wanted`, as one predicated instruction. The compiler would add a selection.
__device__ inline void multiply_add_if(bool wanted, float& to, float a, float b, float c) {
  asm("{.reg .pred p; setp.ne.u32 p, %4, 0; @p fma.rn.f32 %0, %1, %2, %3;}"
      : "+f"(to)
      : "f"(a), "f"(b), "f"(c), "r"(+wanted));
}
__device__ inline void multiply_add_if(bool wanted, double& to, double a, double b, double c) {
  if (wanted) to = a * b + c;
}

/// sum += a * b if two labels are equal, as a comparison and a predicated instruction. The compiler would select.
__device__ inline void multiply_add_if_equal(float& sum, float a, float b, u32 left, u32 right) {
  asm("{.reg .pred p; setp.eq.u32 p, %3, %4; @p fma.rn.f32 %0, %1, %2, %0;}"
      : "+f"(sum)
      : "f"(a), "f"(b), "r"(left), "r"(right));
}
__device__ inline void multiply_add_if_equal(double& sum, double a, double b, u32 left, u32 right) {
  asm("{.reg .pred p; setp.eq.u32 p, %3, %4; @p fma.rn.f64 %0, %1, %2, %0;}"
      : "+d"(sum)
      : "d"(a), "d"(b), "r"(left), "r"(right));
}

/// In float these take the special-function unit, which is good to a few units in the last place.
/// They flush subnormal numbers to zero, which saves the six instructions that would scale those.
__device__ inline float exponential(float value) {
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(value) : "f"(value * 1.44269504F));
  return value;
}
__device__ inline double exponential(double value) { return exp(value); }
__device__ inline double error_complement(double value) { return erfc(value); }
__device__ inline float reciprocal(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}
__device__ inline double reciprocal(double value) { return 1 / value; }
__device__ inline float reciprocal_root(float value) { return rsqrtf(value); }
__device__ inline double reciprocal_root(double value) { return 1 / sqrt(value); }

/// Rounds to nearest, ties to even.
template <class T>
__device__ inline T narrow(decltype(widen(T{})) value) {
  return value;
}
template <>
__device__ inline Float16 narrow<Float16>(float value) {
  Float16 result;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
  return result;
}
template <>
__device__ inline BFloat16 narrow<BFloat16>(float value) {
  BFloat16 result;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
#else
  const u32 bits = __float_as_uint(value);
  result.bits = value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
  return result;
}

/// Two values rounded to nearest and saturated to int8, with the lower half of `above` above them.
__device__ inline u32 narrow_bytes(float low, float high, u32 above = 0) {
#if __CUDA_ARCH__ >= 720
  asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, %0;" : "+r"(above) : "r"(__float2int_rn(high)), "r"(__float2int_rn(low)));
  return above;
#else
  const auto byte = [](float value) { return min(max(__float2int_rn(value), -128), 127) & 0xffU; };
  return above << 16 | byte(high) << 8 | byte(low);
#endif
}
template <>
__device__ inline i8 narrow<i8>(float value) {
  return static_cast<i8>(narrow_bytes(value, 0));
}

// Global memory. An address must be aligned to the size of the access.

template <class T>
__device__ inline T load_global(const T* address) {
  return *address;
}
/// 16 bits, as the lower half of a word.
__device__ inline u32 load_global_half(const u16* address) {
  u32 word;
  asm volatile("ld.global.u16 %0, [%1];" : "=r"(word) : "l"(address));
  return word;
}
template <class T>
__device__ inline void store_global(T* address, T value) {
  *address = value;
}

/// Asks the L2 cache for what a load will soon want. It takes no register, and nothing waits for it.
__device__ inline void prefetch_if(bool wanted, const void* address) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %1, 0; @p prefetch.global.L2 [%0];}" ::"l"(address), "r"(+wanted));
}

// Shared memory, addressed by byte offsets into the launch's allocation.

extern __shared__ __align__(1024) unsigned char shared_memory[];

template <class T>
__device__ inline T load_shared(int offset) {
  return *reinterpret_cast<const T*>(shared_memory + offset);
}
template <class T>
__device__ inline void store_shared(int offset, T value) {
  *reinterpret_cast<T*>(shared_memory + offset) = value;
}

__device__ inline u32 shared_address(int offset) {
  return static_cast<u32>(__cvta_generic_to_shared(shared_memory)) + offset;
}

// Accesses that happen only if `wanted`; a load gives zeros otherwise. Behind an `if`, the compiler works each address
// of an unrolled loop out anew inside its branch, which took five times the instructions.

#define CHANWISE_IF(WANTED, INSTRUCTION) "{.reg .pred p; setp.ne.u32 p, " WANTED ", 0; @p " INSTRUCTION ";}"
#define CHANWISE_LOAD_IF(SPACE, ADDRESS)                                                                     \
  Packet<Count, Unit> v{};                                                                                   \
  if constexpr (Count * sizeof(Unit) == 1) {                                                                 \
    u32 byte = 0;                                                                                            \
    asm volatile(CHANWISE_IF("%2", "ld." SPACE ".u8 %0, [%1]") : "+r"(byte) : ADDRESS, "r"(+wanted));        \
    v.words[0] = byte;                                                                                       \
  } else if constexpr (Count * sizeof(Unit) == 2) {                                                          \
    asm volatile(CHANWISE_IF("%2", "ld." SPACE ".u16 %0, [%1]") : "+h"(v.words[0]) : ADDRESS, "r"(+wanted)); \
  } else if constexpr (Count * sizeof(Unit) == 4) {                                                          \
    asm volatile(CHANWISE_IF("%2", "ld." SPACE ".u32 %0, [%1]") : "+r"(v.words[0]) : ADDRESS, "r"(+wanted)); \
  } else if constexpr (Count * sizeof(Unit) == 8) {                                                          \
    asm volatile(CHANWISE_IF("%3", "ld." SPACE ".v2.u32 {%0,%1}, [%2]")                                      \
                 : "+r"(v.words[0]), "+r"(v.words[1])                                                        \
                 : ADDRESS, "r"(+wanted));                                                                   \
  } else {                                                                                                   \
    asm volatile(CHANWISE_IF("%5", "ld." SPACE ".v4.u32 {%0,%1,%2,%3}, [%4]")                                \
                 : "+r"(v.words[0]), "+r"(v.words[1]), "+r"(v.words[2]), "+r"(v.words[3])                    \
                 : ADDRESS, "r"(+wanted));                                                                   \
  }                                                                                                          \
  return v
#define CHANWISE_STORE_IF(SPACE, ADDRESS)                                                                              \
  if constexpr (Count * sizeof(Unit) == 1) {                                                                           \
    asm volatile(CHANWISE_IF("%1", "st." SPACE ".u8 [%0], %2")::ADDRESS, "r"(+wanted), "r"(u32{v.words[0]}));          \
  } else if constexpr (Count * sizeof(Unit) == 2) {                                                                    \
    asm volatile(CHANWISE_IF("%1", "st." SPACE ".u16 [%0], %2")::ADDRESS, "r"(+wanted), "h"(v.words[0]));              \
  } else if constexpr (Count * sizeof(Unit) == 4) {                                                                    \
    asm volatile(CHANWISE_IF("%1", "st." SPACE ".u32 [%0], %2")::ADDRESS, "r"(+wanted), "r"(v.words[0]));              \
  } else if constexpr (Count * sizeof(Unit) == 8) {                                                                    \
    asm volatile(CHANWISE_IF("%1", "st." SPACE ".v2.u32 [%0], {%2,%3}")::ADDRESS, "r"(+wanted), "r"(v.words[0]),       \
                 "r"(v.words[1]));                                                                                     \
  } else {                                                                                                             \
    asm volatile(CHANWISE_IF("%1", "st." SPACE ".v4.u32 [%0], {%2,%3,%4,%5}")::ADDRESS, "r"(+wanted), "r"(v.words[0]), \
                 "r"(v.words[1]), "r"(v.words[2]), "r"(v.words[3]));                                                   \
  }

// A tile may take a few bytes of a line, and its neighbours the rest. So its loads, and the asynchronous copies below,
// fetch the whole line into the L2 cache.
#if __CUDA_ARCH__ >= 750
#define CHANWISE_WHOLE_LINE ".L2::128B"
#else
#define CHANWISE_WHOLE_LINE ""
#endif

// The compiler keeps these in order with each other and with barriers, but not with the plain accesses above.
template <int Count, class Unit = u16>
__device__ inline Packet<Count, Unit> load_global_if(bool wanted, const void* address) {
  CHANWISE_LOAD_IF("global" CHANWISE_WHOLE_LINE, "l"(address));
}
template <int Count, class Unit = u16>
__device__ inline Packet<Count, Unit> load_shared_if(bool wanted, int offset) {
  CHANWISE_LOAD_IF("shared", "r"(shared_address(offset)));
}
template <int Count, class Unit>
__device__ inline void store_global_if(bool wanted, void* address, Packet<Count, Unit> v) {
  CHANWISE_STORE_IF("global", "l"(address))
}
template <int Count, class Unit>
__device__ inline void store_shared_if(bool wanted, int offset, Packet<Count, Unit> v) {
  CHANWISE_STORE_IF("shared", "r"(shared_address(offset)))
}
#undef CHANWISE_WHOLE_LINE
#undef CHANWISE_STORE_IF
#undef CHANWISE_LOAD_IF
#undef CHANWISE_IF

/// Two values rounded to nearest, as one word.
template <class T>
__device__ inline u32 narrow_pair(float low, float high) {
  return narrow<T>(low).bits | u32{narrow<T>(high).bits} << 16;
}

template <>
__device__ inline u32 narrow_pair<i8>(float low, float high) {
  return narrow_bytes(low, high);
}

/// A load that the compiler neither moves nor merges with another, for loops that are scheduled by hand.
__device__ inline u32 load_shared_here(int offset) {
  u32 word;
  asm volatile("ld.volatile.shared.u32 %0, [%1];" : "=r"(word) : "r"(shared_address(offset)));
  return word;
}

#if __CUDA_ARCH__ >= 800
/// Starts a copy of 4, 8 or 16 bytes to shared memory. Unless `present`, it writes zeros and reads nothing.
template <int Bytes>
__device__ inline void copy_async(int offset, const void* source, bool present) {
  if constexpr (Bytes == 16) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared_address(offset)), "l"(source),
                 "r"(present ? 16 : 0)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %2, %3;" ::"r"(shared_address(offset)), "l"(source),
                 "n"(Bytes), "r"(present ? Bytes : 0)
                 : "memory");
  }
}

/// Closes a group: the copies that this thread has started since the last one.
__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits until at most the newest `Pending` of this thread's groups are in flight.
template <int Pending>
__device__ inline void wait_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}
#else
// A copy may land at any time before its wait. Here it does so at once.
template <int Bytes>
__device__ inline void copy_async(int offset, const void* source, bool present) {
  store_shared(offset, present ? load_global(static_cast<const Packet<Bytes / 2>*>(source)) : Packet<Bytes / 2>{});
}
__device__ inline void commit_copies() {}
template <int Pending>
__device__ inline void wait_copies() {}
#endif

// Tensor cores, from sm_75 on; bfloat16 needs sm_80. All lanes take part in each call. In an 8x8 matrix of 16-bit
// values, lane l holds row l / 4, columns 2 * (l % 4) and the next, as one word.

/// Loads four 8x8 matrices. Lane l gives the offset of row l % 8 of matrix l / 8.
template <bool Transpose>
__device__ inline void load_matrices(u32 (&matrices)[4], int offset) {
  if constexpr (Transpose) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
                 : "r"(shared_address(offset)));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
                 : "r"(shared_address(offset)));
  }
}

/// Loads two, whose rows the first 16 lanes give.
template <bool Transpose>
__device__ inline void load_matrices(u32 (&matrices)[2], int offset) {
  if constexpr (Transpose) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0,%1}, [%2];"
                 : "=r"(matrices[0]), "=r"(matrices[1])
                 : "r"(shared_address(offset)));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0,%1}, [%2];"
                 : "=r"(matrices[0]), "=r"(matrices[1])
                 : "r"(shared_address(offset)));
  }
}

/// sum (16x8) += a (16x8) * b (8x8). `a0` and `a1` are a's upper and lower halves, and `b` is transposed. `sum` is two
/// values of the upper half, then of the lower.
template <class T>
__device__ inline void multiply_8(float (&sum)[4], u32 a0, u32 a1, u32 b) {
  static_assert(is_same<T, Float16>);
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
               : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
               : "r"(a0), "r"(a1), "r"(b));
}

/// Two of those in a row. From sm_80 on it is one instruction, as are the two rectifiers below.
template <class T>
__device__ inline void multiply_16(float (&sum)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  multiply_8<T>(sum, a[0], a[1], b0);
  multiply_8<T>(sum, a[2], a[3], b1);
}

/// The same two for int8. A word holds four values, and so the products are twice as deep.
template <class T>
__device__ inline void multiply_8(int (&sum)[4], u32 a0, u32 a1, u32 b) {
#if __CUDA_ARCH__ >= 800
  asm volatile("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
               : "+r"(sum[0]), "+r"(sum[1]), "+r"(sum[2]), "+r"(sum[3])
               : "r"(a0), "r"(a1), "r"(b));
#else
  asm volatile(
      "mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0,%1}, {%4}, {%6}, {%0,%1};"
      "mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%2,%3}, {%5}, {%6}, {%2,%3};"
      : "+r"(sum[0]), "+r"(sum[1]), "+r"(sum[2]), "+r"(sum[3])
      : "r"(a0), "r"(a1), "r"(b));
#endif
}
template <class T>
__device__ inline void multiply_16(int (&sum)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#if __CUDA_ARCH__ >= 800
  asm volatile("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
               : "+r"(sum[0]), "+r"(sum[1]), "+r"(sum[2]), "+r"(sum[3])
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
  multiply_8<T>(sum, a[0], a[1], b0);
  multiply_8<T>(sum, a[2], a[3], b1);
#endif
}

}  // namespace chanwise

#include "device/rectifiers.cuh"

namespace chanwise {

#if __CUDA_ARCH__ >= 800
#define CHANWISE_TENSOR_TYPE(T, NAME)                                                        \
  template <>                                                                                \
  __device__ inline void multiply_16<T>(float (&sum)[4], const u32(&a)[4], u32 b0, u32 b1) { \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." NAME "." NAME                      \
                 ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                \
                 : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])                    \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));            \
  }                                                                                          \
  template <>                                                                                \
  __device__ inline void multiply_8<T>(float (&sum)[4], u32 a0, u32 a1, u32 b) {             \
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32." NAME "." NAME                       \
                 ".f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"                         \
                 : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])                    \
                 : "r"(a0), "r"(a1), "r"(b));                                                \
  }                                                                                          \
  template <>                                                                                \
  __device__ inline u32 narrow_pair<T>(float low, float high) {                              \
    u32 pair;                                                                                \
    asm("cvt.rn." NAME "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));             \
    return pair;                                                                             \
  }                                                                                          \
  template <>                                                                                \
  __device__ inline u32 narrow_rectified_pair<T>(float low, float high) {                    \
    u32 pair;                                                                                \
    asm("cvt.rn.relu." NAME "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));        \
    return pair;                                                                             \
  }                                                                                          \
  template <>                                                                                \
  __device__ inline u32 multiply_add_rectified<T>(u32 a, u32 b, u32 c) {                     \
    asm("fma.rn.relu." NAME "x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));                \
    return a;                                                                                \
  }
CHANWISE_TENSOR_TYPE(Float16, "f16")
CHANWISE_TENSOR_TYPE(BFloat16, "bf16")
#undef CHANWISE_TENSOR_TYPE
#endif

}  // namespace chanwise
#endif
