#include "plan/choice.h"

#include <algorithm>
#include <limits>
#include <string>
#include <utility>

#include "ops/depthwise/favourite.h"
#include "plan/problem.h"
#include "runtime/environment.h"

namespace chanwise {
namespace {

template <class Operator>
Verdict ask(const Algorithm<Operator>& algorithm, const Operator& problem, const Options& options,
            const Request& request) {
  if (!options.algorithm.empty() && options.algorithm != algorithm.name) {
    return Refusal{.reason = Reason::not_named, .message = "is not the one asked for"};
  }
  if (algorithm.attributes.precision == Precision::split && options.algorithm.empty()) {
    if (!options.allow_split) return Refusal{Reason::attribute, "is not exact, and split is not allowed"};
    // NVIDIA's libraries let this overrule whatever a program allows.
    if (environment("NVIDIA_TF32_OVERRIDE") == "0") {
      return Refusal{Reason::attribute, "is not exact, and NVIDIA_TF32_OVERRIDE is 0"};
    }
  }
  if (request.batch_invariant && !algorithm.attributes.batch_invariant) {
    return Refusal{.reason = Reason::attribute, .message = "is not batch-invariant"};
  }
  return algorithm.plan(problem, request);
}

// Such a pass has no result that belongs to one image.
bool only_sums_over_batch(const Problem& problem) {
  return with_description(problem, [](const auto& description, const auto& own) {
    return std::ranges::none_of(description.roles, [&](const auto& role) {
      return role.axes.batch && role.is_written != nullptr && role.is_written(own);
    });
  });
}

bool accepts(const Offer& offer) { return !std::holds_alternative<Refusal>(offer.verdict); }

double estimate_of(const Offer& offer) {
  const auto* schedules = std::get_if<std::vector<Schedule>>(&offer.verdict);
  return schedules != nullptr ? schedules->front().estimate_us : std::numeric_limits<double>::infinity();
}

bool promises_speed(const Offer& offer) {
  const auto* schedules = std::get_if<std::vector<Schedule>>(&offer.verdict);
  return schedules != nullptr && schedules->front().fast;
}

std::optional<Winner> users_winner(const Problem& problem, const Gpu* gpu) {
  return gpu != nullptr ? user_tuning_file(*gpu).find(problem) : std::nullopt;
}

// Detection and speech meet new sizes at every step, where planning every algorithm would take longer than the kernels.
std::optional<Choice> favourite_choice(const Problem& problem, const Gpu* gpu, Options options) {
  const auto* convolution = std::get_if<Depthwise>(&problem);
  if (convolution == nullptr || gpu == nullptr || !options.algorithm.empty()) return std::nullopt;
  validate(problem);
  options.algorithm = depthwise::favourite_for(*convolution);
  if (options.algorithm.empty()) return std::nullopt;
  Offer offer = std::move(offers_for(problem, gpu, options).front());
  auto* schedules = std::get_if<std::vector<Schedule>>(&offer.verdict);
  if (schedules == nullptr || !schedules->front().fast) return std::nullopt;
  return Choice{.algorithm = offer.algorithm, .schedule = std::move(schedules->front())};
}

}  // namespace

bool keeps_invariance(const Problem& problem, const Options& options) {
  return options.batch_invariant && !only_sums_over_batch(problem);
}

std::vector<Offer> offers_for(const Problem& problem, const Gpu* gpu, const Options& options, std::size_t schedules) {
  const Request request{.gpu = gpu,
                        .workspace_limit = options.workspace_limit,
                        .schedules = schedules,
                        .batch_invariant = keeps_invariance(problem, options)};
  const Device::Kind device = gpu != nullptr ? Device::Kind::cuda : Device::Kind::cpu;
  std::vector<Offer> offers;
  validate(problem);
  with_description(problem, [&](const auto& description, const auto& own) {
    for (const auto& algorithm : description.algorithms(own)) {
      if (algorithm.device == device) offers.push_back({algorithm.name, ask(algorithm, own, options, request)});
    }
  });
  if (request.batch_invariant) {
    std::ranges::stable_partition(offers, accepts);  // as the estimates depend on the batch
  } else {
    std::ranges::stable_sort(offers, {}, estimate_of);
  }
  return offers;
}

std::vector<Offer> ranked_offers(const Problem& problem, const Gpu* gpu, const Options& options,
                                 const std::optional<Winner>& winner) {
  if (!winner || keeps_invariance(problem, options)) return offers_for(problem, gpu, options);
  std::vector<Offer> offers = offers_for(problem, gpu, options, tunable_schedules);
  const auto offer = std::ranges::find(offers, winner->algorithm, &Offer::algorithm);
  auto* schedules = offer == offers.end() ? nullptr : std::get_if<std::vector<Schedule>>(&offer->verdict);
  if (schedules == nullptr) return offers;
  const auto schedule = std::ranges::find(*schedules, winner->label, &Schedule::label);
  if (schedule == schedules->end()) return offers;
  std::rotate(schedules->begin(), schedule, schedule + 1);
  std::rotate(offers.begin(), offer, offer + 1);
  return offers;
}

Choice choose(const Problem& problem, const Gpu* gpu, const Options& options, const std::optional<Winner>& winner) {
  if (auto favourite = winner ? std::nullopt : favourite_choice(problem, gpu, options)) return std::move(*favourite);
  std::string reasons;
  std::vector<Offer> offers = ranked_offers(problem, gpu, options, winner);
  for (Offer& offer : offers) {
    if (auto* schedules = std::get_if<std::vector<Schedule>>(&offer.verdict)) {
      // Even the general kernel is fast if it beats a fast one on a problem so small that the launch takes the time.
      constexpr double brief_us = 10;
      Schedule& best = schedules->front();
      best.fast = best.fast || (best.estimate_us < brief_us && std::ranges::any_of(offers, promises_speed));
      return {.algorithm = offer.algorithm, .schedule = std::move(best)};
    }
    reasons.append("; '").append(offer.algorithm).append("' ").append(std::get<Refusal>(offer.verdict).message);
  }
  const std::string named = options.algorithm.empty() ? "" : " named '" + options.algorithm + "'";
  throw InvalidArgument("no algorithm" + named + " on this device takes \"" + to_string(problem) + "\"" + reasons);
}

Choice tuned_choice(const Problem& problem, const Gpu* gpu, const Options& options) {
  return choose(problem, gpu, options, users_winner(problem, gpu));
}

std::vector<Candidate> candidates_for(const Problem& problem, const Gpu* gpu, const Options& options) {
  std::vector<Candidate> candidates;
  std::optional<Winner> winner = users_winner(problem, gpu);
  if (const auto favourite = winner ? std::nullopt : favourite_choice(problem, gpu, options))
    winner = Winner{.algorithm = std::string(favourite->algorithm), .label = favourite->schedule.label};
  for (const auto& [algorithm, verdict] : ranked_offers(problem, gpu, options, winner)) {
    Candidate& candidate = candidates.emplace_back(Candidate{.algorithm = std::string(algorithm)});
    if (const auto* refusal = std::get_if<Refusal>(&verdict)) {
      candidate.refusal = refusal->message;
    } else {
      const Schedule& best = std::get<std::vector<Schedule>>(verdict).front();
      candidate.estimate_us = best.estimate_us;
      candidate.workspace_bytes = best.workspace_bytes;
    }
  }
  return candidates;
}

}  // namespace chanwise
