// Stands in for src/device/pipeline.cuh, which documents these functions.
#pragma once

#include "device/ptx.cuh"
#include "emulator/pipeline.h"

namespace chanwise {

using emulator::add_shared;
using emulator::arrive;
using emulator::arrive_after_copies;
using emulator::arrive_expecting;
using emulator::init_barrier;
using emulator::load_box;
using emulator::load_span;
using emulator::publish_shared;
using emulator::store_box;
using emulator::sync_warps;
using emulator::wait_barrier;

#ifndef CHANWISE_TWIN_LANES
using emulator::lanes_where;
using emulator::transposed_matrix;

#ifndef __HIP__
inline u32 read_lane(u32 value, int lane, emulator::Site site = emulator::here()) {
  return static_cast<u32>(emulator::shuffle(value, lane & 31, site));
}
#endif

template <bool Transpose>
void store_matrices(int offset, const u32 (&matrices)[4], emulator::Site site = emulator::here()) {
  emulator::store_matrices(offset, matrices, Transpose, site);
}
#endif

inline u32 pick_halves(u32 low, int low_half, u32 high, int high_half, int /*tag*/) {
  return (low >> 16 * low_half & 0xffff) | high >> 16 * high_half << 16;
}

template <int Count>
void lend_registers() {
  static_assert(Count % 8 == 0 && Count >= 24 && Count <= 256);
}
template <int Count>
void borrow_registers() {
  lend_registers<Count>();
}

template <int Pending>
void wait_stores(emulator::Site site = emulator::here()) {
  emulator::wait_stores(Pending, site);
}
inline bool is_elected() { return thread_index() % 32 == 0; }
inline void finish_stores(emulator::Site site = emulator::here()) { emulator::wait_stores(0, site); }

}  // namespace chanwise
