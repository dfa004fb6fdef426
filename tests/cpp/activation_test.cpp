// Every row of the table of activations against the reference, on each kind of processor.
#include "core/activation.h"

#include <gtest/gtest.h>

#include <string>
#include <tuple>
#include <vector>

#include "cpu_test_support.h"
#include "harness.h"
#include "runtime/gpu/compiler.h"

namespace chanwise::testing {
namespace {

// With one tap, the small integers meet every corner exactly, and random data comes close to none by a rounding.
std::vector<Depthwise> problems_with(std::string_view activation) {
  std::vector<Depthwise> problems;
  for (const char* words : {"", " derivative=yes", " dtype=float64", " dtype=float64 derivative=yes"}) {
    problems.push_back(parse_depthwise("input=1x16x90 filter=1 alpha=2 activation=" + std::string(activation) + words));
  }
  return problems;
}

class Activations : public TestOnExecutor<std::tuple<Executor, std::string_view>> {};

TEST_P(Activations, MatchTheReference) {
  const auto [executor, activation] = GetParam();
  for (const Depthwise& problem : problems_with(activation)) {
    const Schedule schedule = choose(problem, card_of(executor), {.algorithm = "general"}).schedule;
    for (const Data data : {Data::integers, Data::random, Data::non_finite}) {
      EXPECT_TRUE(matches_reference(problem, schedule, data, executor));
    }
  }
}

auto all_on(Executor executor) {
  return ::testing::Combine(::testing::Values(executor), ::testing::ValuesIn(activation_names));
}

std::string name_of(const ::testing::TestParamInfo<Activations::ParamType>& info) {
  return std::string(std::get<std::string_view>(info.param));
}

INSTANTIATE_TEST_SUITE_P(Emulated, Activations, all_on(Executor::emulator), name_of);
INSTANTIATE_TEST_SUITE_P(OnGpu, Activations, all_on(Executor::gpu), name_of);

class ActivationVectors : public OnEachTarget {};

TEST_P(ActivationVectors, MatchTheReference) {
  for (const std::string_view activation : activation_names) {
    for (const Depthwise& problem : problems_with(activation)) {
      for (const Data data : {Data::integers, Data::random, Data::non_finite}) {
        EXPECT_TRUE(matches_reference(problem, schedule_of(problem), data, Executor::cpu));
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Cpu, ActivationVectors, ::testing::ValuesIn(targets()),
                         [](const auto& info) { return info.param; });

// Only GELU calls a function of the compiler's own library.
TEST(Compiler, TakesGeluInBothPrecisions) {
  for (const Depthwise& problem : problems_with("gelu")) {
    const Schedule schedule = choose(problem, &h100, {.algorithm = "general"}).schedule;
    EXPECT_GT(gpu::compile(schedule.launches.front().kernel, h100).registers, 0);
  }
}

}  // namespace
}  // namespace chanwise::testing
