// Runs a schedule in the emulator, on a GPU or on the CPU, and has the library's checker judge it.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>
#include <functional>
#include <iterator>
#include <random>
#include <string>
#include <tuple>
#include <vector>

#include "chanwise/plan.h"
#include "emulator/card.h"
#include "ops/algorithm.h"
#include "plan/checker.h"
#include "plan/choice.h"
#include "runtime/gpu/runtime.h"

namespace chanwise::testing {

/// The last two are the emulator too.
enum class Executor : std::uint8_t { emulator, gpu, cpu, amd_wave32, amd_wave64 };

bool is_present(Executor executor);

/// Its parameter is an executor, or a tuple with one. It is skipped if this machine lacks that.
template <class Parameters>
class TestOnExecutor : public ::testing::TestWithParam<Parameters> {
 protected:
  void SetUp() override {
    if (!is_present(std::get<Executor>(std::tuple(this->GetParam())))) GTEST_SKIP() << "needs a GPU";
  }
};

/// The card to plan for, or null for the CPU.
const Gpu* card_of(Executor executor);

Depthwise parse_depthwise(const std::string& line);

/// A row of an operator's table.
struct Case {
  const char* algorithm;
  const char* name;
  const char* line;
};

/// Values that the view holds exactly, with the repeats of a broadcast. Only an `activation` gets non-finite ones.
Values make_values(const View& view, Data data, bool activation, std::mt19937& random);

/// What the schedule leaves in each operand.
std::vector<Values> results_of(const Problem& problem, const Schedule& schedule, Executor executor,
                               const std::vector<Values>& given);

struct Leeway {
  double magnitude = 0;  // a share of which a result may be off by
  bool may_be_nan = false;
};

/// Whether the schedule turns the operands `given` into those `wanted`, within `leeway(slot, i)` at element i of a
/// written slot. Memory between and around the operands' elements holds NaN, and must be left alone.
::testing::AssertionResult turns_into(const Problem& problem, const Schedule& schedule, Executor executor,
                                      const std::vector<Values>& given, const std::vector<Values>& wanted,
                                      const std::function<Leeway(std::size_t, std::size_t)>& leeway,
                                      Precision precision = Precision::standard);

::testing::AssertionResult matches_reference(const Problem& problem, const Schedule& schedule, Data data,
                                             Executor executor, Precision precision = Precision::standard);

/// The algorithm's best schedule meets every kind of data. A few others, drawn from all that its planner lists, meet
/// exact data, so that tilings which win only on larger problems are covered too. Returns the best.
template <class Operator>
Schedule check_schedules(const Operator& problem, const std::string& algorithm, Executor executor, int others = 3,
                         std::size_t workspace_limit = Options{}.workspace_limit) {
  const Gpu* gpu = card_of(executor);
  const Offer offer =
      offers_for(problem, gpu, {.algorithm = algorithm, .workspace_limit = workspace_limit}, SIZE_MAX).front();
  const auto* schedules = std::get_if<std::vector<Schedule>>(&offer.verdict);
  if (schedules == nullptr) {
    ADD_FAILURE() << algorithm << " refuses " << to_string(problem);
    return {};
  }
  for (const Data data : {Data::integers, Data::random, Data::non_finite}) {
    EXPECT_TRUE(matches_reference(problem, schedules->front(), data, executor, precision_of(algorithm)));
  }
  std::vector<Schedule> drawn;
  std::mt19937 random(std::hash<std::string>{}(to_string(problem)) + GTEST_FLAG_GET(random_seed));
  std::sample(schedules->begin() + 1, schedules->end(), std::back_inserter(drawn), others, random);
  for (const Schedule& schedule : drawn) EXPECT_TRUE(matches_reference(problem, schedule, Data::integers, executor));
  return schedules->front();
}

}  // namespace chanwise::testing
