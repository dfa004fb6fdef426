// How a kernel that multiplies matrices lies on AMD's wavefronts of 64 lanes.
//
// A matrix instruction takes a whole wavefront, and such a kernel's warps each go their own way. So a warp has a
// wavefront to itself, and a thread is two lanes, its *twins*. They hold the same values, and so take the same branches
// and make the same accesses, in step. Only inside the functions of matrices.cuh do they share out the work.
//
// The lanes are in the order that gives each thread, from AMD's instruction, the sums that NVIDIA's would give it:
//
//   lane of the wavefront = 16 * (l % 4) + 4 * (l / 8) + 2 * twin + l / 4 % 2,  for lane l of the warp.
#pragma once

namespace chanwise {

/// In a block, which leaves each lane 256 registers. The banded kernels would spill with half as many.
inline constexpr int most_twinned_threads = 256;

/// The shared memory that such a kernel's barriers may take beside the launch's.
inline constexpr int twinned_barrier_bytes = 128;

constexpr int twin_lane(int lane, int twin) { return (lane & 3) << 4 | (lane & 24) >> 1 | twin << 1 | (lane & 4) >> 2; }

// The reverse, for a lane of the wavefront.
constexpr int warp_lane_of(int lane) { return (lane & 12) << 1 | (lane & 1) << 2 | (lane & 48) >> 4; }
constexpr int twin_of(int lane) { return lane >> 1 & 1; }

}  // namespace chanwise
