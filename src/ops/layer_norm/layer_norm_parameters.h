#pragma once

#include "ops/shared/matrix/matrix_parameters.h"
#include "ops/shared/partial_sums_parameters.h"

namespace chanwise::layer_norm {

/// The slots of the operands that are matrices.
inline constexpr int input_slot = 0, weight_slot = 1, bias_slot = 2, output_slot = 3, input_gradient_slot = 4;

struct Parameters {
  matrix::Matrix matrix;
  i64 tiles = 0;     // of rows
  double share = 0;  // of one channel in a mean
  double epsilon = 0;
  FilterSums sums;  // a channel is a filter of one tap, and a block's sums are a part
};

}  // namespace chanwise::layer_norm
