// Hopper's asynchronous matrix products, which four warps make together from shared memory. They need sm_90a.
// As with ptx.cuh, the test emulator replaces this file.
#pragma once

#include "device/ptx.cuh"

#ifndef __HIP__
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
    constexpr u64 swizzled = u64{1} << 62, eight_lines = u64{1024 >> 4} << 32;
    constexpr u32 panel = 8192 >> 4 << 16;
    return swizzled | eight_lines | (address + panel);
  }
};

/// A right factor without a swizzle. It is made of blocks of 8 columns of the product by 8 places in the depth, each
/// 128 bytes with a column's places together. Neighbouring blocks lie `across` apart, and the depth's two `down` apart.
struct Blocks {
  u32 start;  // with `down`, in units of 16 bytes
  u32 across;

  __device__ Blocks(int offset, int across, int down)
      : start((shared_address(offset) >> 4 & 0x3fff) | down >> 4 << 16), across(across >> 4) {}
  __device__ Blocks operator+(int bytes) const {
    Blocks moved = *this;
    moved.start += bytes >> 4;
    return moved;
  }

  [[nodiscard]] __device__ u64 descriptor() const { return u64{across} << 32 | start; }
};

/// Stores two 8x8 matrices, transposed. Lane l below 16 gives the offset for column l % 8 of matrix l / 8.
__device__ inline void store_transposed(int offset, const u32 (&matrices)[2]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1,%2};" ::"r"(shared_address(offset)),
               "r"(matrices[0]), "r"(matrices[1]));
}

/// Lets products see what this thread has stored or copied to shared memory. A barrier must follow.
__device__ inline void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

/// These two enclose a group of products.
__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

/// Waits until at most the newest `Pending` groups are in flight.
template <int Pending>
__device__ inline void wait_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

/// Keeps the compiler from reading sums ahead of the wait for them.
template <int Count>
__device__ __forceinline__ void claim_sums(float (&sums)[Count][4]) {
#pragma unroll
  for (int i = 0; i < 4 * Count; ++i) asm volatile("" : "+f"(sums[i / 4][i % 4])::"memory");
}

// An instruction names every one of its registers.
#define CHANWISE_BLOCK(B) "+f"(sums[B][0]), "+f"(sums[B][1]), "+f"(sums[B][2]), "+f"(sums[B][3])
#define CHANWISE_PANEL(B)                                                                       \
  CHANWISE_BLOCK(B), CHANWISE_BLOCK((B) + 1), CHANWISE_BLOCK((B) + 2), CHANWISE_BLOCK((B) + 3), \
      CHANWISE_BLOCK((B) + 4), CHANWISE_BLOCK((B) + 5), CHANWISE_BLOCK((B) + 6), CHANWISE_BLOCK((B) + 7)
#define CHANWISE_NAMES_8 "%0,%1,%2,%3"
#define CHANWISE_NAMES_16 CHANWISE_NAMES_8 ",%4,%5,%6,%7"
#define CHANWISE_NAMES_24 CHANWISE_NAMES_16 ",%8,%9,%10,%11"
#define CHANWISE_NAMES_32 CHANWISE_NAMES_24 ",%12,%13,%14,%15"
#define CHANWISE_NAMES_40 CHANWISE_NAMES_32 ",%16,%17,%18,%19"
#define CHANWISE_NAMES_48 CHANWISE_NAMES_40 ",%20,%21,%22,%23"
#define CHANWISE_NAMES_56 CHANWISE_NAMES_48 ",%24,%25,%26,%27"
#define CHANWISE_NAMES_64 CHANWISE_NAMES_56 ",%28,%29,%30,%31"
#define CHANWISE_NAMES_72 CHANWISE_NAMES_64 ",%32,%33,%34,%35"
#define CHANWISE_NAMES_80 CHANWISE_NAMES_72 ",%36,%37,%38,%39"
#define CHANWISE_NAMES_88 CHANWISE_NAMES_80 ",%40,%41,%42,%43"
#define CHANWISE_NAMES_96 CHANWISE_NAMES_88 ",%44,%45,%46,%47"
#define CHANWISE_NAMES_104 CHANWISE_NAMES_96 ",%48,%49,%50,%51"
#define CHANWISE_NAMES_112 CHANWISE_NAMES_104 ",%52,%53,%54,%55"
#define CHANWISE_NAMES_120 CHANWISE_NAMES_112 ",%56,%57,%58,%59"
#define CHANWISE_NAMES_128 CHANWISE_NAMES_120 ",%60,%61,%62,%63"
#define CHANWISE_NAMES_192                                            \
  CHANWISE_NAMES_128                                                  \
  ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79," \
  "%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define CHANWISE_NAMES_256                                                        \
  CHANWISE_NAMES_192                                                              \
  ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111," \
  "%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define CHANWISE_PRODUCT_OF(TYPE, COLUMNS, REST, ...)                                                              \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #COLUMNS "k16.f32." TYPE "." TYPE " {" CHANWISE_NAMES_##COLUMNS \
               "}, " REST ";"                                                                                      \
               : __VA_ARGS__                                                                                       \
               : CHANWISE_FACTORS)
