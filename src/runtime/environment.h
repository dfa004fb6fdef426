// Environment variables.
#pragma once

#include <cstdlib>
#include <optional>
#include <string>

namespace chanwise {

/// An empty value counts as none, so that `NAME= program` switches a setting off.
inline std::optional<std::string> environment(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

/// Whether it has any value but 0.
inline bool is_switched_on(const char* name) { return environment(name).value_or("0") != "0"; }

}  // namespace chanwise
