// Times many schedules of each problem on the GPU, to show how well the cost model ranks them.
//
//   chanwise_sweep BEST OTHERS < problem-lines > table.tsv
//
// For each line it takes the BEST schedules of lowest estimate, and OTHERS drawn from the rest, favouring low ones.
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

#include "core/float16.h"
#include "ops/depthwise/problem.h"
#include "plan/choice.h"
#include "runtime/cuda/runtime.h"
#include "runtime/cuda/tools.h"

namespace chanwise {
namespace {

struct Trial {
  std::size_t rank;
  Schedule schedule;
};

struct Subject {
  Problem problem;
  std::string algorithm;
  std::vector<Trial> trials;
};

// Chooses the trials and compiles their kernels.
void prepare(Subject& subject, std::size_t best, std::size_t others) {
  constexpr std::size_t considered = 20000;
  const Offer offer = offers_for(subject.problem, &cuda::describe(0), {.allow_split = true}, considered).front();
  const auto& schedules = std::get<std::vector<Schedule>>(offer.verdict);
  std::mt19937 random(schedules.size());
  std::set<std::size_t> ranks;
  while (ranks.size() < std::min(best + others, schedules.size())) {
    const double draw = std::pow(std::uniform_real_distribution()(random), 3) * static_cast<double>(schedules.size());
    ranks.insert(ranks.size() < best ? ranks.size() : static_cast<std::size_t>(draw));
  }
  subject.algorithm = offer.algorithm;
  for (const std::size_t rank : ranks) {
    subject.trials.push_back({.rank = rank, .schedule = schedules[rank]});
    const cuda::Program warmed(0, schedules[rank].launches);
  }
}

// Random 16-bit numbers, from which successive calls take fresh operands so that they do not find them in the cache.
class Arena {
 public:
  Arena() : memory_(0, bytes) {
    std::vector<std::uint16_t> values(bytes / 2);
    std::mt19937 random(1);
    constexpr int period = 1000003;
    const auto pattern = values.begin() + period;
    std::generate(values.begin(), pattern,
                  [&] { return Float16Format::encode(std::normal_distribution()(random) / 2); });
    for (auto value = pattern; value != values.end(); ++value) *value = *(value - period);
    memory_.upload(values.data());
  }

  void* take(const View& view) {
    const std::size_t size = ((extent_of(view).highest + 1) * size_of(view.dtype) + 511) / 512 * 512;
    if (used_ + size > bytes) used_ = 0;
    used_ += size;
    return static_cast<std::byte*>(memory_.data()) + used_ - size;
  }

 private:
  static constexpr std::size_t bytes = std::size_t{1} << 30;
  cuda::Memory memory_;
  std::size_t used_ = 0;
};

void measure(const Subject& subject, Arena& read, Arena& written) {
  const auto roles = std::visit([](const auto& operation) { return operands_of(operation); }, subject.problem);
  const std::string line = to_string(subject.problem);
  const cuda::Memory workspace(0, std::size_t{16} << 20);
  for (const auto& [rank, schedule] : subject.trials) {
    const cuda::Program program(0, schedule.launches);
    const int calls = std::clamp(static_cast<int>(250 / subject.trials.front().schedule.estimate_us), 1, 8);
    const double time = cuda::time_us(0, calls, [&](int /*call*/, void* stream) {
      Operands operands{};
      std::ranges::transform(roles, operands.begin(),
                             [&](const Operand& role) { return (role.written ? written : read).take(*role.view); });
      program.run(operands, workspace.data(), stream);
    });
    std::cout << line << '\t' << subject.algorithm << '\t' << rank << '\t' << schedule.estimate_us << '\t' << time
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
  Arena read;
  Arena written;
  for (const Subject& subject : subjects) measure(subject, read, written);
}

}  // namespace
}  // namespace chanwise

int main(int count, char** arguments) try {
  if (count != 3) throw std::invalid_argument("usage: chanwise_sweep BEST OTHERS < problem-lines");
  chanwise::sweep(std::stoul(arguments[1]), std::stoul(arguments[2]));
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
