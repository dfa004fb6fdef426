// The builtins that device/amd/lanes.cuh calls, for the host compiler.
#pragma once

#include "emulator/instructions.h"

namespace chanwise {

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

}  // namespace chanwise
