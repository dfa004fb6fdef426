// What the library says on stderr. Each message is one line that starts with "chanwise: ".
#pragma once

#include <string_view>

namespace chanwise {

/// Whether CHANWISE_LOG is set to something other than "" or "0". Ask before building a costly line.
bool log_enabled();

/// Prints `line` if `log_enabled()`.
void log(std::string_view line);

/// Prints `line` as a warning, whatever CHANWISE_LOG says, unless this process has printed it before.
void warn_once(std::string_view line);

}  // namespace chanwise
