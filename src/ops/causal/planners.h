// What the GPU planners of the causal problems share.
#pragma once

#include <algorithm>
#include <vector>

#include "ops/causal/problem.h"
#include "ops/shared/epilogue.h"

namespace chanwise::causal {

/// With one part.
FilterSums sums_of(const CausalGradients& gradients);

/// The time of a general kernel whose threads visit so many taps in all.
double general_us(const Gpu& gpu, double visits);

/// Appends the general kernel's launch for the steps and states that `shape` leaves to it, if there are any.
void add_steps(const Causal& problem, const Convolution& shape, const Gpu& gpu, Schedule& schedule);

/// With the constants that common.cuh needs.
Kernel with_constants(const auto& problem, Kernel kernel) {
  const Shape shape = shape_of(problem);
  kernel.add({{"Element", problem.input.dtype},
              {"Weight", problem.weight.dtype},
              {"State", state_dtype_of(problem)},
              {"DILATED", shape.dilation > 1},
              {"INPUT_GATE", shape.input_gate.present},
              {"OUTPUT_GATE", shape.output_gate.present},
              {"LATE_RESIDUAL", shape.residual.present},
              {"ADDS_INPUT", shape.adds_input}});
  add_epilogue({.activation = problem.activation}, {}, kernel);
  return kernel;
}

/// A launch with a thread for each of `count` items.
Launch launch_of(const auto& problem, const Kernel& kernel, i64 count, const auto& parameters,
                 const std::vector<Slot>& pointers) {
  return {.kernel = with_constants(problem, kernel),
          .blocks = static_cast<u32>(std::min<i64>(ceil_div(count, block_threads), most_looping_blocks)),
          .threads = block_threads,
          .parameters = bytes_of(parameters),
          .pointers = pointers};
}

}  // namespace chanwise::causal
