// Stands in for src/device/warpgroup.cuh, which documents these functions.
#pragma once

#include "device/pipeline.cuh"

namespace chanwise {

struct Matrix {
  int offset;

  explicit Matrix(int offset) : offset(offset) {}
  Matrix operator+(int bytes) const { return Matrix(offset + bytes); }
};

struct Matrices {
  int offset;
  int depth_pitch;
  int column_pitch;

  Matrices(int offset, int depth_pitch, int column_pitch)
      : offset(offset), depth_pitch(depth_pitch), column_pitch(column_pitch) {}
  Matrices operator+(int bytes) const { return {offset + bytes, depth_pitch, column_pitch}; }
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

template <class T, int Blocks>
void multiply_async(float (&sums)[Blocks][4], const u32 (&a)[4], Matrices b, emulator::Site site = emulator::here()) {
  emulator::start_product({.sums = sums[0],
                           .columns = 8 * Blocks,
                           .is_float16 = is_same<T, Float16>,
                           .a = {.in_registers = true, .words = {a[0], a[1], a[2], a[3]}},
                           .b = {.offset = b.offset, .depth_pitch = b.depth_pitch, .side_pitch = b.column_pitch}},
                          site);
}

}  // namespace chanwise
