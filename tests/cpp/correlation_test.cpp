// Correlation against its reference: in the emulator, on a GPU where there is one, and on each instruction set of the
// CPU. A fixed bug adds a row.
#include <gtest/gtest.h>

#include <array>
#include <random>
#include <string>
#include <tuple>

#include "cpu_test_support.h"
#include "harness.h"

namespace chanwise::testing {
namespace {

// clang-format off
constexpr auto cases = std::to_array<Case>({
    {"general", "product", "input=2x3x7x9 patch=3x4 patch_dilation=2x1 window=2x3 stride=2x1 dilation=1x2 padding=1x2 mean=yes dtype=float16"},
    {"general", "difference", "input=1x37x6x5 patch=3 padding=2x-1 measure=difference layout=last dtype=float64"},
    {"general", "far_apart", "input=1x2x4x5 patch=3x2 patch_dilation=3000000000x1 stride=1x3000000000"},
    {"general", "empty_batch", "input=0x3x4x5 patch=3"},
    {"general", "no_channels", "input=2x0x4x5 patch=3 mean=yes"},

    {"banded", "pwc", "input=2x32x10x20 patch=9 dtype=float16"},
    {"banded", "odd_reach", "input=1x72x9x24 patch=7 mean=yes dtype=bfloat16"},
    {"banded", "flownet", "input=1x16x12x20 patch=21 patch_dilation=2 dtype=float16"},
    {"banded", "cropped", "input=1x21x7x32 patch=3x5 patch_dilation=2x1 padding=1x-4 dtype=float16"},
    {"banded", "wide_patch", "input=1x8x3x40 patch=2x55 dtype=bfloat16"},
    {"banded", "odd_sizes", "input=1x13x7x19 patch=4x6 patch_dilation=1x3 padding=-1x1 dtype=bfloat16"},
    {"banded", "last", "input=1x40x9x18 patch=5 layout=last dtype=float16"},
    {"banded", "window", "input=1x12x11x14 patch=3 window=3x2 dilation=2x1 stride=2x3 patch_dilation=1x2 padding=2 dtype=bfloat16"},
    {"banded", "stereo", "input=1x8x3x70 patch=1x49 dtype=float16"},
    {"banded", "many_channels", "input=1x1100x2x8 patch=1x3 dtype=float16"},
    {"banded_split", "first", "input=1x24x10x20 patch=7 patch_dilation=2"},
    {"banded_split", "last_window", "input=1x20x7x11 patch=3x5 window=3 padding=1 layout=last mean=yes"},
    {"banded_split", "views", "input=2x5x6x8 patch=3 first.strides=0,1,-50,5 second.alignment=4 output.strides=1,-2,6,200,20"},

    {"direct", "product", "input=2x20x10x20 patch=9"},
    {"direct", "difference", "input=1x19x9x22 patch=7x3 patch_dilation=2 padding=3x-2 measure=difference mean=yes dtype=float16"},
    {"direct", "difference_window", "input=1x8x9x10 patch=3 window=3 stride=2 padding=2 measure=difference layout=last dtype=bfloat16"},
    {"direct", "float64", "input=1x18x6x9 patch=13x2 layout=last dtype=float64"},

    {"general", "groups", "input=2x6x5x7 groups=3 patch=2x3 one_sided=yes mean=yes layout=last"},
    {"banded", "groups", "input=2x24x4x24 groups=2 patch=1x20 one_sided=yes layout=last dtype=float16"},
    {"direct", "groups", "input=2x12x6x13 groups=3 patch=2x7 patch_dilation=2x1 one_sided=yes measure=difference"},

    {"streaming", "groups", "input=2x24x5x28 groups=2 patch=1x24 one_sided=yes mean=yes dtype=float16"},
    {"streaming", "centred", "input=1x5x30x20 patch=1x27"},
    {"streaming", "views", "input=2x6x3x8 groups=2 patch=1x10 one_sided=yes first.strides=400,-40,8,1 dtype=bfloat16"},
});
// clang-format on

Problem problem_of(const std::string& line, const std::string& pass) {
  return parse_problem("correlation " + line + " pass=" + pass);
}

using Parameters = std::tuple<Executor, Case, const char*>;

class CorrelationKernels : public TestOnExecutor<Parameters> {};

TEST_P(CorrelationKernels, MatchTheReference) {
  const auto& [executor, row, pass] = GetParam();
  check_schedules(problem_of(row.line, pass), row.algorithm, executor, 2);
}

std::string name_of(const ::testing::TestParamInfo<Parameters>& info) {
  const auto& [executor, row, pass] = info.param;
  return std::string(row.algorithm) + "_" + row.name + "_" + pass;
}

auto all_on(Executor executor) {
  return ::testing::Combine(::testing::Values(executor), ::testing::ValuesIn(cases),
                            ::testing::Values("forward", "backward"));
}

auto singly_on(Executor executor) {
  constexpr Case row{"banded", "even_patch", "input=1x16x6x12 patch=2x4 dtype=float16"};
  return ::testing::Combine(::testing::Values(executor), ::testing::Values(row),
                            ::testing::Values("grad_first", "grad_second", "backward"));
}

INSTANTIATE_TEST_SUITE_P(Emulated, CorrelationKernels, all_on(Executor::emulator), name_of);
INSTANTIATE_TEST_SUITE_P(OnGpu, CorrelationKernels, all_on(Executor::gpu), name_of);
INSTANTIATE_TEST_SUITE_P(EmulatedSingly, CorrelationKernels, singly_on(Executor::emulator), name_of);
INSTANTIATE_TEST_SUITE_P(OnGpuSingly, CorrelationKernels, singly_on(Executor::gpu), name_of);

class CorrelationVectors : public OnEachTarget {};

TEST_P(CorrelationVectors, MatchTheReference) {
  std::vector<std::string> lines{"input=1x5x40x300 patch=3 window=3 stride=1x2 padding=1",
                                 "input=1x3x50x140 patch=5 patch_dilation=3 stride=2"};
  for (const Case& row : cases) {
    if (row.name != std::string_view("far_apart")) lines.emplace_back(row.line);
  }
  for (const std::string& line : lines) {
    for (const char* pass : {"forward", "backward", "grad_second"})
      check_schedules(problem_of(line, pass), GetParam(), Executor::cpu);
  }
}

std::string random_line(std::mt19937& random) {
  const auto pair = [&](const char* key, int least, int most) {
    const auto draw = [&] {
      return std::to_string(least + static_cast<int>(random() % (1 + random() % (most - least + 1))));
    };
    const std::string first = draw();
    return key + first + "x" + draw();
  };
  const auto one_of = [&](std::vector<std::string> words) { return words[random() % words.size()]; };
  std::string line = "input=" + one_of({"1x", "2x"}) + one_of({"1", "8", "19", "48"});
  line += pair("x", 12, 40);
  line += pair(" patch=", 1, 14);
  line += pair(" patch_dilation=", 1, 4);
  line += pair(" window=", 1, 3);
  line += pair(" stride=", 1, 3);
  line += pair(" dilation=", 1, 3);
  line += pair(" padding=", -2, 6);
  line += one_of({"", " layout=last"});
  line += one_of({"", "", " measure=difference"});
  return line + one_of({"", " dtype=float16", " dtype=bfloat16", " dtype=float64"});
}

TEST_P(CorrelationVectors, MatchItOnRandomProblems) {
  std::mt19937 random(1);
  for (int count = 0; count < 60; ++count) {
    check_schedules(problem_of(random_line(random), count % 2 == 0 ? "forward" : "backward"), GetParam(),
                    Executor::cpu);
  }
}

INSTANTIATE_TEST_SUITE_P(Cpu, CorrelationVectors, ::testing::ValuesIn(targets()));

// The emulator would take minutes for these.
class RandomCorrelations : public TestOnExecutor<std::tuple<Executor, int>> {};

TEST_P(RandomCorrelations, MatchTheReference) {
  const auto& [executor, seed] = GetParam();
  std::mt19937 random(seed);
  const Problem problem = problem_of(random_line(random), seed % 2 == 0 ? "forward" : "backward");
  for (const Offer& offer : offers_for(problem, &h100, {.allow_split = true})) {
    if (!std::holds_alternative<Refusal>(offer.verdict))
      check_schedules(problem, std::string(offer.algorithm), executor, 0);
  }
}

INSTANTIATE_TEST_SUITE_P(OnGpu, RandomCorrelations,
                         ::testing::Combine(::testing::Values(Executor::gpu), ::testing::Range(0, 40)));

}  // namespace
}  // namespace chanwise::testing
