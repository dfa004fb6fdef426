// Choosing an algorithm: a pure function of the problem, the caller's options and a description of the card.
#pragma once

#include <string_view>
#include <vector>

#include "chanwise/plan.h"
#include "ops/algorithm.h"

namespace chanwise {

struct Offer {
  std::string_view algorithm;
  Verdict verdict;
};

/// Validates the problem and asks every algorithm for this card (for the CPU if `gpu` is null) for up to `schedules`
/// schedules. Those that accept come first, by estimate.
std::vector<Offer> offers_for(const Problem& problem, const Gpu* gpu, const Options& options,
                              std::size_t schedules = 1);

struct Choice {
  std::string_view algorithm;
  Schedule schedule;
};

/// The best offer. If the options rule out every algorithm, an InvalidArgument gives each one's reason.
Choice choose(const Problem& problem, const Gpu* gpu, const Options& options);

}  // namespace chanwise
