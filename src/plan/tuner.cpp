#include "plan/tuner.h"

#include <algorithm>
#include <atomic>
#include <set>
#include <utility>

#include "plan/choice.h"
#include "plan/timing.h"
#include "runtime/gpu/runtime.h"

namespace chanwise {
namespace {

// Schedules that differ only in their arguments share a kernel, so this many take a few seconds to compile.
constexpr std::size_t trials_per_algorithm = 12;
// No estimate is wrong by this factor, and timing such a schedule would take longer than all the others.
constexpr double hopeless = 20;

std::atomic<std::uint64_t> tunings = 0;

const Gpu& gpu_to_tune(Device device) {
  if (!device.is_gpu()) throw InvalidArgument("only a GPU can be tuned");
  return gpu::describe(device);
}

}  // namespace

Tuned tune(const Problem& problem, const Gpu& gpu, const Timer& timer, TuningFile& file) {
  // The first trial is the schedule with the lowest estimate.
  std::vector<std::string_view> algorithms;
  std::vector<Schedule> trials;
  for (Offer& offer : offers_for(problem, &gpu, {.allow_split = true}, tunable_schedules)) {
    auto* schedules = std::get_if<std::vector<Schedule>>(&offer.verdict);
    if (schedules == nullptr) continue;
    std::set<std::string> labels;  // of two schedules with one label, only the first could be found again
    for (Schedule& schedule : *schedules) {
      if (labels.size() == trials_per_algorithm) break;
      if (!trials.empty() && schedule.estimate_us > hopeless * trials.front().estimate_us) break;
      if (!labels.insert(schedule.label).second) continue;
      algorithms.push_back(offer.algorithm);
      trials.push_back(std::move(schedule));
    }
  }

  const std::vector<double> times = timer(trials);
  const auto best = std::ranges::min_element(times) - times.begin();
  const Winner winner{.algorithm = std::string(algorithms[best]), .label = trials[best].label, .time_us = times[best]};
  file.store(problem, winner);
  ++tunings;
  return {
      .algorithm = winner.algorithm, .schedule = winner.label, .time_us = winner.time_us, .untuned_us = times.front()};
}

Tuned tune(const Problem& problem, Device device) {
  const Gpu& gpu = gpu_to_tune(device);
  const auto timer = [&](std::span<const Schedule> schedules) { return time_schedules(device, problem, schedules); };
  return tune(problem, gpu, timer, user_tuning_file(gpu));
}

std::filesystem::path tuning_file(Device device) { return user_tuning_file(gpu_to_tune(device)).path(); }

std::uint64_t tuning_count() { return tunings.load(); }

}  // namespace chanwise
