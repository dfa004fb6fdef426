#include "runtime/log.h"

#include <cstdio>
#include <mutex>
#include <set>
#include <string>

#include "runtime/environment.h"

namespace chanwise {
namespace {

// One write per line keeps the lines of different threads and processes apart.
void print(std::string_view line) { std::fputs(("chanwise: " + std::string(line) + '\n').c_str(), stderr); }

}  // namespace

bool log_enabled() { return is_switched_on("CHANWISE_LOG"); }

void log(std::string_view line) {
  if (log_enabled()) print(line);
}

void warn_once(std::string_view line) {
  static std::mutex mutex;
  static auto& printed = *new std::set<std::string>;
  const std::scoped_lock lock(mutex);
  if (printed.emplace(line).second) print("warning: " + std::string(line));
}

}  // namespace chanwise
