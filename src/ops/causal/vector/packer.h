// How the CPU's work on a causal problem is divided, and how a thread moves steps in and out of its scratch memory.
#pragma once

#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

#include "ops/causal/problem.h"
#include "ops/causal/vector/kernels.h"
#include "ops/shared/vector/lanes.h"
#include "runtime/cpu/threads.h"

namespace chanwise::causal::vector {

inline constexpr i64 planned_tasks = 64;  // four for each of 16 threads

// What is the same in every run of a problem.
struct Division {
  const Kernels* kernels;
  std::vector<DType> dtypes;  // by slot
  Activation activation;
  i64 groups;
  i64 groups_per_range;
  i64 piece_steps;
  double cycles;

  static Division of(const auto& problem, const Shape& shape, const Kernels& kernels) {
    const i64 groups = ceil_div(shape.channels, kernels.lanes);
    // Where channels are last, groups take turns on a few steps, so that memory is read in runs of 1 KiB.
    const i64 together = shape.channels_last ? 1024 / (kernels.lanes * size_of(problem.input.dtype)) : 1;
    std::vector<DType> dtypes;
    for (const Operand& operand : operands_of(problem)) dtypes.push_back(operand.view->dtype);
    return {.kernels = &kernels,
            .dtypes = dtypes,
            .activation = problem.activation,
            .groups = groups,
            .groups_per_range = std::clamp<i64>(groups, 1, shape.taps <= 64 ? together : 1),
            .piece_steps = std::max<i64>(shape.channels_last ? 32 : 256, 4 * (shape.history + 1)),
            .cycles = work_of(problem).multiply_adds / kernels.lanes * (1 + 16.0 / static_cast<double>(shape.taps))};
  }

  [[nodiscard]] i64 ranges() const { return ceil_div(groups, groups_per_range); }
  [[nodiscard]] i64 parts(i64 pieces) const { return std::clamp<i64>(pieces, 1, ceil_div(planned_tasks, ranges())); }
};

// One thread's view of the operands, and its scratch memory: the filters of a range, a signal, outputs, and any
// other operand.
class Packer {
 public:
  Packer(const Division& division, const Shape& shape, GateSlots gates, const Operands& operands, i64 most_steps)
      : division_(division),
        kernels_(*division.kernels),
        shape_(shape),
        gates_(gates),
        operands_(operands),
        history_(shape.history) {
    thread_local cpu::Scratch scratch;
    const i64 filters = division.groups_per_range * (shape.taps + 1);
    filters_ = scratch.reserve((filters + 3 * (most_steps + 2 * history_)) * kernels_.vector_bytes);
    signal_ = after(filters_, filters);
    outputs_ = after(signal_, most_steps + 3 * history_);
    spare_ = after(outputs_, most_steps + history_);
  }

  // Calls `visit(piece)` with each group of the task in turn as the present one.
  void for_each_piece(i64 task, i64 pieces, auto visit) {
    const i64 parts = division_.parts(pieces);
    const i64 first = task / parts * division_.groups_per_range;
    const i64 end = std::min(first + division_.groups_per_range, division_.groups);
    if (std::exchange(first_group_, first) != first) {
      for (group_ = first; group_ < end; ++group_) {
        clear(after(filter(), shape_.taps), 1);
        move_filter(&Packer::pack, weight_slot, bias_slot, shape_.filters, filter());
      }
    }
    for (i64 piece = pieces * (task % parts) / parts; piece < pieces * (task % parts + 1) / parts; ++piece) {
      for (group_ = first; group_ < end; ++group_) visit(piece);
    }
  }

 protected:
  // The present group's steps in one image of an operand.
  struct Row {
    Slot slot;
    Signal strides;
    i64 image = 0;
  };
  using Move = void (Packer::*)(const Row&, i64, i64, std::byte*) const;

  void pack(const Row& row, i64 first, i64 count, std::byte* to) const {
    lanes_of(row).pack({0, 0, first}, {1, 1, count}, packed_grid(kernels_, to, {1, 1, count}));
  }
  void unpack(const Row& row, i64 first, i64 count, std::byte* from) const {
    lanes_of(row).unpack({0, 0, first}, {1, 1, count}, packed_grid(kernels_, from, {1, 1, count}));
  }
  void move_filter(Move move, Slot weight, Slot bias, const Filters& strides, std::byte* packed) const {
    (this->*move)({weight, {.channel = strides.channel, .step = strides.tap}}, 0, shape_.taps, packed);
    if (strides.has_bias) (this->*move)({bias, {.channel = strides.bias}}, 0, 1, after(packed, shape_.taps));
  }
  void multiply(std::byte* vectors, const Row& row, i64 first, i64 count) const {
    pack(row, first, count, spare_);
    kernels_.multiply(vectors, spare_, count);
  }
  void add(std::byte* vectors, const Row& row, i64 first, i64 count) const {
    pack(row, first, count, spare_);
    kernels_.add(vectors, spare_, count);
  }

  // What the filter meets.
  void pack_input(i64 image, i64 first, i64 count, std::byte* to) const {
    pack({input_slot, shape_.input, image}, first, count, to);
    if (shape_.input_gate.present) multiply(to, {gates_.input_gate, shape_.input_gate, image}, first, count);
  }
  // From the activation's results.
  void write_outputs(i64 image, i64 first, i64 count) const {
    if (shape_.output_gate.present) multiply(outputs_, {gates_.output_gate, shape_.output_gate, image}, first, count);
    if (shape_.residual.present) add(outputs_, {gates_.residual, shape_.residual, image}, first, count);
    if (shape_.adds_input) add(outputs_, {input_slot, shape_.input, image}, first, count);
    unpack({output_slot, shape_.output, image}, first, count, outputs_);
  }

  void clear(std::byte* vectors, i64 count) const { std::memset(vectors, 0, count * kernels_.vector_bytes); }

  [[nodiscard]] std::byte* after(std::byte* vectors, i64 count) const {
    return vectors + count * kernels_.vector_bytes;
  }
  [[nodiscard]] std::byte* filter() const { return after(filters_, (group_ - first_group_) * (shape_.taps + 1)); }
  [[nodiscard]] Steps steps_of(std::byte* signal, i64 count) const {
    return {.count = count,
            .taps = shape_.taps,
            .dilation = shape_.dilation,
            .history = history_,
            .activation = division_.activation,
            .filter = filter(),
            .signal = signal,
            .outputs = outputs_};
  }

  const Division& division_;
  const Kernels& kernels_;
  const Shape& shape_;
  const GateSlots gates_;
  const Operands& operands_;
  const i64 history_;
  std::byte* signal_;
  std::byte* outputs_;  // with room for a history on either side
  std::byte* spare_;
  i64 group_ = 0;

 private:
  [[nodiscard]] Lanes lanes_of(const Row& row) const {
    Lanes lanes(kernels_, operands_[row.slot], division_.dtypes[row.slot], {0, 0, row.strides.step});
    const i64 first = group_ * kernels_.lanes;
    const auto count = static_cast<int>(std::min<i64>(kernels_.lanes, shape_.channels - first));
    if (row.strides.channel == 1 && count == kernels_.lanes) {
      lanes.set_adjacent(row.strides.offset(row.image, first));
    } else {
      lanes.set(count, [&](int lane) { return row.strides.offset(row.image, first + lane); });
    }
    return lanes;
  }

  std::byte* filters_;
  i64 first_group_ = -1;
};

}  // namespace chanwise::causal::vector
