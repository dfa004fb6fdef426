// What the planners of kernels for both tensor cores and matrix cores share.
#pragma once

#include "ops/algorithm.h"
#include "runtime/matrix_cores.h"

namespace chanwise {

/// For a card of which `multiplies_matrices_of` is false.
inline Refusal lacks_matrix_products(const Gpu& gpu) {
  if (!gpu.is_amd()) return lacks_tensor_cores;
  return {Reason::architecture, gpu.avoids_matrix_cores ? "needs matrix cores that have passed their test"
                                                        : "needs gfx942, or gfx90a in any dtype but float16"};
}

}  // namespace chanwise
