// The exchanges between lanes of device/ptx.cuh, for AMD cards. The test emulator compiles this very file.
//
// A kernel's warp is 32 lanes, and so one half of a wavefront of 64. The halves may take different branches, so a lane
// reads only from its own.
#pragma once

namespace chanwise {

__device__ inline int wavefront_lane() { return __builtin_amdgcn_mbcnt_hi(~0U, __builtin_amdgcn_mbcnt_lo(~0U, 0)); }

template <class T>
__device__ inline T read_lane(T value, int lane) {
  struct Words {
    int at[sizeof(T) / 4];
  };
  auto words = __builtin_bit_cast(Words, value);
  for (int& word : words.at) word = __builtin_amdgcn_ds_bpermute(4 * lane, word);
  return __builtin_bit_cast(T, words);
}

template <class T>
__device__ inline T exchange_lanes(T value, int mask) {
  return read_lane(value, wavefront_lane() ^ mask);
}

__device__ inline int first_lane(int value) { return read_lane(value, wavefront_lane() & 32); }

}  // namespace chanwise
