// y = activation(gate) * x + residual, or both gradients, where the rows share the gate of their column. The gate's
// gradient is a sum down its column, from the same reading.
// Tiles:  block = `across` runs of columns by a part of the rows; thread = one run of columns, with its factors in
//         registers, at every `down`-th run of rows.
// Limits: with several parts, the gate's gradient goes to the workspace as sums[part][column].
#include "ops/gate/operands.cuh"

namespace chanwise::gate {
namespace {

using matrix::column_in_run;
using matrix::run_columns;
using matrix::run_rows;

struct Place {
  const matrix::Column& column;
  matrix::Row row;
  bool present;

  [[nodiscard]] __device__ Index offset(int operand) const { return column.offset(operand) + row.offset(operand); }
};

/// Adds up the sums of each column of threads in a fixed tree, for the thread at its top. All threads take part.
__device__ void sum_down(const matrix::Thread& thread, Sum (&sums)[run_columns]) {
  const auto place = [&](int i, int below) {
    return (i * THREADS + thread_index() + below * (ROW_MAJOR ? thread.across : 1)) * int{sizeof(Sum)};
  };
  for (int left = thread.down; left > 1;) {
    const int kept = (left + 1) / 2;
    if (thread.y >= kept && thread.y < left) {
#pragma unroll
      for (int i = 0; i < run_columns; ++i) store_shared(place(i, 0), sums[i]);
    }
    sync_block();
    if (thread.y + kept < left) {
#pragma unroll
      for (int i = 0; i < run_columns; ++i) sums[i] += load_shared<Sum>(place(i, kept));
    }
    left = kept;
  }
  sync_block();
}

}  // namespace

extern "C" __global__ __launch_bounds__(THREADS) void broadcast_gate(const __grid_constant__ Parameters parameters,
                                                                     const Element* input, const Factor* gate,
                                                                     const Residual* residual, Output* output,
                                                                     Element* input_gradient, Factor* gate_gradient,
                                                                     Sum* partial) {
  follow_earlier_kernels();
  const matrix::Matrix& matrix = parameters.matrix;
  const Pointers pointers{input, residual, output, input_gradient};
  const matrix::Thread thread{parameters.across, parameters.down};
  const int step = thread.down * run_rows;
  for (auto task = static_cast<Index>(block_index()); task < parameters.tiles * parameters.parts;
       task += block_count()) {
    Index tile = task;
    const Index part = take_from(tile, parameters.parts);
    const Index first_column = (tile * thread.across + thread.x) * run_columns;
    const matrix::Column column(matrix.columns, first_column);
    Run<gate_slot, Factor, run_columns> gates;
    gates.load(matrix, gate + column.offset(gate_slot), column.present);

    const auto part_rows = static_cast<Index>(parameters.part_rows);
    const Index end = column.present ? lesser((part + 1) * part_rows, static_cast<Index>(matrix.rows.count)) : 0;
    const auto place_of = [&](Index row) { return Place{column, matrix::Row(matrix.rows, row), row < end}; };
    Operands operands[RUNS];
    const auto load = [&](Index first) {
#pragma unroll
      for (int run = 0; run < RUNS; ++run) operands[run].load(matrix, pointers, place_of(first + run * step));
    };
    Index first = part * part_rows + thread.y * run_rows;
    load(first);  // before the activation waits for the gates

    Sum factors[run_columns];
#pragma unroll
    for (int i = 0; i < run_columns; ++i) factors[i] = curve_at<ACTIVATION>(gates[i]).value;
    Sum sums[run_columns] = {};
    while (first < end) {
      Sum terms[run_columns] = {};  // Sums of sums keep the rounding error of a long column small.
#pragma unroll
      for (int run = 0; run < RUNS; ++run) {
        operands[run].store(matrix, pointers, place_of(first + run * step),
                            [&](int i) { return factors[column_in_run(i)]; });
#pragma unroll
        for (int i = 0; i < WIDTH; ++i) terms[column_in_run(i)] += operands[run].factor_gradient(i);
      }
#pragma unroll
      for (int i = 0; i < run_columns; ++i) sums[i] += terms[i];
      first += RUNS * step;
      if (first < end) load(first);
    }

    if constexpr (BACKWARD) {
      sum_down(thread, sums);
      if (thread.y > 0 || !column.present) continue;
#pragma unroll
      for (int i = 0; i < run_columns; ++i) {
        sums[i] = times_slope<ACTIVATION>(sums[i], gates[i]);
        if (parameters.parts > 1) store_global(partial + part * matrix.columns.count + first_column + i, sums[i]);
      }
      if (parameters.parts == 1) {
        Run<gate_gradient_slot, Factor, run_columns>::store(matrix, gate_gradient + column.offset(gate_gradient_slot),
                                                            sums);
      }
    }
  }
}

}  // namespace chanwise::gate
