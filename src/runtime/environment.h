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

}  // namespace chanwise
