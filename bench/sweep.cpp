// Times many schedules of each problem on the GPU, to show how well the cost model ranks them.
//
//   chanwise_sweep BEST OTHERS < problem-lines > table.tsv
//
// For each line and algorithm it takes the BEST schedules of lowest estimate, and OTHERS drawn from the rest, favouring
// low ones. A row of the table is: problem, algorithm, rank, estimated and measured microseconds, schedule.
//
//   chanwise_sweep --replay CARD WEIGHT... < table.tsv
//
// prints each row's estimate with these values in place of the cost weights, and needs no GPU. fit_costs.py calls it.
#include <algorithm>
#include <atomic>
#include <cmath>
#include <iostream>
#include <map>
#include <random>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "core/line.h"
#include "ops/shared/cost_weights.h"
#include "plan/choice.h"
#include "plan/timing.h"
#include "runtime/cards.h"
#include "runtime/gpu/runtime.h"

namespace chanwise {
namespace {

// An algorithm whose estimate is this many times the lowest is left out.
constexpr double hopeless = 1.7;
constexpr std::size_t considered = 1000;  // schedules of each algorithm

struct Subject {
  Problem problem;
  std::vector<std::pair<std::string_view, std::size_t>> ranks;  // an algorithm, and a place in its list
  std::vector<Schedule> schedules;                              // of those ranks
};

// Chooses the trials and compiles their kernels.
void prepare(Subject& subject, std::size_t best, std::size_t others) {
  for (const Offer& offer :
       offers_for(subject.problem, &gpu::describe(Device::cuda()), {.allow_split = true}, considered)) {
    const auto* schedules = std::get_if<std::vector<Schedule>>(&offer.verdict);
    if (schedules == nullptr) return;
    if (!subject.schedules.empty() && schedules->front().estimate_us > hopeless * subject.schedules[0].estimate_us)
      return;
    std::mt19937 random(schedules->size());
    std::set<std::size_t> ranks;
    while (ranks.size() < std::min(best + others, schedules->size())) {
      const double draw =
          std::pow(std::uniform_real_distribution()(random), 3) * static_cast<double>(schedules->size());
      ranks.insert(ranks.size() < best ? ranks.size() : static_cast<std::size_t>(draw));
    }
    for (const std::size_t rank : ranks) {
      subject.ranks.emplace_back(offer.algorithm, rank);
      const gpu::Program warmed(Device::cuda(), subject.schedules.emplace_back((*schedules)[rank]).launches);
    }
  }
}

void measure(const Subject& subject) {
  const std::string line = to_string(subject.problem);
  const std::vector<double> times = time_schedules(Device::cuda(), subject.problem, subject.schedules);
  for (std::size_t trial = 0; trial < times.size(); ++trial) {
    const Schedule& schedule = subject.schedules[trial];
    const auto& [algorithm, rank] = subject.ranks[trial];
    std::cout << line << '\t' << algorithm << '\t' << rank << '\t' << schedule.estimate_us << '\t' << times[trial]
              << '\t' << schedule.label << '\n';
  }
  std::cout.flush();
}

void sweep(std::size_t best, std::size_t others) {
  std::vector<Subject> subjects;
  for (std::string line; std::getline(std::cin >> std::ws, line);) subjects.push_back({.problem = parse_problem(line)});
  {
    std::atomic<std::size_t> next = 0;
    std::vector<std::jthread> workers(std::thread::hardware_concurrency());
    for (std::jthread& worker : workers) {
      worker = std::jthread([&] {
        for (std::size_t index = next++; index < subjects.size(); index = next++)
          prepare(subjects[index], best, others);
      });
    }
  }
  for (const Subject& subject : subjects) measure(subject);
}

// A schedule that has dropped out of those considered gets NaN.
void replay(std::string_view card, std::span<char*> values) {
  const auto known = std::ranges::find(known_cards(), card, &Gpu::name);
  if (known == known_cards().end() || values.size() != cost_weights.size()) {
    throw std::invalid_argument("--replay takes a card such as h100, and a value for each cost weight");
  }
  std::vector<double> weights;
  for (const char* value : values) weights.push_back(std::stod(value));
  Gpu gpu = *known;
  gpu.cost_weights = weights;

  std::map<std::pair<std::string, std::string>, std::map<std::string, double>> planned;
  std::cout.precision(9);
  for (std::string row; std::getline(std::cin >> std::ws, row);) {
    const auto cells = split(row, '\t');
    const auto [entry, is_new] = planned.try_emplace({std::string(cells.at(0)), std::string(cells.at(1))});
    auto& [key, estimates] = *entry;
    if (is_new) {
      const auto offers =
          offers_for(parse_problem(key.first), &gpu, {.algorithm = key.second, .allow_split = true}, 2 * considered);
      if (const auto* schedules = std::get_if<std::vector<Schedule>>(&offers.front().verdict)) {
        for (const Schedule& schedule : *schedules) estimates.emplace(schedule.label, schedule.estimate_us);
      }
    }
    std::cout << estimates.try_emplace(std::string(cells.at(5)), NAN).first->second << '\n';
  }
}

}  // namespace
}  // namespace chanwise

int main(int count, char** arguments) try {
  const std::span given(arguments, count);
  if (count > 2 && std::string_view(given[1]) == "--replay") {
    chanwise::replay(given[2], given.subspan(3));
    return 0;
  }
  if (count != 3) throw std::invalid_argument("usage: chanwise_sweep BEST OTHERS < problem-lines");
  chanwise::sweep(std::stoul(given[1]), std::stoul(given[2]));
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