#define CHANWISE_PRODUCT(COLUMNS, ...)                           \
  if constexpr (8 * Count == (COLUMNS) && is_same<T, Float16>) { \
    CHANWISE_PRODUCT_OF("f16", COLUMNS, __VA_ARGS__);            \
  } else if constexpr (8 * Count == (COLUMNS)) {                 \
    CHANWISE_PRODUCT_OF("bf16", COLUMNS, __VA_ARGS__);           \
  }

/// Starts sums (64 x 8 Count) += a (64x16) * b. Warp w of the four has rows 16w on, laid out as in `multiply_16`.
template <class T, bool TransposedA, bool TransposedB, int Count>
__device__ __forceinline__ void multiply_async(float (&sums)[Count][4], Matrix a, Matrix b) {
  static_assert(Count % 8 == 0 && Count <= 32);
#define CHANWISE_FACTORS "l"(a.descriptor()), "l"(b.descriptor()), "n"(+TransposedA), "n"(+TransposedB)
  CHANWISE_PRODUCT(64, "%32, %33, 1, 1, 1, %34, %35", CHANWISE_PANEL(0))
  CHANWISE_PRODUCT(128, "%64, %65, 1, 1, 1, %66, %67", CHANWISE_PANEL(0), CHANWISE_PANEL(8))
  CHANWISE_PRODUCT(192, "%96, %97, 1, 1, 1, %98, %99", CHANWISE_PANEL(0), CHANWISE_PANEL(8), CHANWISE_PANEL(16))
  CHANWISE_PRODUCT(256, "%128, %129, 1, 1, 1, %130, %131", CHANWISE_PANEL(0), CHANWISE_PANEL(8), CHANWISE_PANEL(16),
                   CHANWISE_PANEL(24))
#undef CHANWISE_FACTORS
}

/// The same with `a` in registers.
template <class T, int Count>
__device__ __forceinline__ void multiply_async(float (&own)[Count][4], const u32 (&a)[4], Blocks b) {
  static_assert(Count <= 16);
  float sums[16][4] = {};  // Every width then takes the same operands, and names only its own.
#pragma unroll
  for (int i = 0; i < 4 * Count; ++i) sums[i / 4][i % 4] = own[i / 4][i % 4];
#define CHANWISE_FACTORS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.descriptor())
#define CHANWISE_WIDTH(N) \
  CHANWISE_PRODUCT(N, "{%64,%65,%66,%67}, %68, 1, 1, 1, 0", CHANWISE_PANEL(0), CHANWISE_PANEL(8))
#define CHANWISE_WIDTHS(A, B, C, D) CHANWISE_WIDTH(A) CHANWISE_WIDTH(B) CHANWISE_WIDTH(C) CHANWISE_WIDTH(D)
  CHANWISE_WIDTHS(8, 16, 24, 32)
  CHANWISE_WIDTHS(40, 48, 56, 64)
  CHANWISE_WIDTHS(72, 80, 88, 96)
  CHANWISE_WIDTHS(104, 112, 120, 128)
#pragma unroll
  for (int i = 0; i < 4 * Count; ++i) own[i / 4][i % 4] = sums[i / 4][i % 4];
}

}  // namespace chanwise
#endif
