// Stands in for src/device/warpgroup.cuh, which documents these functions.
#pragma once

#include "device/ptx.cuh"

namespace chanwise {

struct Matrix {
  int offset;

  explicit Matrix(int offset) : offset(offset) {}
  Matrix operator+(int bytes) const { return Matrix(offset + bytes); }
};

struct Blocks {
  int start;
  int across;
  int down;

  Blocks(int offset, int across, int down) : start(offset), across(across), down(down) {}
  Blocks operator+(int bytes) const { return {start + bytes, across, down}; }
};

inline void store_transposed(int offset, const u32 (&matrices)[2], emulator::Site site = emulator::here()) {
  emulator::store_transposed(offset, matrices, 2, site);
}

inline void publish_shared() {}
inline void begin_products() {}
using emulator::commit_products;

template <int Pending>
void wait_products(emulator::Site site = emulator::here()) {
  emulator::wait_products(Pending, site);
}

template <int Count>
void claim_sums(float (& /*sums*/)[Count][4]) {}

template <class T, bool TransposedA, bool TransposedB, int Count>
void multiply_async(float (&sums)[Count][4], Matrix a, Matrix b, emulator::Site site = emulator::here()) {
  emulator::start_product({.sums = sums[0],
                           .columns = 8 * Count,
                           .is_float16 = is_same<T, Float16>,
                           .a = {a.offset, TransposedA},
                           .b = {b.offset, TransposedB}},
                          site);
}

template <class T, int Count>
void multiply_async(float (&sums)[Count][4], const u32 (&a)[4], Blocks b, emulator::Site site = emulator::here()) {
  emulator::start_product({.sums = sums[0],
                           .columns = 8 * Count,
                           .is_float16 = is_same<T, Float16>,
                           .b = {b.start, false, b.across, b.down},
                           .a_in_registers = true,
                           .registers = {a[0], a[1], a[2], a[3]}},
                          site);
}

}  // namespace chanwise
