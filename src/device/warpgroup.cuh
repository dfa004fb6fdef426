// Hopper's asynchronous matrix products, which four warps make together from shared memory. They need sm_90a.
// As with ptx.cuh, the test emulator replaces this file.
#pragma once

#include "device/ptx.cuh"

#ifndef __HIP__
#include "device/pipeline.cuh"

namespace chanwise {

/// Where an operand starts. It is made of panels of 64 lines of 128 bytes, aligned to 1024, and piece p of 16 bytes
/// of line l lies at place p ^ (l % 8) in it. Either a line is one row or column of the product, or it holds 64 of
/// them for one place in the depth, and the operand is then called transposed.
struct Matrix {
  u32 address;  // in units of 16 bytes

  __device__ explicit Matrix(int offset) : address(shared_address(offset) >> 4 & 0x3fff) {}
  __device__ Matrix operator+(int bytes) const {
    Matrix moved = *this;
    moved.address += bytes >> 4;
    return moved;
  }

  [[nodiscard]] __device__ u64 descriptor() const {
    constexpr u64 by_128_bytes = u64{1} << 62, eight_lines = u64{1024 >> 4} << 32;
    constexpr u32 panel = 8192 >> 4 << 16;
    return by_128_bytes | eight_lines | (address + panel);
  }
};

/// A right factor made of 8x8 matrices of 128 bytes, in which each 16 bytes are one of the factor's columns. They may
/// lie at any multiple of 16 bytes, and overlap.
struct Matrices {
  u32 low;  // word of the descriptor
  u32 high;

  /// The pitches lead to the next matrix along the depth, and along the columns.
  __device__ Matrices(int offset, int depth_pitch, int column_pitch)
      : low(Matrix(offset).address + (depth_pitch << 12)), high(column_pitch >> 4) {}
  __device__ Matrices operator+(int bytes) const {
    Matrices moved = *this;
    moved.low += bytes >> 4;
    return moved;
  }

  [[nodiscard]] __device__ u64 descriptor() const { return u64{high} << 32 | low; }
};

/// These two enclose a group of products.
__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

/// Waits until at most the newest `Pending` groups are in flight.
template <int Pending>
__device__ inline void wait_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

/// Keeps the compiler from moving a read or a write of the sums past a fence or a wait.
template <int Blocks>
__device__ __forceinline__ void claim_sums(float (&sums)[Blocks][4]) {
#pragma unroll
  for (int i = 0; i < 4 * Blocks; ++i) asm volatile("" : "+f"(sums[i / 4][i % 4])::"memory");
}

template <int Blocks>
__device__ __forceinline__ void claim_sums(int (&sums)[Blocks][4]) {
#pragma unroll
  for (int i = 0; i < 4 * Blocks; ++i) asm volatile("" : "+r"(sums[i / 4][i % 4])::"memory");
}

// An instruction names every one of its registers. K is their constraint.
#define CHANWISE_BLOCK(K, B) K(sums[B][0]), K(sums[B][1]), K(sums[B][2]), K(sums[B][3])
#define CHANWISE_PANEL(K, B)                                                                                \
  CHANWISE_BLOCK(K, B), CHANWISE_BLOCK(K, (B) + 1), CHANWISE_BLOCK(K, (B) + 2), CHANWISE_BLOCK(K, (B) + 3), \
      CHANWISE_BLOCK(K, (B) + 4), CHANWISE_BLOCK(K, (B) + 5), CHANWISE_BLOCK(K, (B) + 6), CHANWISE_BLOCK(K, (B) + 7)
#define CHANWISE_SUMS_8(K) CHANWISE_BLOCK(K, 0)
#define CHANWISE_SUMS_16(K) CHANWISE_SUMS_8(K), CHANWISE_BLOCK(K, 1)
#define CHANWISE_SUMS_24(K) CHANWISE_SUMS_16(K), CHANWISE_BLOCK(K, 2)
#define CHANWISE_SUMS_32(K) CHANWISE_SUMS_24(K), CHANWISE_BLOCK(K, 3)
#define CHANWISE_SUMS_40(K) CHANWISE_SUMS_32(K), CHANWISE_BLOCK(K, 4)
#define CHANWISE_SUMS_48(K) CHANWISE_SUMS_40(K), CHANWISE_BLOCK(K, 5)
#define CHANWISE_SUMS_56(K) CHANWISE_SUMS_48(K), CHANWISE_BLOCK(K, 6)
#define CHANWISE_SUMS_112(K) CHANWISE_SUMS_48(K), CHANWISE_PANEL(K, 6)
#define CHANWISE_SUMS_64(K) CHANWISE_PANEL(K, 0)
#define CHANWISE_SUMS_128(K) CHANWISE_SUMS_64(K), CHANWISE_PANEL(K, 8)
#define CHANWISE_SUMS_192(K) CHANWISE_SUMS_128(K), CHANWISE_PANEL(K, 16)
#define CHANWISE_SUMS_256(K) CHANWISE_SUMS_192(K), CHANWISE_PANEL(K, 24)
#define CHANWISE_NAMES_8 "%0,%1,%2,%3"
#define CHANWISE_NAMES_16 CHANWISE_NAMES_8 ",%4,%5,%6,%7"
#define CHANWISE_NAMES_24 CHANWISE_NAMES_16 ",%8,%9,%10,%11"
#define CHANWISE_NAMES_32 CHANWISE_NAMES_24 ",%12,%13,%14,%15"
#define CHANWISE_NAMES_40 CHANWISE_NAMES_32 ",%16,%17,%18,%19"
#define CHANWISE_NAMES_48 CHANWISE_NAMES_40 ",%20,%21,%22,%23"
#define CHANWISE_NAMES_56 CHANWISE_NAMES_48 ",%24,%25,%26,%27"
#define CHANWISE_NAMES_64 CHANWISE_NAMES_56 ",%28,%29,%30,%31"
#define CHANWISE_NAMES_112 \
  CHANWISE_NAMES_64 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50,%51,%52,%53,%54,%55"
#define CHANWISE_NAMES_128 CHANWISE_NAMES_112 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define CHANWISE_NAMES_192                                            \
  CHANWISE_NAMES_128                                                  \
  ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79," \
  "%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define CHANWISE_NAMES_256                                                        \
  CHANWISE_NAMES_192                                                              \
  ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111," \
  "%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define CHANWISE_PRODUCT_OF(FORM, K, COLUMNS, REST)                                                           \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #COLUMNS FORM " {" CHANWISE_NAMES_##COLUMNS "}, " REST ";" \
               : CHANWISE_SUMS_##COLUMNS(K)                                                                   \
               : "l"(a.descriptor()), "l"(b.descriptor()), "n"(+TransposedA), "n"(+TransposedB))
