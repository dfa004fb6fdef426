// What a window reads outside its input.
#pragma once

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

}  // namespace chanwise
