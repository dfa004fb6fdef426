// A block of a matrix as the CPU's kernels take it: lines of contiguous sums. Only plain data: see simd/simd.h.
#pragma once

#include "device/types.h"

namespace chanwise::matrix {

template <class T>
struct Lines {
  T* data = nullptr;
  i64 pitch = 0;
};

/// Lines run along the innermost axis.
struct BlockSize {
  i64 lines;
  i64 length;
};

}  // namespace chanwise::matrix
