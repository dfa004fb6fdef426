// What a window reads outside its input.
#pragma once

#include "device/arithmetic.h"

namespace chanwise {

/// In the order of the public enum PaddingMode.
enum class Outside : int { zeros, reflect, replicate, circular };

/// The coordinate that a read at `at` is served from, on an axis of `size` elements. A result outside [0, size) means
/// zero. That is always so for zeros, and can be for a tile's halo that reaches beyond the padding.
template <class Index>
constexpr Index source_of(Outside outside, Index at, Index size) {
  const Index last = size - 1;
  if (outside == Outside::reflect) return at < 0 ? -at : at > last ? last - (at - last) : at;
  if (outside == Outside::replicate) return at < 0 ? 0 : at > last ? last : at;
  if (outside == Outside::circular) return at < 0 ? at + size : at > last ? at - size : at;
  return at;
}

/// The inverse of `source_of`: the places from `begin` to before `end` that are served from one coordinate. That is the
/// coordinate itself, then those before the input, then those after it.
template <class Index>
class Copies {
 public:
  constexpr Copies(Outside outside, Index at, Index size, Index begin, Index end) : own_(at) {
    const Index last = size - 1;
    if (at < 0 || at > last) return;
    owns_ = at >= begin && at < end ? 1 : 0;
    if (outside == Outside::zeros) return;
    // Only replication makes more than one copy on a side.
    const bool edge = outside == Outside::replicate;
    const Index low = outside == Outside::reflect ? -at : at - size;
    const Index high = outside == Outside::reflect ? last + (last - at) : at + size;
    first_before_ = edge ? begin : greater(low, begin);
    // Not the greatest of three: from that, the assembler of CUDA 13.0 drops the negation of a `begin` of -pad.
    first_after_ = greater(edge || high == last ? size : high, begin);
    const Index end_before = edge ? (at == 0 ? 0 : begin) : lesser<Index>(low + 1, 0);
    const Index end_after = edge ? (at == last ? end : size) : high + 1;
    before_ = greater<Index>(lesser(end_before, end) - first_before_, 0);
    after_ = greater<Index>(lesser(end_after, end) - first_after_, 0);
  }

  [[nodiscard]] constexpr Index count() const { return owns_ + before_ + after_; }
  constexpr Index operator[](Index copy) const {
    copy -= owns_;
    return copy < 0 ? own_ : copy < before_ ? first_before_ + copy : first_after_ + copy - before_;
  }

 private:
  Index own_;
  Index first_before_ = 0;
  Index first_after_ = 0;
  Index owns_ = 0;
  Index before_ = 0;
  Index after_ = 0;
};

}  // namespace chanwise
