// How a CPU thread walks through matrices, block by block, and converts the blocks to and from the type of the sums.
#pragma once

#include <algorithm>
#include <array>

#include "ops/shared/matrix/block.h"
#include "ops/shared/matrix/matrix.h"
#include "runtime/cpu/threads.h"
#include "simd/rows.h"

namespace chanwise::matrix {

/// Neighbours along a group's innermost axis.
struct Piece {
  i64 first = 0;  // counted through the group
  i64 count = 1;
  std::array<i64, most_operands> offsets{};
};

/// The rows or the columns, in pieces of at most `most`.
class Cut {
 public:
  Cut(const AxisGroup& group, i64 most)
      : group_(group), length_(std::clamp<i64>(most, 1, std::max<i64>(group.sizes[0], 1))) {}

  [[nodiscard]] i64 length() const { return length_; }
  [[nodiscard]] i64 pieces() const { return group_.count == 0 ? 0 : group_.count / group_.sizes[0] * per_axis(); }

  Piece operator[](i64 number) const {
    const i64 start = take_from(number, per_axis()) * length_;
    Piece piece{.first = number * group_.sizes[0] + start, .count = std::min(length_, group_.sizes[0] - start)};
    for (int axis = 0; axis < group_.rank; ++axis) {
      const i64 at = axis == 0 ? start : take_from(number, group_.sizes[axis]);
      for (int operand = 0; operand < most_operands; ++operand)
        piece.offsets[operand] += at * group_.strides[operand][axis];
    }
    return piece;
  }

 private:
  [[nodiscard]] i64 per_axis() const { return ceil_div(group_.sizes[0], length_); }

  AxisGroup group_;
  i64 length_;
};

/// One thread's current block of each operand. That of an operand per column is a single line.
template <class T>
class Blocks {
 public:
  /// No block has more than `capacity` elements. Scratch memory is this thread's, so it has one object at a time.
  Blocks(const Arrangement& arrangement, const simd::Rows& rows, const Operands& operands, i64 capacity)
      : arrangement_(arrangement), capacity_(round_up(capacity, cpu::Scratch::alignment / sizeof(T))) {
    static thread_local cpu::Scratch scratch;
    scratch_ = reinterpret_cast<T*>(scratch.reserve(most_operands * capacity_ * sizeof(T)));
    for (int operand = 0; operand < most_operands; ++operand) {
      if (const auto& tensor = arrangement.tensors[operand]) {
        sources_[operand] = {static_cast<std::byte*>(operands[tensor.slot]) + tensor.shift, size_of(tensor.view.dtype),
                             rows.of(tensor.view.dtype)};
      }
    }
  }

  void move_to(const Piece& rows, const Piece& columns) {
    rows_ = rows;
    columns_ = columns;
  }

  [[nodiscard]] BlockSize size() const {
    return arrangement_.row_major ? BlockSize{rows_.count, columns_.count} : BlockSize{columns_.count, rows_.count};
  }

  /// Dense room for an operand's block.
  [[nodiscard]] Lines<T> scratch(int operand) const {
    return {scratch_ + operand * capacity_, walk_of(operand).size.length};
  }

  /// The block in its tensor if kernels can work there, or else its room in scratch memory.
  [[nodiscard]] Lines<T> place(int operand) const {
    const Walk walk = walk_of(operand);
    if (sources_[operand].element_bytes != sizeof(T) || walk.step != 1) return scratch(operand);
    return {reinterpret_cast<T*>(walk.data), walk.pitch};
  }

  /// Makes `lines`, which are one of those two, hold the block.
  Lines<T> load(int operand, Lines<T> lines) const {
    transfer(operand, lines, sources_[operand].kernels.load);
    return lines;
  }
  [[nodiscard]] Lines<T> load(int operand) const { return load(operand, place(operand)); }
  void store(int operand, Lines<T> lines) const { transfer(operand, lines, sources_[operand].kernels.store); }

 private:
  struct Source {
    std::byte* data;
    i64 element_bytes;
    simd::RowKernels kernels;
  };
  struct Walk {
    std::byte* data;
    BlockSize size;
    i64 step;
    i64 pitch;
  };

  [[nodiscard]] Walk walk_of(int operand) const {
    const Source& source = sources_[operand];
    std::byte* const data = source.data + (rows_.offsets[operand] + columns_.offsets[operand]) * source.element_bytes;
    if (const auto& tensor = arrangement_.tensors[operand]; tensor && tensor.per_column) {
      return {data, {1, columns_.count}, arrangement_.matrix.columns.strides[operand][0], 0};
    }
    return {data, size(), arrangement_.inner().strides[operand][0], arrangement_.outer().strides[operand][0]};
  }

  void transfer(int operand, Lines<T> lines, void (*move)(simd::Row, simd::Row, i64)) const {
    auto [data, size, step, pitch] = walk_of(operand);
    if (data == reinterpret_cast<std::byte*>(lines.data)) return;
    if (pitch == size.length * step) size = {1, size.lines * size.length};
    const i64 bytes = sources_[operand].element_bytes;
    for (i64 line = 0; line < size.lines; ++line) {
      move({reinterpret_cast<std::byte*>(lines.data + line * lines.pitch), sizeof(T)},
           {data + line * pitch * bytes, step * bytes}, size.length);
    }
  }

  const Arrangement& arrangement_;
  i64 capacity_;
  T* scratch_;
  std::array<Source, most_operands> sources_{};
  Piece rows_;
  Piece columns_;
};

}  // namespace chanwise::matrix
