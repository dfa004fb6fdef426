// A box of an operand, packed as sums in scratch memory.
#pragma once

#include <array>
#include <cstddef>

#include "core/window.h"
#include "ops/dense_conv/vector/kernels.h"

namespace chanwise::dense_conv {

/// Four axes of an operand, of which the last are the channels that become contiguous.
using Box = std::array<Range, 4>;

struct Tensor {
  std::byte* data;
  std::array<i64, 4> strides;  // in elements
  int element_bytes;
  simd::RowKernels kernels;
};

inline i64 length_of(Range range) { return range.end - range.begin; }

class Block {
 public:
  /// `data` needs room for `bytes()`.
  Block(const Box& box, int sum_bytes, std::byte* data = nullptr);

  [[nodiscard]] std::byte* data() const { return data_; }
  [[nodiscard]] const Box& box() const { return box_; }
  [[nodiscard]] i64 bytes() const { return length_of(box_[0]) * strides_[0]; }
  /// Padded to whole blocks of them.
  [[nodiscard]] i64 channels() const { return strides_[2] / strides_[3]; }
  [[nodiscard]] i64 stride(int axis) const { return strides_[axis]; }
  /// In bytes, from the operand's own coordinates.
  [[nodiscard]] i64 offset_of(i64 first, i64 second, i64 third) const {
    return (first - box_[0].begin) * strides_[0] + (second - box_[1].begin) * strides_[1] +
           (third - box_[2].begin) * strides_[2];
  }

  void clear() const;
  void load(const Tensor& from) const;
  void store(const Tensor& to) const;

 private:
  void transfer(const Tensor& tensor, void (*move)(simd::Row, simd::Row, i64)) const;

  Box box_;
  std::array<i64, 4> strides_{};
  std::byte* data_;
};

}  // namespace chanwise::dense_conv
