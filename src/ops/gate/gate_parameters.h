#pragma once

#include "ops/shared/matrix/matrix_parameters.h"

namespace chanwise::gate {

/// The slots of a Gate, which are also the numbers of a task's tensors.
inline constexpr int input_slot = 0, gate_slot = 1, residual_slot = 2, output_slot = 3, input_gradient_slot = 4,
                     gate_gradient_slot = 5;

struct Parameters {
  matrix::Matrix matrix;
  i64 tiles = 0;  // of columns
  // For a gate that is broadcast.
  int across = 1;
  int down = 1;
  int parts = 1;
  i64 part_rows = 0;
};

}  // namespace chanwise::gate
