// Times many schedules of each problem on the GPU, to show how well the cost model ranks them.
//
//   chanwise_sweep BEST OTHERS [ALGORITHM] < problem-lines > table.tsv
//
// For each line it takes the BEST schedules of lowest estimate, and OTHERS drawn from the rest, favouring low ones.
// They are those of the algorithm named, or else of the one that would be chosen. A line that it refuses is left out.
// A row of the table is: problem, algorithm, rank, estimated and measured microseconds, schedule.
#include <algorithm>
#include <atomic>
#include <cmath>
#include <iostream>
#include <random>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "plan/choice.h"
#include "plan/timing.h"
#include "runtime/cuda/runtime.h"

namespace chanwise {
namespace {

struct Subject {
  Problem problem;
  std::string algorithm;
  std::vector<std::size_t> ranks;
  std::vector<Schedule> schedules;  // of those ranks
};

// Chooses the trials and compiles their kernels.
void prepare(Subject& subject, std::size_t best, std::size_t others, const Options& options) {
  constexpr std::size_t considered = 20000;
  const Offer offer = offers_for(subject.problem, &cuda::describe(0), options, considered).front();
  if (std::holds_alternative<Refusal>(offer.verdict)) return;
  const auto& schedules = std::get<std::vector<Schedule>>(offer.verdict);
  std::mt19937 random(schedules.size());
  std::set<std::size_t> ranks;
  while (ranks.size() < std::min(best + others, schedules.size())) {
    const double draw = std::pow(std::uniform_real_distribution()(random), 3) * static_cast<double>(schedules.size());
    ranks.insert(ranks.size() < best ? ranks.size() : static_cast<std::size_t>(draw));
  }
  subject.algorithm = offer.algorithm;
  for (const std::size_t rank : ranks) {
    subject.ranks.push_back(rank);
    subject.schedules.push_back(schedules[rank]);
    const cuda::Program warmed(0, schedules[rank].launches);
  }
}

void measure(const Subject& subject) {
  if (subject.schedules.empty()) return;
  const std::string line = to_string(subject.problem);
  const std::vector<double> times = time_schedules(0, subject.problem, subject.schedules);
  for (std::size_t trial = 0; trial < times.size(); ++trial) {
    const Schedule& schedule = subject.schedules[trial];
    std::cout << line << '\t' << subject.algorithm << '\t' << subject.ranks[trial] << '\t' << schedule.estimate_us
              << '\t' << times[trial] << '\t' << schedule.label << '\n';
  }
  std::cout.flush();
}

void sweep(std::size_t best, std::size_t others, const Options& options) {
  std::vector<Subject> subjects;
  for (std::string line; std::getline(std::cin >> std::ws, line);) subjects.push_back({.problem = parse_problem(line)});
  {
    std::atomic<std::size_t> next = 0;
    std::vector<std::jthread> workers(std::thread::hardware_concurrency());
    for (std::jthread& worker : workers) {
      worker = std::jthread([&] {
        for (std::size_t index = next++; index < subjects.size(); index = next++)
          prepare(subjects[index], best, others, options);
      });
    }
  }
  for (const Subject& subject : subjects) measure(subject);
}

}  // namespace
}  // namespace chanwise

int main(int count, char** arguments) try {
  if (count < 3 || count > 4) throw std::invalid_argument("usage: chanwise_sweep BEST OTHERS [ALGORITHM] < problem-lines");
  chanwise::sweep(std::stoul(arguments[1]), std::stoul(arguments[2]), {.algorithm = count == 4 ? arguments[3] : ""});
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
