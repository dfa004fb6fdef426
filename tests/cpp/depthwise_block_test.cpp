// Depthwise blocks against the reference: in the emulator, on a GPU where there is one, and on the CPU. A fixed bug
// adds a row.
#include <gtest/gtest.h>

#include <array>
#include <set>
#include <string>
#include <tuple>

#include "harness.h"
#include "ops/depthwise/block/problem.h"
#include "plan/problem.h"
#include "runtime/gpu/compiler.h"

namespace chanwise::testing {
namespace {

struct BlockCase {
  const char* name;
  const char* line;
  const char* stages;  // how the label of the schedule under test starts
};

// The bounds are tight in float32, and in 16 bits only where the norm after is frozen.
// clang-format off
constexpr auto block_cases = std::to_array<BlockCase>({
    {"forward_last", "input=3x12x13x10 filter=3x3 padding=1 before=relu6 before_weight=yes before_bias=yes before_running_mean=yes after=silu after_bias=yes after_running_mean=yes convolved=yes mean=yes layout=last", "prologue sums"},
    {"forward_first", "input=2x3x19x24 filter=5x5 padding=2 stride=2 bias=yes before=sigmoid after=relu dtype=float16", "prologue sums"},
    {"forward_frozen", "input=2x8x9x11 filter=3x3 padding=2:0x1 before=relu before_frozen=yes before_bias=yes after=hswish after_frozen=yes after_weight=yes layout=last", "prologue normalizes"},
    {"banded_forward", "input=9x3x19x23 filter=13x13 padding=6 before=relu before_weight=yes before_bias=yes after=relu after_running_mean=yes convolved=yes dtype=float16", "prologue sums pipeline"},
    {"banded_frozen", "input=2x16x12x13 filter=15x15 padding=7 bias=yes before=silu before_frozen=yes before_bias=yes after=relu6 after_frozen=yes after_weight=yes dtype=bfloat16 layout=last", "prologue normalizes pipeline"},
    {"banded_backward", "pass=backward input=9x8x19x14 filter=15x15 padding=7 before=relu before_weight=yes before_bias=yes dtype=float16 layout=last", "prologue sums pipeline"},
    {"joint_last", "pass=backward input=3x12x13x10 filter=3x3 padding=1 before=relu6 before_weight=yes after=silu after_weight=yes after_bias=yes mean=yes layout=last", "norm_gradient prologue sums"},
    {"joint_wide", "pass=backward input=2x12x9x17 filter=3x3 padding=1 after=gelu after_frozen=yes dtype=float16 layout=last", "norm_gradient march channels=2 columns=7"},
    {"joint_stride_2", "pass=backward input=2x24x14x17 filter=3x3 padding=1 stride=2 bias=yes before=relu6 before_bias=yes before_weight=yes after=relu6 after_frozen=yes dtype=bfloat16 layout=last", "norm_gradient prologue sums"},
    {"volume", "input=2x3x4x5x8 filter=3x2x2 padding=2x1x1 before=sigmoid after=identity", "prologue sums"},
    {"split_last", "pass=backward input=2x6x18x20 filter=5x5 padding=2 bias=yes before=silu before_weight=yes after=relu mean=yes layout=last", "norm_gradient prologue sums"},
    {"banded_weight_last", "pass=backward input=3x16x18x20 filter=13x13 padding=6 bias=yes before=relu before_frozen=yes after=relu after_frozen=yes dtype=float16 layout=last", "norm_gradient prologue"},
    {"banded_weight_first", "pass=backward input=17x2x15x13 filter=13x13 padding=6 before=silu before_frozen=yes after=identity after_weight=yes dtype=bfloat16", "norm_gradient prologue"},
    {"gradient_of_other_layout", "pass=backward input=2x4x9x8 filter=3x3 padding=1 before=hardtanh after=identity layout=last output.strides=0,1,0,4", "prologue sums"},
    {"input_of_other_layout", "pass=backward input=2x4x37 filter=4 padding=3:0 dilation=2 before=gelu after=relu input.strides=400,80,-2 dtype=float64", "norm_gradient prologue"},
    {"gate_first", "input=2x6x19x24 filter=3x3 padding=1 bias=yes gate=gelu gate_first=yes", "gate march"},
    {"gate_last", "input=2x12x9x11 filter=3x3 padding=1 bias=yes gate=silu dtype=bfloat16 layout=last", "gate march"},
    {"gate_volume", "input=2x6x4x7x6 filter=2x2x3 padding=1x0x1 stride=2 gate=identity layout=last", "gate march"},
    {"joint_gate_first", "pass=backward input=2x6x19x24 filter=3x3 padding=1 bias=yes gate_bias=yes gate=gelu gate_first=yes", "gate"},
    {"joint_gate_last", "pass=backward input=3x14x10x13 filter=3x3 padding=1:0x2:0 bias=yes gate=identity dtype=float16 layout=last", "gate"},
    {"joint_gate_signal", "pass=backward input=2x8x70 filter=4 padding=3:0 gate_bias=yes gate=sigmoid layout=last", "gate"},
    {"overlap_forward", "input=3x6x200 filter=31 padding=15 bias=yes gate_before=sigmoid after=silu after_running_mean=yes convolved=yes", "gate_before sums overlap"},
    {"overlap_frozen", "input=5x2x131 filter=9 padding=8:0 gate_before=gelu gate_before_first=yes after=relu after_frozen=yes after_bias=yes dtype=float16", "gate_before normalizes overlap"},
    {"overlap_backward", "pass=backward input=3x6x200 filter=31 padding=15 bias=yes gate_before=sigmoid after=silu after_weight=yes", "norm_gradient gate_before overlap"},
    {"overlap_without_norm", "pass=backward input=9x4x34 filter=7 padding=6:2 gate_before=identity dtype=bfloat16", "gate_before overlap"},
    {"overlap_without_gate", "pass=backward input=4x3x77 filter=32 padding=3:5 bias=yes after=relu after_frozen=yes", "norm_gradient overlap"},
    {"two_gates", "pass=backward input=2x12x9x8 filter=3x3 padding=1 gate_before=silu gate=sigmoid layout=last", "gate march"},
    {"norm_beside_gate", "pass=backward input=2x4x9x8 filter=3x3 padding=1 stride=2 before=silu gate_bias=yes gate=silu", "prologue sums"},
});
// clang-format on

Problem block_of(const std::string& line) { return parse_problem("depthwise_block " + line); }

std::vector<Schedule> fused_schedules(const Problem& problem, Executor executor, std::string_view stages) {
  auto schedules = std::get<std::vector<Schedule>>(
      offers_for(problem, card_of(executor), {.algorithm = "block_fused"}, SIZE_MAX).front().verdict);
  std::erase_if(schedules, [&](const Schedule& schedule) { return !schedule.label.starts_with(stages); });
  return schedules;
}

class BlockKernels : public TestOnExecutor<std::tuple<Executor, BlockCase>> {};

TEST_P(BlockKernels, MatchTheReference) {
  const auto& [executor, row] = GetParam();
  const Problem problem = block_of(row.line);
  const std::vector<Schedule> schedules = fused_schedules(problem, executor, row.stages);
  // A label with a plus is of two kernels.
  const bool is_joint = std::string_view(row.name).starts_with("joint");
  const auto best = std::ranges::find_if(
      schedules, [&](const Schedule& one) { return !is_joint || one.label.find('+') == std::string::npos; });
  ASSERT_NE(best, schedules.end());
  if (std::string_view(row.name).starts_with("banded_weight")) {
    EXPECT_NE(best->label.find("+ band"), std::string::npos);
  }
  for (const Data data : {Data::integers, Data::random, Data::non_finite})
    EXPECT_TRUE(matches_reference(problem, *best, data, executor));
  if (executor != Executor::gpu) return;
  check_schedules(problem, "block_fused", executor);
  check_schedules(problem, "block_separate", executor);
}

auto blocks_on(Executor executor) {
  return ::testing::Combine(::testing::Values(executor), ::testing::ValuesIn(block_cases));
}
std::string block_name(const ::testing::TestParamInfo<BlockKernels::ParamType>& info) {
  return std::get<BlockCase>(info.param).name;
}

INSTANTIATE_TEST_SUITE_P(Emulated, BlockKernels, blocks_on(Executor::emulator), block_name);
INSTANTIATE_TEST_SUITE_P(OnGpu, BlockKernels, blocks_on(Executor::gpu), block_name);

TEST(CpuBlocks, MatchTheReference) {
  for (const BlockCase& row : block_cases) check_schedules(block_of(row.line), "block_separate", Executor::cpu);
}

// Each has a last slab that is narrower than the others.
TEST(CpuBlocks, MatchTheReferenceInSlabs) {
  for (const char* line : {
           "input=8x5x71x69 filter=2x1 stride=2 bias=yes before=relu6 before_weight=yes before_running_mean=yes "
           "after=silu after_bias=yes after_running_mean=yes convolved=yes mean=yes",
           "pass=backward input=1x35x2051 filter=3 padding=1 bias=yes before=silu before_weight=yes before_bias=yes "
           "after=sigmoid after_weight=yes mean=yes dtype=float64",
       }) {
    const Problem problem = block_of(line);
    const Schedule schedule = choose(problem, nullptr, {}, std::nullopt).schedule;
    EXPECT_TRUE(schedule.label.starts_with("slabs")) << schedule.label;
    EXPECT_TRUE(matches_reference(problem, schedule, Data::random, Executor::cpu)) << line;
  }
}

class BlockStatistics : public TestOnExecutor<Executor> {};

// In float32, a sum of squares would have no correct digit.
TEST_P(BlockStatistics, SurviveALargeMean) {
  const Problem problem = block_of("input=4x4x30x30 filter=1x1 bias=yes after=identity after_epsilon=0 layout=last");
  std::vector<Values> given = made_up(problem, Data::integers);
  given[block::weight_slot] = {1, 1, 1, 1};
  given[block::bias_slot] = {0, 0x1p10, 0x1p16, -0x1p20};
  const Schedule schedule = fused_schedules(problem, GetParam(), "sums").front();
  const Values got = results_of(problem, schedule, GetParam(), given)[block::after.moments];
  const Values wanted = reference_of(std::get<DepthwiseBlock>(problem), given)[block::after.moments];
  for (int channel = 0; channel < 4; ++channel) {
    // The merged means are themselves rounded to float32, with steps of up to an eighth here.
    const double step = 0x1p-23 * (std::abs(given[block::bias_slot][channel]) + 4);
    EXPECT_NEAR(got[channel], wanted[channel], 4 * step);
    EXPECT_NEAR(got[4 + channel] / wanted[4 + channel], 1, 0x1p-20 + step / 16);
  }
}

INSTANTIATE_TEST_SUITE_P(Emulated, BlockStatistics, ::testing::Values(Executor::emulator));
INSTANTIATE_TEST_SUITE_P(OnGpu, BlockStatistics, ::testing::Values(Executor::gpu));

TEST(KernelBudget, CommonBlocksAreFusedAndDoNotSpill) {
  for (const std::string line : {
           "input=128x144x56x56 filter=3x3 padding=1 before=relu6 after=relu6 convolved=yes layout=last",
           "input=256x672x14x14 filter=5x5 padding=2 before=silu after=silu mean=yes convolved=yes layout=last",
           "input=32x256x80x80 filter=3x3 padding=1 after=silu convolved=yes layout=last",
           "input=8x510x128x128 filter=3x3 padding=1 bias=yes gate=gelu",
           "input=8x11200x32x32 filter=3x3 padding=1 bias=yes gate=silu layout=last",
           "input=48x2048x750 filter=9 padding=4 gate_before=sigmoid after=silu convolved=yes",
       }) {
    for (const Problem& problem : all_passes(block_of(line + " dtype=bfloat16"))) {
      const Choice choice = choose(problem, &h100, {}, std::nullopt);
      EXPECT_EQ(choice.algorithm, "block_fused") << to_string(problem);
      for (const Launch& launch : choice.schedule.launches) {
        if (!launch.kernel.entry.starts_with("direct") && !launch.kernel.entry.starts_with("overlap")) continue;
        EXPECT_EQ(gpu::compile(launch.kernel, h100).spill_bytes, 0) << line << " " << choice.schedule.label;
      }
    }
  }
}

}  // namespace
}  // namespace chanwise::testing
