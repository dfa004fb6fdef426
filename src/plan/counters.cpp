#include "plan/counters.h"

#include <map>
#include <mutex>
#include <string>

#include "chanwise/plan.h"

namespace chanwise {
namespace {

struct Tallies {
  std::mutex mutex;
  std::map<std::string, std::atomic<std::uint64_t>> by_name;
};

Tallies& tallies() {
  static auto* const instance = new Tallies;
  return *instance;
}

}  // namespace

std::atomic<std::uint64_t>& counter(std::string_view name) {
  const std::scoped_lock lock(tallies().mutex);
  return tallies().by_name[std::string(name)];
}

std::map<std::string, std::uint64_t> counters() {
  const std::scoped_lock lock(tallies().mutex);
  std::map<std::string, std::uint64_t> counts;
  for (const auto& [name, tally] : tallies().by_name) {
    if (const std::uint64_t count = tally.load(); count > 0) counts.emplace(name, count);
  }
  return counts;
}

}  // namespace chanwise