#define CHANWISE_PRODUCT(COLUMNS, MATRICES, TRANSPOSES)                                         \
  if constexpr (8 * Blocks == (COLUMNS) && is_same<T, i8>) {                                    \
    CHANWISE_PRODUCT_OF("k32.s32.s8.s8", "+r", COLUMNS, MATRICES ", 1");                        \
  } else if constexpr (8 * Blocks == (COLUMNS) && is_same<T, Float16>) {                        \
    CHANWISE_PRODUCT_OF("k16.f32.f16.f16", "+f", COLUMNS, MATRICES ", 1, 1, 1, " TRANSPOSES);   \
  } else if constexpr (8 * Blocks == (COLUMNS)) {                                               \
    CHANWISE_PRODUCT_OF("k16.f32.bf16.bf16", "+f", COLUMNS, MATRICES ", 1, 1, 1, " TRANSPOSES); \
  }

/// Starts sums (64 x 8 Blocks) += a (64x16) * b. Warp w of the four has rows 16w on, laid out as in `multiply_16`.
/// In int8 the product is twice as deep, and no operand can be transposed.
template <class T, bool TransposedA, bool TransposedB, class Sum, int Blocks>
__device__ __forceinline__ void multiply_async(Sum (&sums)[Blocks][4], Matrix a, Matrix b) {
  static_assert(Blocks % 8 == 0 && Blocks <= 32 && (sizeof(T) == 2 || !(TransposedA || TransposedB)));
  CHANWISE_PRODUCT(64, "%32, %33", "%34, %35")
  CHANWISE_PRODUCT(128, "%64, %65", "%66, %67")
  CHANWISE_PRODUCT(192, "%96, %97", "%98, %99")
  CHANWISE_PRODUCT(256, "%128, %129", "%130, %131")
}

#define CHANWISE_FROM_REGISTERS_OF(TYPE, COLUMNS, FACTORS)                                                         \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #COLUMNS "k16.f32." TYPE "." TYPE " {" CHANWISE_NAMES_##COLUMNS \
               "}, " FACTORS ", 1, 1, 1, 0;"                                                                       \
               : CHANWISE_SUMS_##COLUMNS("+f")                                                                     \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.descriptor()))
#define CHANWISE_FROM_REGISTERS(COLUMNS, FACTORS)                 \
  if constexpr (8 * Blocks == (COLUMNS) && is_same<T, Float16>) { \
    CHANWISE_FROM_REGISTERS_OF("f16", COLUMNS, FACTORS);          \
  } else if constexpr (8 * Blocks == (COLUMNS)) {                 \
    CHANWISE_FROM_REGISTERS_OF("bf16", COLUMNS, FACTORS);         \
  }

/// The same, where each warp has its part of `a` in registers, as for `multiply_16`.
template <class T, int Blocks>
__device__ __forceinline__ void multiply_async(float (&sums)[Blocks][4], const u32 (&a)[4], Matrices b) {
  static_assert(Blocks <= 8 || Blocks == 14);
  CHANWISE_FROM_REGISTERS(8, "{%4,%5,%6,%7}, %8")
  CHANWISE_FROM_REGISTERS(16, "{%8,%9,%10,%11}, %12")
  CHANWISE_FROM_REGISTERS(24, "{%12,%13,%14,%15}, %16")
  CHANWISE_FROM_REGISTERS(32, "{%16,%17,%18,%19}, %20")
  CHANWISE_FROM_REGISTERS(40, "{%20,%21,%22,%23}, %24")
  CHANWISE_FROM_REGISTERS(48, "{%24,%25,%26,%27}, %28")
  CHANWISE_FROM_REGISTERS(56, "{%28,%29,%30,%31}, %32")
  CHANWISE_FROM_REGISTERS(64, "{%32,%33,%34,%35}, %36")
  CHANWISE_FROM_REGISTERS(112, "{%56,%57,%58,%59}, %60")
}

}  // namespace chanwise
#endif
