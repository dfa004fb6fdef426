// The matrices of device/ptx.cuh, for the twin lanes of twins.h. The test emulator compiles this very file, after
// declaring what gcn.cuh has for the matrix cores.
#pragma once

#include "device/amd/lanes.cuh"

namespace chanwise {

// A lane's word of the matrix whose rows lanes `first` and on give.
template <bool Transpose>
__device__ inline u32 load_matrix(int offset, int first) {
  const int row = own_lane() / 4, pair = own_lane() % 4;
  const auto start_of = [&](int line) { return static_cast<int>(read_lane(offset, first + line)); };
  if constexpr (Transpose) {
    const u32 low = load_shared_for_warp<u16>(start_of(2 * pair) + 2 * row);
    return low | u32{load_shared_for_warp<u16>(start_of(2 * pair + 1) + 2 * row)} << 16;
  } else {
    return load_shared_for_warp<u32>(start_of(row) + 4 * pair);
  }
}

/// Each twin loads every other matrix.
template <bool Transpose, int Count>
__device__ inline void load_matrices(u32 (&matrices)[Count], int offset) {
#pragma unroll
  for (int i = 0; i < Count; i += 2) {
    const u32 word = load_matrix<Transpose>(offset, 8 * (i + own_twin()));
    matrices[i] = of_twin<0>(word);
    matrices[i + 1] = of_twin<1>(word);
  }
}

/// The instruction makes the transposed product, of 16x16. The first twins bring a's upper rows and the second its
/// lower ones, and both bring b's columns, so half of the results are repeats. Both factors have their depth in one
/// order.
template <class T, class Sum>
__device__ inline void multiply_16(Sum (&sum)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  const u32 upper[] = {a[0], a[2]}, lower[] = {a[1], a[3]};
  const bool second = own_twin() != 0;
  const auto product =
      multiply_wavefront<T>({{b0, b1}}, {{second ? lower[0] : upper[0], second ? lower[1] : upper[1]}});
#pragma unroll
  for (int column = 0; column < 2; ++column) {
    const Sum own = product[column];
    sum[column] += of_twin<0>(own);
    sum[column + 2] += of_twin<1>(own);
    settle_here(sum[column]);
    settle_here(sum[column + 2]);
  }
}

template <class T, class Sum>
__device__ inline void multiply_8(Sum (&sum)[4], u32 a0, u32 a1, u32 b) {
  multiply_16<T>(sum, {a0, a1, 0, 0}, b, 0);
}

}  // namespace chanwise
