// How the copy engine of sm_90 and later sees a tensor.
#pragma once

#include "device/types.h"

namespace chanwise {

/// Axis 0 is contiguous. The engine moves one box at a time, which is dense in shared memory, in the order of the axes.
/// What lies outside the tensor is loaded as zeros, and is not stored.
///
/// Maps are the first members of a kernel's parameters, and its constant `tensor_maps` counts them. At each launch the
/// runtime replaces them with the card's own form, so a kernel can only pass them on.
struct alignas(64) TensorMap {
  static constexpr int axes = 5;
  static constexpr int most_box = 256;  // along an axis
  static constexpr int grain = 16;      // divides the address, the strides and a box's line, all in bytes

  int pointer = 0;  // which of the launch's pointers is the tensor
  int element_bytes = 2;
  /// 0, or the bytes of a box's line, if those are 32, 64 or 128. See `swizzled`.
  int swizzle = 0;
  u32 size[axes] = {1, 1, 1, 1, 1};
  u32 box[axes] = {1, 1, 1, 1, 1};
  i64 stride_bytes[axes] = {};  // below 2^40, and of no account for axis 0
};

/// Where the engine puts what would lie at `offset` in shared memory. Any 8 lines in a row then differ in their banks.
constexpr int swizzled(int offset, int swizzle) {
  return swizzle == 0 ? offset : offset ^ (offset >> 3 & (swizzle - 16));
}

}  // namespace chanwise
