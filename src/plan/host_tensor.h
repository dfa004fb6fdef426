// An operand in the host's memory, for the checker.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "ops/checking.h"

namespace chanwise {

/// Some of a view's elements: the places that count on each axis.
using Places = std::vector<std::vector<std::int64_t>>;
Places all_places(const View& view);

/// A view's memory, aligned as the view says and no better. It starts with all bits set, which is a NaN in every type.
class HostTensor {
 public:
  /// Fewer values than elements repeat, through all the memory that the view spans.
  HostTensor(const View& view, const Values& values);

  [[nodiscard]] Values read(const Places& places) const;
  [[nodiscard]] bool has_bytes_of(const HostTensor& other) const { return bytes_ == other.bytes_; }
  /// Whether all bytes but the elements' are as in an earlier copy.
  [[nodiscard]] bool has_surroundings_of(const HostTensor& earlier) const;

  /// With a margin on both sides.
  [[nodiscard]] std::span<std::byte> bytes() { return bytes_; }
  [[nodiscard]] std::span<std::byte> spanned() { return bytes().subspan(begin_, end_ - begin_); }
  /// The first element's address in any copy of the bytes.
  [[nodiscard]] void* first_in(void* copy) const { return static_cast<std::byte*>(copy) + origin_; }

 private:
  View view_;
  std::int64_t origin_ = 0;
  std::int64_t begin_ = 0;
  std::int64_t end_ = 0;
  std::vector<std::byte> bytes_;
};

}  // namespace chanwise
