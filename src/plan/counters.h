// The tallies behind chanwise::counters().
#pragma once

#include <atomic>
#include <cstdint>
#include <string_view>

namespace chanwise {

/// The tally of this name, which lives as long as the process.
std::atomic<std::uint64_t>& counter(std::string_view name);

}  // namespace chanwise
