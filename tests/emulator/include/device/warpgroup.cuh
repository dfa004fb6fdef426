// Stands in for src/device/warpgroup.cuh, which documents these functions.
#pragma once

#include "device/pipeline.cuh"

namespace chanwise {

struct Matrix {
  int offset;

  explicit Matrix(int offset) : offset(offset) {}
  Matrix operator+(int bytes) const { return Matrix(offset + bytes); }
};

inline void begin_products() {}
using emulator::commit_products;

template <int Pending>
void wait_products(emulator::Site site = emulator::here()) {
  emulator::wait_products(Pending, site);
}

template <class Sum, int Blocks>
void claim_sums(Sum (& /*sums*/)[Blocks][4]) {}

template <class T, bool TransposedA, bool TransposedB, class Sum, int Blocks>
void multiply_async(Sum (&sums)[Blocks][4], Matrix a, Matrix b, emulator::Site site = emulator::here()) {
  emulator::start_product({.sums = sums[0],
                           .columns = 8 * Blocks,
                           .is_float16 = is_same<T, Float16>,
                           .is_int8 = is_same<T, i8>,
                           .a = {a.offset, TransposedA},
                           .b = {b.offset, TransposedB}},
                          site);
}

}  // namespace chanwise
