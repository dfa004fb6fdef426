// Random problems against the reference, on every algorithm that takes them. --gtest_random_seed=N draws others. A
// failure's line becomes a row of its operator's table.
#include <gtest/gtest.h>

#include <set>
#include <string>

#include "cpu_test_support.h"
#include "harness.h"
#include "plan/random_problem.h"

namespace chanwise::testing {
namespace {

// Each is of another family.
Problem drawn(int index) {
  const auto seed = static_cast<std::uint64_t>(GTEST_FLAG_GET(random_seed));
  return random_problem((seed << 32) + index * (random_family_size + 1));
}

void check_every_algorithm(const Problem& problem, Executor executor) {
  ASSERT_EQ(to_string(parse_problem(to_string(problem))), to_string(problem));
  int accepting = 0;
  for (const auto& [algorithm, verdict] : offers_for(problem, card_of(executor), {.allow_split = true})) {
    const auto* schedules = std::get_if<std::vector<Schedule>>(&verdict);
    if (schedules == nullptr) continue;
    ++accepting;
    for (const Data data : {Data::integers, Data::random, Data::non_finite}) {
      EXPECT_TRUE(matches_reference(problem, schedules->front(), data, executor, precision_of(algorithm))) << algorithm;
    }
  }
  EXPECT_GT(accepting, 0) << to_string(problem);
}

TEST(RandomProblems, ReachEveryAlgorithmOfEveryOperator) {
  std::set<std::pair<std::size_t, std::string_view>> offered;
  std::set<std::pair<std::size_t, std::string_view>> accepting;
  for (int index = 0; index < (accepting == offered ? 1000 : 10000); ++index) {
    const Problem problem = drawn(index);
    for (const auto& [algorithm, verdict] : offers_for(problem, &h100, {.allow_split = true})) {
      offered.emplace(problem.index(), algorithm);
      if (!std::holds_alternative<Refusal>(verdict)) accepting.emplace(problem.index(), algorithm);
    }
  }
  EXPECT_EQ(accepting, offered);
  EXPECT_EQ(accepting.rbegin()->first, std::variant_size_v<Problem> - 1);
}

TEST(Cpu, RandomProblemsMatchTheReference) {
  const PoolOf pool(3);
  for (int index = 0; index < 150; ++index) check_every_algorithm(drawn(index), Executor::cpu);
}

class RandomKernels : public TestOnExecutor<std::tuple<Executor, int>> {};

TEST_P(RandomKernels, MatchTheReference) {
  const auto [executor, index] = GetParam();
  check_every_algorithm(drawn(index), executor);
}

auto some_on(Executor executor) { return ::testing::Combine(::testing::Values(executor), ::testing::Range(0, 12)); }

INSTANTIATE_TEST_SUITE_P(Emulated, RandomKernels, some_on(Executor::emulator));
INSTANTIATE_TEST_SUITE_P(OnGpu, RandomKernels, some_on(Executor::gpu));

}  // namespace
}  // namespace chanwise::testing
