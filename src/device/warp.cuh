// A thread's place among the warps of its block.
#pragma once

#include "device/ptx.cuh"

namespace chanwise {

__device__ inline int lane_index() { return thread_index() & 31; }

/// The compiler knows it to be the same in all lanes. All take part.
__device__ inline int warp_index() { return first_lane(thread_index() >> 5); }

}  // namespace chanwise
