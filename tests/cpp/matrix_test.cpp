// The layer norm and the gates against their references: in the emulator, on a GPU where there is one, and on each
// instruction set of the CPU. A fixed bug adds a row.
#include <gtest/gtest.h>

#include <array>
#include <set>
#include <string>
#include <tuple>

#include "cpu_test_support.h"
#include "harness.h"
#include "plan/problem.h"
#include "runtime/sources.h"

namespace chanwise::testing {
namespace {

// clang-format off
constexpr auto cases = std::to_array<Case>({
    {"layer_norm", "convnext", "layer_norm input=3x96x7x9 weight=yes bias=yes dtype=bfloat16 layout=last weight.dtype=float32"},
    {"layer_norm", "several_warps", "layer_norm input=5x1520 weight=yes dtype=float16 output.dtype=float32"},
    {"layer_norm", "channels_first", "layer_norm input=2x44x6x20 weight=yes bias=yes dtype=float16"},
    {"layer_norm", "odd_sizes", "layer_norm input=3x37x5x3 bias=yes epsilon=0.001 dtype=float64"},
    {"layer_norm", "transposing", "layer_norm input=2x24x5x7 weight=yes bias=yes input.strides=1000,-40,8,1 weight.strides=2 layout=last"},
    {"layer_norm", "gradient_turned", "layer_norm input=3x40x6x10 weight=yes bias=yes output.strides=2400,1,400,40 dtype=bfloat16"},
    {"layer_norm", "beyond_registers", "layer_norm input=3x20001 weight=yes bias=yes"},
    {"layer_norm", "empty_batch", "layer_norm input=0x8x3x5 weight=yes bias=yes"},

    {"gate", "gate", "gate input=3x40x9x7 activation=gelu residual=yes dtype=bfloat16 layout=last"},
    {"gate", "excitation", "gate input=3x72x19x7 gate=3x72x1x1 activation=sigmoid dtype=float16 layout=last"},
    {"gate", "excitation_first", "gate input=3x5x23x28 gate=3x5x1x1 activation=hswish"},
    {"gate", "layer_scale", "gate input=9x24x9x9 gate=1x24x1x1 residual=yes dtype=bfloat16 gate.dtype=float32 residual.dtype=float32 layout=last"},
    {"gate", "pixel_gate", "gate input=2x70x5x3 gate=2x1x5x3 activation=relu6 input.strides=1,-2,500,150 dtype=float64"},
    {"gate", "no_pixels", "gate input=2x3x0 gate=2x3x1"},
    {"gate", "odd_halves", "glu input=2x510x3x5 activation=silu gate_first=yes dtype=bfloat16 layout=last"},
    {"gate", "glu", "glu input=3x6x100 dtype=float16"},
});
// clang-format on

using Parameters = std::tuple<Executor, Case, int>;

class MatrixKernels : public TestOnExecutor<Parameters> {};

TEST_P(MatrixKernels, MatchTheReference) {
  const auto& [executor, row, pass] = GetParam();
  check_schedules(all_passes(parse_problem(row.line)).at(pass), row.algorithm, executor,
                  executor == Executor::gpu ? 3 : 0);
}

std::string name_of(const ::testing::TestParamInfo<Parameters>& info) {
  return std::string(std::get<Case>(info.param).name) + (std::get<int>(info.param) == 0 ? "_forward" : "_backward");
}

auto all_on(Executor executor) {
  return ::testing::Combine(::testing::Values(executor), ::testing::ValuesIn(cases), ::testing::Values(0, 1));
}

INSTANTIATE_TEST_SUITE_P(Emulated, MatrixKernels, all_on(Executor::emulator), name_of);
INSTANTIATE_TEST_SUITE_P(OnGpu, MatrixKernels, all_on(Executor::gpu), name_of);

// The emulator has no room for operands that need them.
TEST(MatrixIndices, WideOnesGiveTheSameResults) {
  for (const char* line : {"layer_norm input=3x5x7 grad_weight=yes pass=backward", "glu input=3x6x7",
                           "gate input=3x5x7 gate=1x5x1 pass=backward"}) {
    const Problem problem = parse_problem(line);
    Schedule schedule = choose(problem, &h100, {}).schedule;
    std::ranges::find(schedule.launches.front().kernel.constants, "WIDE_INDICES", &Constant::name)->value = true;
    EXPECT_TRUE(matches_reference(problem, schedule, Data::random, Executor::emulator));
  }
}

// On so small a card, each block of the backward pass takes several tiles.
TEST(MatrixBlocks, SumSeveralTilesWithinAnyWorkspace) {
  Gpu card = h100;
  card.multiprocessors = 1;
  for (const std::size_t limit : {std::size_t{0}, Options{}.workspace_limit}) {
    for (const char* line : {"layer_norm input=3000x8 grad_weight=yes grad_bias=yes pass=backward",
                             "gate input=3000x8 gate=1x8 pass=backward"}) {
      const Schedule schedule = choose(parse_problem(line), &card, {.workspace_limit = limit}).schedule;
      EXPECT_LE(schedule.workspace_bytes, limit);
      EXPECT_TRUE(matches_reference(parse_problem(line), schedule, Data::random, Executor::emulator));
    }
  }
  const Problem in_rounds =
      parse_problem("layer_norm input=9x20001 weight=yes grad_weight=yes grad_bias=yes pass=backward");
  EXPECT_TRUE(matches_reference(in_rounds, choose(in_rounds, &card, {}).schedule, Data::random, Executor::emulator));
}

class MatrixVectors : public OnEachTarget {};

TEST_P(MatrixVectors, MatchTheReference) {
  // These have several tasks, and several parts to their sums.
  std::vector<std::string> lines{"layer_norm input=2x19x40x33 weight=yes bias=yes dtype=bfloat16",
                                 "layer_norm input=2x19x40x33 weight=yes bias=yes layout=last",
                                 "gate input=2x3x50x50 gate=1x3x1x1 activation=silu layout=last",
                                 "gate input=40x3x50 gate=1x3x1 dtype=float16", "glu input=2x4200x3 layout=last"};
  for (const Case& row : cases) lines.emplace_back(row.line);
  for (const std::string& line : lines) {
    const std::string algorithm =
        (line.starts_with("layer_norm") ? "layer_norm" : "gate") + GetParam().substr(GetParam().find('_'));
    for (const Problem& problem : all_passes(parse_problem(line))) check_schedules(problem, algorithm, Executor::cpu);
  }
}

INSTANTIATE_TEST_SUITE_P(Cpu, MatrixVectors, ::testing::ValuesIn(targets()));

TEST(MatrixPlanners, ImagesOfAnySizeShareOneKernelAPass) {
  for (const std::string layer : {"layer_norm weight=yes bias=yes", "gate", "glu"}) {
    std::set<std::string> kernels;
    for (const char* size : {"1x96x7x7", "3x96x33x5", "128x96x56x56", "512x96x1x9"}) {
      for (const Problem& problem : all_passes(parse_problem(layer + " dtype=bfloat16 layout=last input=" + size))) {
        kernels.insert(translation_unit(choose(problem, &h100, {}).schedule.launches.front().kernel));
      }
    }
    EXPECT_EQ(kernels.size(), 2) << layer;
  }
}

}  // namespace
}  // namespace chanwise::testing
