// Stands in for src/device/ptx.cuh, which documents these functions. The added `site` lets a fault name its line.
#pragma once

#include "device/types.h"
#include "emulator/instructions.h"

#ifdef __HIP__
#include "emulator/amd_builtins.h"
// After the builtins that it calls.
#include "device/amd/lanes.cuh"
#endif

namespace chanwise {

// Threads.

using emulator::block_count;
using emulator::block_index;
using emulator::thread_count;

inline void sync_block(emulator::Site site = emulator::here()) { emulator::sync_block(site); }
inline bool sync_block_any(bool value, emulator::Site site = emulator::here()) {
  static thread_local bool any;  // A block's threads take turns on one thread of the host.
  emulator::sync_block(site);
  any = false;
  emulator::sync_block(site);
  any = any || value;
  emulator::sync_block(site);
  return any;
}
inline void sync_warp(emulator::Site site = emulator::here()) { emulator::sync_warp(site); }

#ifndef __HIP__
using emulator::thread_index;

template <class T>
T exchange_lanes(T value, int mask, emulator::Site site = emulator::here()) {
  static_assert(sizeof value <= sizeof(u64));
  u64 bits = 0;
  __builtin_memcpy(&bits, &value, sizeof value);
  bits = emulator::shuffle(bits, (thread_index() ^ mask) & 31, site);
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}

inline int first_lane(int value, emulator::Site site = emulator::here()) {
  return static_cast<int>(emulator::shuffle(value, 0, site));
}
#endif

// Numbers.

inline float widen(Float16 value) { return emulator::decode(value); }
inline Float16 to_float16(float value) { return emulator::encode(value); }
inline double exponential(double value) { return __builtin_exp(value); }
inline double error_complement(double value) { return __builtin_erfc(value); }

}  // namespace chanwise

#include "device/plain_numbers.cuh"

namespace chanwise {

// Global memory.

template <class T>
T load_global(const T* address, emulator::Site site = emulator::here()) {
  T value;
  emulator::read_global(&value, address, sizeof(T), alignof(T), site);
  return value;
}
inline u32 load_global_half(const u16* address, emulator::Site site = emulator::here()) {
  return load_global(address, site);
}
template <class T>
void store_global(T* address, T value, emulator::Site site = emulator::here()) {
  emulator::write_global(address, &value, sizeof(T), alignof(T), site);
}

// Shared memory.

template <class T>
T load_shared(int offset, emulator::Site site = emulator::here()) {
  T value;
  emulator::read_shared(&value, offset, sizeof(T), alignof(T), site);
  return value;
}
template <class T>
void store_shared(int offset, T value, emulator::Site site = emulator::here()) {
  emulator::write_shared(offset, &value, sizeof(T), alignof(T), site);
}

template <int Count, class Unit = u16>
Packet<Count, Unit> load_global_if(bool wanted, const void* address, emulator::Site site = emulator::here()) {
  return wanted ? load_global(static_cast<const Packet<Count, Unit>*>(address), site) : Packet<Count, Unit>{};
}
template <int Count, class Unit = u16>
Packet<Count, Unit> load_shared_if(bool wanted, int offset, emulator::Site site = emulator::here()) {
  return wanted ? load_shared<Packet<Count, Unit>>(offset, site) : Packet<Count, Unit>{};
}
template <int Count, class Unit>
void store_global_if(bool wanted, void* address, Packet<Count, Unit> packet, emulator::Site site = emulator::here()) {
  if (wanted) store_global(static_cast<Packet<Count, Unit>*>(address), packet, site);
}
template <int Count, class Unit>
void store_shared_if(bool wanted, int offset, Packet<Count, Unit> packet, emulator::Site site = emulator::here()) {
  if (wanted) store_shared(offset, packet, site);
}

inline u32 load_shared_here(int offset, emulator::Site site = emulator::here()) {
  return load_shared<u32>(offset, site);
}

template <int Bytes>
void copy_async(int offset, const void* source, bool present, emulator::Site site = emulator::here()) {
  static_assert(Bytes == 4 || Bytes == 8 || Bytes == 16);
  emulator::start_copy(offset, source, Bytes, present, site);
}

using emulator::commit_copies;

template <int Pending>
void wait_copies() {
  emulator::wait_copies(Pending);
}

// Tensor cores.

#ifndef CHANWISE_TWIN_LANES
template <bool Transpose, int Count>
void load_matrices(u32 (&matrices)[Count], int offset, emulator::Site site = emulator::here()) {
  emulator::load_matrices(matrices, Count, offset, Transpose, site);
}

template <class T, class Sum>
void multiply_16(Sum (&sum)[4], const u32 (&a)[4], u32 b0, u32 b1, emulator::Site site = emulator::here()) {
  const u32 b[] = {b0, b1};
  emulator::multiply<T, 16>(sum, a, b, site);
}

template <class T, class Sum>
void multiply_8(Sum (&sum)[4], u32 a0, u32 a1, u32 b, emulator::Site site = emulator::here()) {
  const u32 a[] = {a0, a1};
  emulator::multiply<T, 8>(sum, a, &b, site);
}
#endif

}  // namespace chanwise

#ifdef CHANWISE_TWIN_LANES
#include "device/amd/matrices.cuh"
#endif
