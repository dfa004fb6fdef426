#include "chanwise/pack.h"

#include <algorithm>
#include <bit>
#include <string>
#include <utility>

#include "core/checked.h"
#include "ops/pack/move.h"
#include "runtime/gpu/runtime.h"

namespace chanwise {
namespace {

using pack::Piece;

std::string name_of(std::size_t index) { return "tensor " + std::to_string(index); }

void check_sizes(int element_bytes, std::span<const std::int64_t> counts) {
  if (element_bytes < 1 || !std::has_single_bit(static_cast<unsigned>(element_bytes))) {
    throw InvalidArgument("an element's size must be a power of two, but is " + std::to_string(element_bytes));
  }
  for (std::size_t index = 0; index < counts.size(); ++index) {
    if (counts[index] < 0) throw InvalidArgument(name_of(index) + " has a negative size");
  }
}

void check_no_overlap(std::span<const std::int64_t> offsets, int element_bytes, std::span<void* const> tensors) {
  std::vector<std::pair<std::uintptr_t, std::size_t>> starts;  // with the tensor's index
  const auto bytes_of = [&](std::size_t index) {
    return static_cast<std::uintptr_t>(offsets[2 * index + 1] - offsets[2 * index]) * element_bytes;
  };
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    if (bytes_of(index) > 0) starts.emplace_back(reinterpret_cast<std::uintptr_t>(tensors[index]), index);
  }
  std::ranges::sort(starts);
  const auto found = std::ranges::adjacent_find(
      starts, [&](const auto& one, const auto& next) { return next.first - one.first < bytes_of(one.second); });
  if (found != starts.end()) {
    throw InvalidArgument(name_of(found[1].second) + " is written, so it cannot share memory with " +
                          name_of(found[0].second));
  }
}

void move(std::span<const Piece> table, bool splits, void* buffer, Device device, void* workspace, void* stream) {
  if (table.back().begin == 0) return;
  if (device.kind == Device::Kind::cpu) return pack::move_on_host(table, splits, static_cast<std::byte*>(buffer));
  if (workspace == nullptr || alignment_of(workspace) < max_alignment) {
    throw InvalidArgument("a pack on a GPU needs a workspace that is aligned to 16 bytes");
  }
  gpu::Program(device, pack::plan_move(table, splits)).run({buffer}, workspace, stream);
}

}  // namespace

std::vector<std::int64_t> pack_offsets(int element_bytes, std::span<const std::int64_t> counts,
                                       std::int64_t alignment) {
  check_sizes(element_bytes, counts);
  if (alignment < 1 || !std::has_single_bit(static_cast<std::uint64_t>(alignment))) {
    throw InvalidArgument("alignment must be a power of two, but is " + std::to_string(alignment));
  }
  const std::int64_t grain = greater<std::int64_t>(alignment / element_bytes, 1);
  std::vector<std::int64_t> offsets;
  offsets.reserve(2 * counts.size());
  for (std::int64_t end = 0; const std::int64_t count : counts) {
    offsets.push_back(round_up(end, grain));
    end = checked_multiply_add(1, count, offsets.back(), "the buffer");
    offsets.push_back(end);
  }
  return offsets;
}

Pack::Pack(int element_bytes, std::span<const std::int64_t> counts, std::vector<std::int64_t> offsets)
    : element_bytes_(element_bytes), offsets_(std::move(offsets)) {
  check_sizes(element_bytes, counts);
  if (offsets_.size() != 2 * counts.size()) {
    throw InvalidArgument("offsets must have a begin and an end for each of " + std::to_string(counts.size()) +
                          " tensors, but has " + std::to_string(offsets_.size()) + " numbers");
  }
  for (std::size_t index = 0; index < counts.size(); ++index) {
    const std::int64_t begin = offsets_[2 * index], end = offsets_[2 * index + 1];
    const std::int64_t earliest = index == 0 ? 0 : offsets_[2 * index - 1];
    const auto range = [&] {
      return "offsets give " + name_of(index) + " the range from " + std::to_string(begin) + " to " +
             std::to_string(end);
    };
    if (begin < earliest) {
      throw InvalidArgument(range() + ", which begins before " + std::to_string(earliest) +
                            ": ranges must be in order and not overlap");
    }
    if (end < begin || end - begin != counts[index]) {
      throw InvalidArgument(range() + ", but it has " + std::to_string(counts[index]) + " elements");
    }
  }
  checked_multiply_add(size(), element_bytes, 0, "the buffer");
}

// Each tensor may have a gap before it, and one more piece marks the end.
std::size_t Pack::workspace_bytes() const { return (offsets_.size() + 1) * sizeof(Piece); }

void Pack::concat(std::span<const void* const> tensors, void* buffer, Device device, void* workspace,
                  void* stream) const {
  move(pack::table_of(offsets_, element_bytes_, tensors, buffer), false, buffer, device, workspace, stream);
}

void Pack::split(const void* buffer, std::span<void* const> tensors, Device device, void* workspace,
                 void* stream) const {
  const std::vector<Piece> table = pack::table_of(offsets_, element_bytes_, tensors, buffer);
  check_no_overlap(offsets_, element_bytes_, tensors);
  move(table, true, const_cast<void*>(buffer), device, workspace, stream);
}

}  // namespace chanwise
