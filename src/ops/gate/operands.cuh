// What both kernels of the gates do with a run of the input.
//
// Constants: Element, Factor, Residual, Output  the types of the input, the gate, and the other two
//            ACTIVATION                         the number of a row in activation.h
//            BACKWARD, RESIDUAL                 the pass, and whether there is a residual
//            RUNS                               how many a thread loads before it uses one
#pragma once

#include "device/activation.cuh"
#include "ops/gate/gate_parameters.h"
#include "ops/shared/matrix/matrix.cuh"

namespace chanwise::gate {

using matrix::Run;
using matrix::Sum;

struct Pointers {
  const Element* input;
  const Residual* residual;
  Output* output;  // or its gradient
  Element* input_gradient;
};

/// `at` tells whether the run is `present`, and its `offset` in each operand.
struct Operands {
  Run<input_slot, Element> input;
  Choose<BACKWARD, Run<output_slot, Output>, Run<residual_slot, Residual>> other;

  template <class At>
  __device__ void load(const matrix::Matrix& matrix, const Pointers& from, const At& at) {
    input.load(matrix, from.input + at.offset(input_slot), at.present);
    load(other, matrix, from, at);
  }

  /// Stores the output, or the input's gradient. `factor(i)` is the activated gate of element i.
  template <class At, class FactorOf>
  __device__ void store(const matrix::Matrix& matrix, const Pointers& to, const At& at, const FactorOf& factor) const {
    Sum results[WIDTH];
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) {
      results[i] = BACKWARD ? factor(i) * other[i] : RESIDUAL ? factor(i) * input[i] + other[i] : factor(i) * input[i];
    }
    if (!at.present) return;
    if constexpr (BACKWARD) {
      Run<input_gradient_slot, Element>::store(matrix, to.input_gradient + at.offset(input_gradient_slot), results);
    } else {
      Run<output_slot, Output>::store(matrix, to.output + at.offset(output_slot), results);
    }
  }

  /// Backward, the gradient of element i's factor.
  [[nodiscard]] __device__ Sum factor_gradient(int i) const { return input[i] * other[i]; }

 private:
  template <class At>
  __device__ static void load(Run<output_slot, Output>& run, const matrix::Matrix& matrix, const Pointers& from,
                              const At& at) {
    run.load(matrix, from.output + at.offset(output_slot), at.present);
  }
  template <class At>
  __device__ static void load(Run<residual_slot, Residual>& run, const matrix::Matrix& matrix, const Pointers& from,
                              const At& at) {
    run.load(matrix, from.residual + at.offset(residual_slot), RESIDUAL && at.present);
  }
};

}  // namespace chanwise::gate
