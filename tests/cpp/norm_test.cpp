// Batch norm against its reference: in the emulator, on a GPU where there is one, and on each instruction set of the
// CPU. A fixed bug adds a row.
#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <string>
#include <tuple>

#include "cpu_test_support.h"
#include "harness.h"
#include "ops/norm/problem.h"
#include "plan/problem.h"
#include "runtime/gpu/compiler.h"

namespace chanwise::testing {
namespace {

struct NormCase {
  const char* name;
  const char* line;
};

// Forward passes run backward too.
constexpr auto norm_cases = std::to_array<NormCase>({
    {"last", "input=5x48x19x17 activation=relu6 weight=yes bias=yes running_mean=yes dtype=bfloat16 layout=last"},
    {"last_in_tiles", "input=3x4168x2x3 activation=relu6 weight=yes running_mean=yes dtype=bfloat16 layout=last"},
    {"three_channels", "input=4x3x30x30 weight=yes bias=yes parameter_dtype=float16 dtype=float16 layout=last"},
    {"mean", "input=3x22x26x30 activation=silu mean=yes weight=yes dtype=bfloat16 layout=last"},
    {"small_planes", "input=37x24x7x7 activation=relu residual=yes bias=yes dtype=bfloat16"},
    {"large_planes", "input=2x3x72x68 activation=gelu mean=yes weight=yes running_mean=yes momentum=0.7"},
    {"branch", "input=9x10x4x6 activation=relu weight=yes branch=yes branch_frozen=yes branch_weight=yes"},
    {"frozen_rows", "input=70x5 activation=hswish frozen=yes dtype=float64"},
    {"any_views",
     "input=2x3x5x2x3 residual=yes residual.strides=1,2,6,30,60 output.strides=-300,60,12,3,1 dtype=float64"},
    {"output_turned",
     "input=5x24x6x14 activation=relu mean=yes dtype=bfloat16 layout=last output.strides=2016,84,14,1"},
    {"branches_turned",
     "input=7x40x4x6 activation=relu residual=yes branch=yes branch_weight=yes output.strides=960,1,240,40"},
    {"branch_parameters_differ",
     "input=4x8x3 weight=yes branch=yes branch_bias=yes branch_parameter_dtype=float16 dtype=float16"},
    {"every_other_image", "input=3x6x5x5 layout=last input.strides=400,1,40,8 dtype=float64"},
    {"no_images", "input=0x3x4 mean=yes weight=yes running_mean=yes dtype=float64"},
    {"no_pixels", "input=2x3x0 mean=yes weight=yes running_mean=yes dtype=float64"},
    {"given_moments", "pass=statistics input=4x11 parts=700 weight=yes running_mean=yes"},
    {"given_sums", "pass=sums input=4x11 parts=3 grad_weight=yes"},
});

Problem norm_of(const std::string& line) { return parse_problem("norm " + line); }

class NormKernels : public TestOnExecutor<std::tuple<Executor, NormCase>> {};

TEST_P(NormKernels, MatchTheReference) {
  const auto& [executor, row] = GetParam();
  const bool tries_others = executor == Executor::gpu || row.name == std::string_view("last");
  for (const Problem& problem : all_passes(norm_of(row.line))) {
    check_schedules(problem, "norm", executor, tries_others ? 2 : 0);
  }
}

auto norms_on(Executor executor) {
  return ::testing::Combine(::testing::Values(executor), ::testing::ValuesIn(norm_cases));
}
std::string norm_name(const ::testing::TestParamInfo<NormKernels::ParamType>& info) {
  return std::get<NormCase>(info.param).name;
}

INSTANTIATE_TEST_SUITE_P(Emulated, NormKernels, norms_on(Executor::emulator), norm_name);
INSTANTIATE_TEST_SUITE_P(OnGpu, NormKernels, norms_on(Executor::gpu), norm_name);

class NormVectors : public OnEachTarget {};

TEST_P(NormVectors, MatchTheReference) {
  const std::string algorithm = "norm" + std::string(GetParam()).substr(std::string("vector").size());
  std::vector<std::string> lines{"input=1x2x300x300 mean=yes", "input=3x520x9x9 mean=yes layout=last"};
  for (const NormCase& row : norm_cases) lines.emplace_back(row.line);
  for (const std::string& line : lines) {
    for (const Problem& problem : all_passes(norm_of(line))) check_schedules(problem, algorithm, Executor::cpu);
  }
}

INSTANTIATE_TEST_SUITE_P(Cpu, NormVectors, ::testing::ValuesIn(targets()));

class NormStatistics : public TestOnExecutor<Executor> {};

// In float32, a sum of squares would have no correct digit.
TEST_P(NormStatistics, SurviveALargeMeanAndAnOutlier) {
  const Problem problem = norm_of("pass=statistics input=8x4x32x32 layout=last epsilon=0");
  std::vector<Values> given(norm::roles.size());
  for (int at = 0; at < 8 * 4 * 1024; ++at) given[norm::input_slot].push_back(at == 0 ? 16000 : 16384 + at % 3);
  given[norm::moments_slot].resize(16);
  const Schedule schedule = choose(problem, card_of(GetParam()), {}, std::nullopt).schedule;
  const Values got = results_of(problem, schedule, GetParam(), given)[norm::moments_slot];
  const Values wanted = reference_of(std::get<Norm>(problem), given)[norm::moments_slot];
  for (int at = 0; at < 8; ++at) EXPECT_NEAR(got[at] / wanted[at], 1, at < 4 ? 0x1p-22 : 0x1p-12) << at;
}

INSTANTIATE_TEST_SUITE_P(Emulated, NormStatistics, ::testing::Values(Executor::emulator, Executor::cpu));
INSTANTIATE_TEST_SUITE_P(OnGpu, NormStatistics, ::testing::Values(Executor::gpu));

TEST(KernelBudget, NormsDoNotSpill) {
  for (const char* line : {"input=256x96x56x56 activation=silu mean=yes dtype=bfloat16 layout=last",
                           "input=64x1024x7x7 activation=relu branch=yes dtype=bfloat16"}) {
    for (const Problem& problem : all_passes(norm_of(line))) {
      for (const Launch& launch : choose(problem, &h100, {}, std::nullopt).schedule.launches) {
        EXPECT_EQ(gpu::compile(launch.kernel, h100).spill_bytes, 0) << line << " " << launch.kernel.entry;
      }
    }
  }
}

}  // namespace
}  // namespace chanwise::testing
