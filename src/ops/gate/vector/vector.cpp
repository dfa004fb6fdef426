// The CPU's gates. A task is a piece of the columns by a part of the rows. A shared gate's gradient is summed for each
// part, and then over the parts in order. Those depend only on the rows, so neither the threads nor the batch change a
// bit.
#include "ops/shared/matrix/vector.h"

#include <algorithm>
#include <vector>

#include "ops/gate/problem.h"

namespace chanwise::gate {
namespace {

constexpr i64 block_elements = 8192;  // Finding a block takes as long as streaming a thousand elements.
// Of a block whose products are summed in the kernels' type, before they move to float64.
constexpr i64 most_lines = 64;
constexpr i64 longest_line = 2048;
constexpr i64 part_blocks = 4;  // at least, if there are as many
constexpr i64 most_parts = 256;

// Where each element has its own gate, a block takes several short lines: all axes but the innermost become the rows.
matrix::Arrangement in_lines(const Task& task) {
  matrix::Arrangement arrangement = task.arrangement;
  auto& [rows, columns] = arrangement.matrix;
  if (task.is_broadcast() || columns.rank == 1) return arrangement;
  rows = matrix::AxisGroup{.count = columns.count / columns.sizes[0], .rank = columns.rank - 1};
  std::copy_n(columns.sizes + 1, rows.rank, rows.sizes);
  for (int operand = 0; operand < matrix::most_operands; ++operand) {
    std::copy_n(columns.strides[operand] + 1, rows.rank, rows.strides[operand]);
  }
  columns.count = columns.sizes[0];
  columns.rank = 1;
  return arrangement;
}

template <class T>
class CpuPlan {
 public:
  CpuPlan(const Task& task, const simd::Rows& rows, const Kernels<T>& kernels)
      : task_(task),
        arrangement_(in_lines(task)),
        conversions_(rows),
        kernels_(kernels),
        inner_(arrangement_.inner(), task.is_broadcast() ? longest_line : block_elements),
        outer_(arrangement_.outer(), std::min(block_elements / inner_.length(), most_lines)),
        parts_(std::clamp<i64>(row_cut().pieces() / part_blocks, 1, most_parts)) {}

  void operator()(const Operands& operands) const {
    const i64 columns = arrangement_.matrix.columns.count, pieces = column_cut().pieces(), rows = row_cut().pieces();
    const bool has_sums = task_.is_broadcast() && task_.is_backward();
    std::vector<double> totals(has_sums ? parts_ * columns : 0);
    for_tasks(operands, pieces * parts_, arrangement_.bytes() / 8, [&](matrix::Blocks<T>& blocks, i64 task) {
      const matrix::Piece piece = column_cut()[task / parts_];
      const i64 part = task % parts_;
      if (task_.is_broadcast()) activate(blocks, piece, nullptr);
      for (i64 row = rows * part / parts_; row < rows * (part + 1) / parts_; ++row) {
        blocks.move_to(row_cut()[row], piece);
        run_block(blocks,
                  std::span(totals).subspan(has_sums ? part * columns + piece.first : 0, has_sums ? piece.count : 0));
      }
    });
    if (!has_sums) return;
    for_tasks(operands, pieces, static_cast<double>(totals.size()), [&](matrix::Blocks<T>& blocks, i64 task) {
      const matrix::Piece piece = column_cut()[task];
      double* const sums = totals.data() + piece.first;
      for (i64 part = 1; part < parts_; ++part) {
        for (i64 i = 0; i < piece.count; ++i) sums[i] += sums[part * columns + i];
      }
      activate(blocks, piece, sums);
    });
  }

 private:
  [[nodiscard]] const matrix::Cut& row_cut() const { return arrangement_.row_major ? outer_ : inner_; }
  [[nodiscard]] const matrix::Cut& column_cut() const { return arrangement_.row_major ? inner_ : outer_; }

