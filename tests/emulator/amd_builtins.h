// What lanes.cuh and matrices.cuh of device/amd/ call, for the host compiler.
#pragma once

#include "emulator/wavefront.h"

namespace chanwise {

using emulator::lane_in_block;

inline int anew(int value) { return value; }

// These two count the mask's bits that stand for lower lanes, in the lower and in the upper half of a wavefront.
inline int __builtin_amdgcn_mbcnt_lo(u32 mask, int sum) {
  return sum + __builtin_popcountll(mask & ((u64{1} << emulator::wavefront_lane()) - 1));
}
inline int __builtin_amdgcn_mbcnt_hi(u32 mask, int sum) {
  return sum + __builtin_popcountll(u64{mask} << 32 & ((u64{1} << emulator::wavefront_lane()) - 1));
}

inline int __builtin_amdgcn_ds_bpermute(int byte, int value, emulator::Site site = emulator::here()) {
  return static_cast<int>(emulator::read_wavefront_lane(value, byte / 4, site));
}

inline int __builtin_amdgcn_readfirstlane(int value, emulator::Site site = emulator::here()) {
  return static_cast<int>(emulator::read_wavefront_lane(value, 0, site));
}

inline u64 __builtin_amdgcn_ballot_w64(bool value, emulator::Site site = emulator::here()) {
  return emulator::wavefront_lanes_where(value, site);
}

// Only as a permutation of each four lanes, with no row or bank masked.
inline int __builtin_amdgcn_update_dpp(int /*old*/, int value, int sources, int /*rows*/, int /*banks*/, bool /*bound*/,
                                       emulator::Site site = emulator::here()) {
  return emulator::permute_quad(value, sources, site);
}

template <class T>
void settle_here(T& /*value*/) {}

template <class T>
T load_shared_for_warp(int offset, emulator::Site site = emulator::here()) {
  T value;
  emulator::read_shared_for_warp(&value, offset, sizeof value, site);
  return value;
}

template <class T>
auto multiply_wavefront(Packet<4> a, Packet<4> b, emulator::Site site = emulator::here()) {
  struct Sums {
    Choose<is_same<T, i8>, int, float> at[4];
    auto operator[](int index) const { return at[index]; }
  } sums;
  emulator::multiply_wavefront<T>(sums.at, a, b, site);
  return sums;
}

}  // namespace chanwise
