#include "ops/dense_conv/vector/block.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "device/arithmetic.h"

namespace chanwise::dense_conv {

Block::Block(const Box& box, int sum_bytes, std::byte* data) : box_(box), data_(data) {
  strides_[3] = sum_bytes;
  strides_[2] = sum_bytes * round_up(length_of(box[3]), block_channels);
  for (const int axis : {1, 0}) strides_[axis] = strides_[axis + 1] * length_of(box[axis + 1]);
}

void Block::clear() const { std::memset(data_, 0, bytes()); }

void Block::load(const Tensor& from) const {
  if (length_of(box_[3]) < channels()) clear();
  transfer(from, from.kernels.load);
}

void Block::store(const Tensor& to) const { transfer(to, to.kernels.store); }

// Goes through the operand in the order of its memory, but for axes too short to be worth a call.
void Block::transfer(const Tensor& tensor, void (*move)(simd::Row, simd::Row, i64)) const {
  if (bytes() == 0) return;
  constexpr i64 shortest = 8;
  std::array order{0, 1, 2, 3};
  std::ranges::sort(order, std::greater{}, [&](int axis) {
    return std::pair(axis != 3 && length_of(box_[axis]) < shortest, std::abs(tensor.strides[axis]));
  });
  simd::Row sums[4];
  simd::Row elements[4];
  std::byte* first = tensor.data;
  for (int place = 0; const int axis : order) {
    sums[place].step = strides_[axis];
    elements[place].step = tensor.strides[axis] * tensor.element_bytes;
    first += box_[axis].begin * elements[place++].step;
  }
  for (i64 i = 0; i < length_of(box_[order[0]]); ++i) {
    for (i64 j = 0; j < length_of(box_[order[1]]); ++j) {
      for (i64 k = 0; k < length_of(box_[order[2]]); ++k) {
        sums[3].data = data_ + i * sums[0].step + j * sums[1].step + k * sums[2].step;
        elements[3].data = first + i * elements[0].step + j * elements[1].step + k * elements[2].step;
        move(sums[3], elements[3], length_of(box_[order[3]]));
      }
    }
  }
}

}  // namespace chanwise::dense_conv
