// Where a problem runs.
#pragma once

#include <cstdint>

namespace chanwise {

struct Device {
  enum class Kind : std::uint8_t { cpu, cuda };

  Kind kind = Kind::cpu;
  int index = 0;

  static constexpr Device cpu() { return {}; }
  static constexpr Device cuda(int index = 0) { return {.kind = Kind::cuda, .index = index}; }

  bool operator==(const Device&) const = default;
};

}  // namespace chanwise
