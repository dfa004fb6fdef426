// Which place and which planes a thread takes. OWNERS holds the dimension of each of the DIGITS.
#pragma once

#include "device/index.cuh"
#include "device/ptx.cuh"
#include "ops/gather/gather_parameters.h"

namespace chanwise::gather {

constexpr int owner_of(int digit) { return OWNERS >> owner_bits * digit & ((1 << owner_bits) - 1); }

__device__ inline Index take_digit(Index& number, const Digit& digit) {
  if constexpr (WIDE_INDICES) return take_from(number, digit.size);
  auto narrow = static_cast<int>(number);
  const int remainder = digit.divisor.take_from(narrow);
  number = narrow;
  return remainder;
}

struct ThreadPosition {
  Index place;
  i64 first_plane;
  bool is_taken;

  /// The last planes overlap those before rather than being fewer, and so some are written twice, with the same bits.
  __device__ explicit ThreadPosition(const GatherArguments& p) {
    Index number = static_cast<Index>(block_index()) * gather_threads + thread_index();
    place = take_digit(number, p.places);
    is_taken = i64{number} * PLANES < p.planes.size;
    first_plane = lesser(i64{number} * PLANES, p.planes.size - PLANES);
  }
};

/// One instruction. Left to itself, the compiler keeps every multiple of a stride in two registers.
template <class T>
__device__ __forceinline__ void advance(T*& address, i64 stride) {
  address = opaque(address + static_cast<Index>(stride));
}

/// Splits an element's number into its coordinates on the dimensions, and returns its offset.
__device__ __forceinline__ Index locate(const GatherArguments& p, Index number, Index (&coordinates)[DIMENSIONS]) {
  Index offset = 0;
#pragma unroll
  for (int digit = 0; digit < DIGITS; ++digit) {
    const Index value = digit + 1 < DIGITS ? take_digit(number, p.digits[digit]) : number;
    offset += value * static_cast<Index>(p.digits[digit].stride);
    coordinates[owner_of(digit)] += value * static_cast<Index>(p.digits[digit].weight);
  }
  return offset;
}

}  // namespace chanwise::gather