  void for_tasks(const Operands& operands, i64 count, double cycles, const auto& run) const {
    // Taking a task waits for the thread's stores, so small ones are taken several at a time.
    const i64 batch = std::max<i64>(part_blocks * parts_ / std::max<i64>(row_cut().pieces(), 1), 1);
    cpu::share_out(ceil_div(count, batch), cycles, [&](cpu::Tasks& tasks) {
      matrix::Blocks<T> blocks(arrangement_, conversions_, operands, block_elements);
      while (const auto first = tasks.next()) {
        for (i64 task = *first * batch; task < std::min((*first + 1) * batch, count); ++task) run(blocks, task);
      }
    });
  }

  // Leaves the factors of some columns in the gate's scratch memory: those are its products with ones. Given the
  // factors' gradients, it stores the gate's.
  void activate(matrix::Blocks<T>& blocks, const matrix::Piece& columns, const double* gradients) const {
    blocks.move_to({}, columns);
    Block<T> block{.size = {1, columns.count},
                   .input = blocks.scratch(input_slot),
                   .gate = blocks.load(gate_slot),
                   .output = blocks.scratch(gradients != nullptr ? output_slot : gate_slot)};
    std::fill_n((gradients != nullptr ? block.output : block.input).data, columns.count, 1);
    if (gradients != nullptr) {
      std::copy_n(gradients, columns.count, block.input.data);
      block.input_gradient = blocks.scratch(input_gradient_slot);
      block.gate_gradient = blocks.place(gate_gradient_slot);
    }
    kernels_.elementwise(block, static_cast<int>(task_.activation));
    if (gradients != nullptr) blocks.store(gate_gradient_slot, block.gate_gradient);
  }

  void run_block(const matrix::Blocks<T>& blocks, std::span<double> totals) const {
    const bool backward = task_.is_backward();
    Block<T> block{.size = blocks.size(),
                   .input = blocks.load(input_slot),
                   .output = backward ? blocks.load(output_slot) : blocks.place(output_slot)};
    if (task_.has(residual_slot)) block.residual = blocks.load(residual_slot);
    if (backward) block.input_gradient = blocks.place(input_gradient_slot);
    if (task_.is_broadcast()) {
      block.gate.data = blocks.scratch(gate_slot).data;
      block.gate_gradient.data = blocks.scratch(gate_gradient_slot).data;
      std::fill_n(block.gate_gradient.data, totals.size(), 0);
      kernels_.broadcast(block, !arrangement_.row_major);
      for (std::size_t i = 0; i < totals.size(); ++i) totals[i] += block.gate_gradient.data[i];
    } else {
      block.gate = blocks.load(gate_slot);
      if (backward) block.gate_gradient = blocks.place(gate_gradient_slot);
      kernels_.elementwise(block, static_cast<int>(task_.activation));
      if (backward) blocks.store(gate_gradient_slot, block.gate_gradient);
    }
    blocks.store(backward ? input_gradient_slot : output_slot, backward ? block.input_gradient : block.output);
  }

  Task task_;
  matrix::Arrangement arrangement_;
  const simd::Rows& conversions_;
  const Kernels<T>& kernels_;
  matrix::Cut inner_;
  matrix::Cut outer_;
  i64 parts_;
};

}  // namespace

Verdict plan_vector(const Target& target, const Task& task) {
  if (!is_supported(target.rows.set)) return lacks_instructions;
  // The widest vectors are listed first, and so win the tie.
  constexpr double bytes_per_us = 10'000;
  Schedule schedule{.estimate_us = task.arrangement.bytes() / bytes_per_us, .fast = true};
  if (task.arrangement.dtype(input_slot) == DType::float64) {
    schedule.on_host = CpuPlan(task, target.rows, target.wide);
  } else {
    schedule.on_host = CpuPlan(task, target.rows, target.narrow);
  }
  return std::vector{schedule};
}

}  // namespace chanwise::gate
