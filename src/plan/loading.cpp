#include "plan/loading.h"

#include <algorithm>
#include <string>
#include <vector>

#include "runtime/gpu/compiler.h"
#include "runtime/hip/matrix_probe.h"
#include "runtime/matrix_cores.h"

namespace chanwise {
namespace {

// A folder may have been made for a sibling of the card, or for other sizes, where another schedule came first.
constexpr double tolerated_slowdown = 2;

std::vector<Choice> runners_up(const Problem& problem, const Gpu& gpu, const Options& options, double best_us) {
  std::vector<Choice> choices;
  if (keeps_invariance(problem, options)) return choices;
  for (Offer& offer : offers_for(problem, &gpu, options, tunable_schedules)) {
    auto* schedules = std::get_if<std::vector<Schedule>>(&offer.verdict);
    if (schedules == nullptr) continue;
    for (Schedule& schedule : *schedules) {
      if (schedule.estimate_us <= tolerated_slowdown * best_us)
        choices.push_back({offer.algorithm, std::move(schedule)});
    }
  }
  std::ranges::stable_sort(choices, {}, [](const Choice& choice) { return choice.schedule.estimate_us; });
  return choices;
}

}  // namespace

std::pair<Choice, gpu::Program> load_choice(const Choice& best, const Problem& problem, Device device,
                                            const Options& options) {
  const Gpu& gpu = gpu::describe(device);
  try {
    return {best, gpu::Program(device, best.schedule.launches)};
  } catch (const CannotCompile& obstacle) {
    for (const Choice& choice : runners_up(problem, gpu, options, best.schedule.estimate_us)) {
      try {
        return {choice, gpu::Program(device, choice.schedule.launches)};
      } catch (const CannotCompile&) {
        continue;
      }
    }
    throw DeviceError(std::string(obstacle.what()) + " To run without compiling, first run: chanwise precompile \"" +
                      to_string(problem) + '"');
  }
}

int precompile(const Problem& problem, const Gpu& gpu, const std::filesystem::path& folder, Options options) {
  KernelCache cache(folder);
  int added = 0;
  if (has_matrix_cores(gpu)) {
    added += int{gpu::precompile(hip::matrix_probe(gpu).kernel, gpu, cache)};
    Gpu failed = gpu;
    failed.avoids_matrix_cores = true;
    if (options.algorithm.empty()) added += precompile(problem, failed, folder, options);
  }
  for (const bool allow_split : {false, true}) {
    options.allow_split = allow_split;
    // The folder may be used without the tuning file.
    for (const Choice& choice : {choose(problem, &gpu, options), tuned_choice(problem, &gpu, options)}) {
      for (const Launch& launch : choice.schedule.launches) {
        if (launch.blocks > 0 && gpu::precompile(launch.kernel, gpu, cache)) ++added;
      }
    }
  }
  return added;
}

}  // namespace chanwise
