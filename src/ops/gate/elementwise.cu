// y = activation(gate) * x + residual, or both gradients, where each element has a gate of its own.
// Tiles:  block = RUNS * THREADS runs, in the order of the result's memory; thread = every THREADS-th of them.
// Limits: the matrix has one row.
#include "ops/gate/operands.cuh"

namespace chanwise::gate {

extern "C" __global__ __launch_bounds__(THREADS) void elementwise_gate(const __grid_constant__ Parameters parameters,
                                                                       const Element* input, const Factor* gate,
                                                                       const Residual* residual, Output* output,
                                                                       Element* input_gradient, Factor* gate_gradient) {
  follow_earlier_kernels();
  const matrix::Matrix& matrix = parameters.matrix;
  const Pointers pointers{input, residual, output, input_gradient};
  for (auto tile = static_cast<Index>(block_index()); tile < parameters.tiles; tile += block_count()) {
    const auto column_of = [&](int run) {
      return matrix::Column(matrix.columns, ((tile * RUNS + run) * THREADS + thread_index()) * WIDTH);
    };
    Run<gate_slot, Factor> gates[RUNS];
    Operands operands[RUNS];
#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
      const matrix::Column at = column_of(run);
      gates[run].load(matrix, gate + at.offset(gate_slot), at.present);
      operands[run].load(matrix, pointers, at);
    }
#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
      const matrix::Column at = column_of(run);
      Sum factors[WIDTH];
      Sum gradients[WIDTH];
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) {
        factors[i] = curve_at<ACTIVATION>(gates[run][i]).value;
        gradients[i] = times_slope<ACTIVATION>(operands[run].factor_gradient(i), gates[run][i]);
      }
      operands[run].store(matrix, pointers, at, [&](int i) { return factors[i]; });
      if (BACKWARD && at.present) {
        Run<gate_gradient_slot, Factor>::store(matrix, gate_gradient + at.offset(gate_gradient_slot), gradients);
      }
    }
  }
}

}  // namespace chanwise::gate
