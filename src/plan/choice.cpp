#include "plan/choice.h"

#include <algorithm>
#include <limits>
#include <string>
#include <utility>

#include "ops/depthwise/problem.h"

namespace chanwise {
namespace {

template <class Operator>
Verdict ask(const Algorithm<Operator>& algorithm, const Operator& problem, const Options& options,
            const Request& request) {
  if (!options.algorithm.empty() && options.algorithm != algorithm.name) {
    return Refusal{.reason = Reason::not_named, .message = "is not the one asked for"};
  }
  if (algorithm.attributes.precision == Precision::split && !options.allow_split && options.algorithm.empty()) {
    return Refusal{.reason = Reason::attribute, .message = "is not exact, and split is not allowed"};
  }
  if (options.batch_invariant && !algorithm.attributes.batch_invariant) {
    return Refusal{.reason = Reason::attribute, .message = "is not batch-invariant"};
  }
  return algorithm.plan(problem, request);
}

double estimate_of(const Offer& offer) {
  const auto* schedules = std::get_if<std::vector<Schedule>>(&offer.verdict);
  return schedules != nullptr ? schedules->front().estimate_us : std::numeric_limits<double>::infinity();
}

}  // namespace

std::vector<Offer> offers_for(const Problem& problem, const Gpu* gpu, const Options& options, std::size_t schedules) {
  const Request request{.gpu = gpu, .workspace_limit = options.workspace_limit, .schedules = schedules};
  const Device::Kind device = gpu != nullptr ? Device::Kind::cuda : Device::Kind::cpu;
  std::vector<Offer> offers;
  std::visit(
      [&](const auto& operation) {
        validate(operation);
        for (const auto& algorithm : algorithms_for(operation)) {
          if (algorithm.device == device)
            offers.push_back({algorithm.name, ask(algorithm, operation, options, request)});
        }
      },
      problem);
  std::ranges::stable_sort(offers, {}, estimate_of);
  return offers;
}

Choice choose(const Problem& problem, const Gpu* gpu, const Options& options) {
  std::string reasons;
  for (Offer& offer : offers_for(problem, gpu, options)) {
    if (auto* schedules = std::get_if<std::vector<Schedule>>(&offer.verdict)) {
      return {.algorithm = offer.algorithm, .schedule = std::move(schedules->front())};
    }
    reasons.append("; '").append(offer.algorithm).append("' ").append(std::get<Refusal>(offer.verdict).message);
  }
  const std::string named = options.algorithm.empty() ? "" : " named '" + options.algorithm + "'";
  throw InvalidArgument("no algorithm" + named + " on this device takes \"" + to_string(problem) + "\"" + reasons);
}

}  // namespace chanwise
