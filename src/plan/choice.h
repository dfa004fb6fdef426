// Choosing an algorithm, from the problem, the caller's options, the card and what tuning found.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "chanwise/plan.h"
#include "ops/algorithm.h"
#include "plan/tuning_file.h"

namespace chanwise {

struct Offer {
  std::string_view algorithm;
  Verdict verdict;
};

/// Whether the choice must be the same for every batch size, and so may follow neither tuning nor what is compiled.
bool keeps_invariance(const Problem& problem, const Options& options);

/// Validates the problem and asks every algorithm for this card (for the CPU if `gpu` is null) for up to `schedules`
/// schedules. Those that accept come first, by estimate.
std::vector<Offer> offers_for(const Problem& problem, const Gpu* gpu, const Options& options,
                              std::size_t schedules = 1);

/// How far down an algorithm's schedules a tuned one is looked for. That is further than the tuner goes, so that a
/// winner outlives small changes to the estimates.
inline constexpr std::size_t tunable_schedules = 64;

/// The offers with the chosen one first, and in it the chosen schedule: the winner if the options allow it and it is
/// still on offer, else the lowest estimate.
std::vector<Offer> ranked_offers(const Problem& problem, const Gpu* gpu, const Options& options,
                                 const std::optional<Winner>& winner);

struct Choice {
  std::string_view algorithm;
  Schedule schedule;
};

/// The best offer. If the options rule out every algorithm, an InvalidArgument gives each one's reason.
Choice choose(const Problem& problem, const Gpu* gpu, const Options& options,
              const std::optional<Winner>& winner = std::nullopt);

/// The same with the winner in the user's tuning file.
Choice tuned_choice(const Problem& problem, const Gpu* gpu, const Options& options);

/// `explain`, for a card that need not be present.
std::vector<Candidate> candidates_for(const Problem& problem, const Gpu* gpu, const Options& options);

}  // namespace chanwise
