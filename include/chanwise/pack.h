// The parameter pack: many contiguous tensors of one type, to and from one flat buffer. Everything here is thread-safe.
//
// It is no Problem, as its operands are not a fixed few, and it has no algorithms to choose from.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "chanwise/device.h"
#include "chanwise/error.h"

namespace chanwise {

/// {begin0, end0, begin1, end1, ...} in elements, for tensors with these numbers of elements. Each begins at the first
/// multiple of `alignment` bytes, a power of two, that is free.
std::vector<std::int64_t> pack_offsets(int element_bytes, std::span<const std::int64_t> counts,
                                       std::int64_t alignment = 1);

/// The places of tensors in a buffer.
class Pack {
 public:
  /// The ranges in `offsets` must be in order, not overlap, and have the lengths in `counts`.
  Pack(int element_bytes, std::span<const std::int64_t> counts, std::vector<std::int64_t> offsets);

  /// The buffer's number of elements: the last end.
  [[nodiscard]] std::int64_t size() const { return offsets_.empty() ? 0 : offsets_.back(); }
  /// Only a GPU needs a workspace.
  [[nodiscard]] std::size_t workspace_bytes() const;

  /// Copies the tensors into the buffer, and writes zeros in the gaps.
  ///
  /// On a GPU it launches on `stream`, a CUstream or a hipStream_t, and the first call compiles. A graph can capture
  /// it, and the list of addresses may be gone when it returns. `workspace` is device memory, aligned to 16 bytes.
  void concat(std::span<const void* const> tensors, void* buffer, Device device = Device::cpu(),
              void* workspace = nullptr, void* stream = nullptr) const;

  /// The reverse. It throws if the tensors overlap each other.
  void split(const void* buffer, std::span<void* const> tensors, Device device = Device::cpu(),
             void* workspace = nullptr, void* stream = nullptr) const;

 private:
  int element_bytes_;
  std::vector<std::int64_t> offsets_;
};

}  // namespace chanwise
