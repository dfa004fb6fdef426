// A kernel launch as plain data. Planners make these; the GPU runtime and the test emulator execute them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <string_view>
#include <type_traits>
#include <variant>
#include <vector>

#include "chanwise/tensor.h"

namespace chanwise {

/// A name that the kernel's source sees as `constexpr int`, as `constexpr bool`, or as an alias of an element type.
struct Constant {
  std::string_view name;
  std::variant<int, bool, DType> value;

  bool operator==(const Constant&) const = default;
};

/// Everything that is compiled in. The views refer to string literals.
struct Kernel {
  std::string_view file;   // an embedded source, by its path below src/
  std::string_view entry;  // an extern "C" __global__ function in it
  std::vector<Constant> constants;

  void add(std::initializer_list<Constant> more) { constants.insert(constants.end(), more); }

  bool operator==(const Kernel&) const = default;
};

/// A pointer argument: an index into Operands or, if it is negative, a place in the workspace.
using Slot = int;
inline constexpr Slot workspace_slot = -1;  // its start
inline constexpr std::size_t workspace_grain = 256;

/// The offset must be a multiple of the grain.
constexpr Slot workspace_slot_at(std::size_t offset) {
  return workspace_slot - static_cast<Slot>(offset / workspace_grain);
}

/// For a kernel that loops over what its grid does not cover. At 256 threads it stays below 2^32, HIP's limit.
inline constexpr std::int64_t most_looping_blocks = (1 << 24) - 1;

/// The kernel's signature is (Parameters, pointers...): one struct by value, then one pointer per slot.
/// Grids and blocks are one-dimensional.
struct Launch {
  Kernel kernel;
  std::uint32_t blocks = 0;
  int threads = 0;
  int shared_bytes = 0;
  std::vector<std::byte> parameters;
  std::vector<Slot> pointers;
  std::vector<std::ptrdiff_t> shifts;  // of the pointers, in bytes, or empty

  /// Makes the launch work on a later part of an operand.
  void shift(Slot slot, std::ptrdiff_t bytes) {
    shifts.resize(pointers.size());
    for (std::size_t index = 0; index < pointers.size(); ++index) shifts[index] += pointers[index] == slot ? bytes : 0;
  }

  [[nodiscard]] void* address(std::size_t index, const Operands& operands, void* workspace) const {
    const Slot slot = pointers[index];
    auto* const start = static_cast<std::byte*>(slot >= 0 ? operands.at(slot) : workspace);
    return start + (slot >= 0 ? 0 : (workspace_slot - slot) * workspace_grain) + (shifts.empty() ? 0 : shifts[index]);
  }
};

template <class Parameters>
  requires std::is_trivially_copyable_v<Parameters>
std::vector<std::byte> bytes_of(const Parameters& parameters) {
  std::vector<std::byte> bytes(sizeof parameters);
  std::memcpy(bytes.data(), &parameters, sizeof parameters);
  return bytes;
}

}  // namespace chanwise
