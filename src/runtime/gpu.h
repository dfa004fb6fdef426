// What a planner knows about a card.
#pragma once

#include <span>
#include <string>

#include "chanwise/tensor.h"

namespace chanwise {

struct Gpu {
  std::string name;
  int architecture = 0;  // 90 for sm_90; 0 for an AMD card, which has none of NVIDIA's instructions
  int multiprocessors = 0;
  int shared_bytes_per_block = 0;  // the most that a kernel can opt in to
  int shared_bytes_per_multiprocessor = 0;
  double cycles_per_us = 0;  // the multiprocessors' peak clock
  double bytes_per_us = 0;   // device memory's peak rate
  int threads_per_multiprocessor = 2048;
  std::string amd_architecture;          // such as gfx90a
  std::span<const double> cost_weights;  // in place of those of ops/shared/cost_weights.h, unless empty
  bool avoids_matrix_cores = false;      // as they have not passed the test of runtime/hip/matrix_probe.h

  [[nodiscard]] bool is_amd() const { return !amd_architecture.empty(); }
  /// What its kernels are compiled for.
  [[nodiscard]] std::string target() const {
    return is_amd() ? amd_architecture : "sm_" + std::to_string(architecture);
  }

  /// Float32 needs those for bfloat16, in which it is split.
  [[nodiscard]] bool has_tensor_cores_for(DType dtype) const {
    return architecture >= (dtype == DType::float16 || dtype == DType::int8 ? 75 : 80);
  }
};

}  // namespace chanwise
