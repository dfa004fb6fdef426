// The CPU's gates. A task is a piece of the columns by a part of the rows. A shared gate's gradient is summed for each
// part, and then over the parts in order. Those depend only on the rows, so neither the threads nor the batch change a
// bit.
#include "ops/shared/matrix/vector.h"

#include <algorithm>
#include <vector>

#include "ops/gate/problem.h"

namespace chanwise::gate {
namespace {

constexpr i64 block_elements = 2048;  // so that a block of every operand fits the L1 cache
constexpr i64 most_lines = 64;        // whose products are summed in the kernels' type, before they move to float64
constexpr i64 part_blocks = 16;       // at least, if there are as many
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
        inner_(arrangement_.inner(), block_elements),
        outer_(arrangement_.outer(), std::min(block_elements / inner_.length(), most_lines)),
        parts_(std::clamp<i64>(row_cut().pieces() / part_blocks, 1, most_parts)) {}

  void operator()(const Operands& operands) const {
    const i64 columns = arrangement_.matrix.columns.count, pieces = column_cut().pieces();
    const bool has_sums = task_.is_broadcast() && task_.is_backward();
    std::vector<double> totals(has_sums ? parts_ * columns : 0);
    for_tasks(operands, pieces * parts_, arrangement_.bytes() / 8, [&](matrix::Blocks<T>& blocks, i64 task) {
      const matrix::Piece piece = column_cut()[task / parts_];
      const i64 part = task % parts_, rows = row_cut().pieces();
      if (task_.is_broadcast()) {
        blocks.move_to({}, piece);
        activate(blocks, nullptr, piece.count);
      }
      for (i64 row = rows * part / parts_; row < rows * (part + 1) / parts_; ++row) {
        blocks.move_to(row_cut()[row], piece);
        run_block(blocks, has_sums ? std::span(totals).subspan(part * columns + piece.first, piece.count)
                                   : std::span<double>());
      }
    });
    if (!has_sums) return;
    for_tasks(operands, pieces, static_cast<double>(totals.size()), [&](matrix::Blocks<T>& blocks, i64 task) {
      const matrix::Piece piece = column_cut()[task];
      blocks.move_to({}, piece);
      double* const sums = totals.data() + piece.first;
      for (i64 part = 1; part < parts_; ++part) {
        for (i64 i = 0; i < piece.count; ++i) sums[i] += sums[part * columns + i];
      }
      const matrix::Lines<T> gradients = blocks.scratch(gate_gradient_slot);
      std::copy_n(sums, piece.count, gradients.data);
      activate(blocks, gradients.data, piece.count);
      blocks.store(gate_gradient_slot, gradients);
    });
  }

 private:
  [[nodiscard]] const matrix::Cut& row_cut() const { return arrangement_.row_major ? outer_ : inner_; }
  [[nodiscard]] const matrix::Cut& column_cut() const { return arrangement_.row_major ? inner_ : outer_; }

  void for_tasks(const Operands& operands, i64 count, double cycles, const auto& run) const {
    cpu::share_out(count, cycles, [&](cpu::Tasks& tasks) {
      matrix::Blocks<T> blocks(arrangement_, conversions_, operands, block_elements);
      while (const auto task = tasks.next()) run(blocks, *task);
    });
  }

  // Leaves the factors in the gate's scratch memory.
  void activate(const matrix::Blocks<T>& blocks, T* changes, i64 count) const {
    kernels_.activate(static_cast<int>(task_.activation), blocks.load(gate_slot, blocks.scratch(gate_slot)).data,
                      changes, count);
  }

  void run_block(const matrix::Blocks<T>& blocks, std::span<double> totals) const {
    const bool backward = task_.is_backward(), broadcast = task_.is_broadcast();
    const Slot result = backward ? input_gradient_slot : output_slot;
    const matrix::BlockSize size = blocks.size();
    const matrix::Lines<T> input = blocks.load(input_slot), gradients = blocks.scratch(gate_gradient_slot);
    Product<T> product{.size = size,
                       .results = blocks.place(result),
                       .factors = {blocks.scratch(gate_slot).data, broadcast ? 0 : size.length},
                       .values = backward ? blocks.load(output_slot) : input,
                       .addends = task_.has(residual_slot) ? blocks.load(residual_slot) : matrix::Lines<T>{},
                       .per_line = !arrangement_.row_major};
    const Product<T> of_factors{
        .size = size, .results = gradients, .factors = input, .values = product.values, .per_line = product.per_line};
    if (backward) (broadcast ? kernels_.sum_products : kernels_.multiply)(of_factors);
    for (std::size_t i = 0; i < totals.size(); ++i) totals[i] += gradients.data[i];
    if (!broadcast && task_.activation == Activation::identity) {
      product.factors = blocks.load(gate_slot);
    } else if (!broadcast) {
      activate(blocks, backward ? gradients.data : nullptr, size.lines * size.length);
    }
    if (backward && !broadcast) blocks.store(gate_gradient_slot, gradients);
    kernels_.multiply(product);
    blocks.store(result, product.results);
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
