// Where a problem runs.
#pragma once

#include <cstdint>

namespace chanwise {

struct Device {
  enum class Kind : std::uint8_t { cpu, cuda, hip };

  Kind kind = Kind::cpu;
  int index = 0;

  static constexpr Device cpu() { return {}; }
  static constexpr Device cuda(int index = 0) { return {.kind = Kind::cuda, .index = index}; }
  /// An AMD card.
  static constexpr Device hip(int index = 0) { return {.kind = Kind::hip, .index = index}; }

  [[nodiscard]] constexpr bool is_gpu() const { return kind != Kind::cpu; }

  bool operator==(const Device&) const = default;
};

}  // namespace chanwise
