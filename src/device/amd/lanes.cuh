// The threads of device/ptx.cuh and the exchanges between them, for AMD cards. The test emulator compiles this very
// file, after declaring `lane_in_block` and `anew`.
#pragma once

#include "device/amd/twins.h"

namespace chanwise {

template <class T>
__device__ inline T read_wavefront_lane(T value, int lane) {
  struct Words {
    int at[sizeof(T) / 4];
  };
  auto words = __builtin_bit_cast(Words, value);
  for (int& word : words.at) word = __builtin_amdgcn_ds_bpermute(4 * lane, word);
  return __builtin_bit_cast(T, words);
}

#ifdef CHANWISE_TWIN_LANES

__device__ inline int own_twin() { return twin_of(lane_in_block()); }

/// The value that one of this thread's twins has. The instruction permutes each four lanes, with two bits for each.
template <int Twin, class T>
__device__ inline T of_twin(T value) {
  constexpr int sources = Twin == 0 ? 0b01'00'01'00 : 0b11'10'11'10;
  return __builtin_bit_cast(T, __builtin_amdgcn_update_dpp(0, __builtin_bit_cast(int, value), sources, 15, 15, true));
}

__device__ inline int own_lane() { return warp_lane_of(lane_in_block()); }
__device__ inline int thread_index() {
  return anew(lane_in_block() >> 6 << 5 | own_lane()) & (most_twinned_threads - 1);
}

template <class T>
__device__ inline T exchange_lanes(T value, int mask) {
  return read_wavefront_lane(value, (lane_in_block() & 63) ^ twin_lane(mask, 0));
}

__device__ inline int first_lane(int value) { return __builtin_amdgcn_readfirstlane(value); }

// These two belong to device/pipeline.cuh.
__device__ inline u32 read_lane(u32 value, int lane) { return read_wavefront_lane(value, twin_lane(lane, 0)); }
__device__ inline u32 lanes_where(bool value) {
  return static_cast<u32>(__builtin_amdgcn_ballot_w64(read_lane(value, lane_in_block()) != 0));
}

#else

// A warp is one half of a wavefront of 64. The halves may take different branches, so a lane reads only from its own.

__device__ inline int thread_index() { return lane_in_block(); }

__device__ inline int wavefront_lane() { return __builtin_amdgcn_mbcnt_hi(~0U, __builtin_amdgcn_mbcnt_lo(~0U, 0)); }

template <class T>
__device__ inline T exchange_lanes(T value, int mask) {
  return read_wavefront_lane(value, wavefront_lane() ^ mask);
}

__device__ inline int first_lane(int value) { return read_wavefront_lane(value, wavefront_lane() & 32); }

// This belongs to device/pipeline.cuh.
__device__ inline u32 read_lane(u32 value, int lane) {
  return read_wavefront_lane(value, (wavefront_lane() & 32) | lane);
}

#endif

}  // namespace chanwise
