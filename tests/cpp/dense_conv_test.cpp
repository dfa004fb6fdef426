// Local-share convolution and the fused weight gradient against their reference: in the emulator, on a GPU where there
// is one, and on each instruction set of the CPU. A fixed bug adds a row.
#include <gtest/gtest.h>

#include <array>
#include <random>
#include <string>
#include <tuple>

#include "cpu_test_support.h"
#include "harness.h"
#include "matrix_core_rows.h"
#include "ops/dense_conv/problem.h"
#include "runtime/gpu/compiler.h"
#include "runtime/gpu/runtime.h"

namespace chanwise::testing {
namespace {

// clang-format off
constexpr auto shared = std::to_array<Case>({
    {"general", "everything", "input=2x6x7x9 outputs=4 filter=3x2 tiles=2x5 groups=2 stride=2x1 padding=1x0:2 mode=convolution dtype=float64"},
    {"general", "empty_batch", "input=0x3x4x4 outputs=2 filter=1 tiles=2"},
    {"general", "no_channels", "input=2x0x4x4 outputs=2 filter=1 tiles=2 dtype=float16"},

    {"gemm_sm90", "last", "input=5x72x6x12 outputs=136 filter=3 tiles=2x3 padding=1 dtype=float16 layout=last"},
    {"gemm_sm90", "strided_groups", "input=3x10x11x8 outputs=6 filter=5x2 tiles=3x2 groups=2 stride=2 padding=2x0 mode=convolution dtype=bfloat16"},
    {"gemm_sm90", "locally_connected", "input=70x264x2x3 outputs=16 filter=3 tiles=2x3 padding=1 dtype=bfloat16 layout=last"},
    {"gemm_sm90_split", "last", "input=3x40x6x8 outputs=72 filter=3x1 tiles=2 padding=1x0 layout=last"},
    {"gemm", "last", "input=9x80x8x6 outputs=72 filter=2x3 tiles=3x1 stride=1x3 padding=1x0:2 dtype=float16 layout=last"},
    {"gemm_split", "views", "input=2x8x6x6 outputs=12 filter=3 tiles=2 input.strides=400,1,-56,8 weight.alignment=4"},
    {"direct", "last", "input=4x72x5x6 outputs=40 filter=2 tiles=2x1 padding=0x3 layout=last"},
    {"direct", "half", "input=3x72x5x6 outputs=80 filter=2x3 tiles=2x1 padding=0x1 dtype=float16 layout=last"},
    {"narrow", "groups_last", "input=5x24x7x9 outputs=48 filter=3x2 tiles=2x5 groups=3 stride=2x1 padding=1x0:2 mode=convolution dtype=float16 layout=last"},
    {"narrow", "first", "input=2x10x40x12 outputs=3 filter=3 tiles=1x2 padding=1"},
});

constexpr auto fused = std::to_array<Case>({
    {"general", "everything", "input=2x3x7x9 outputs=5 filter=3x2 stride=2x1 dilation=1x2 padding=1x0:3 alpha=0.5 beta=-2 previous=yes dtype=float16 scale.dtype=float32"},
    {"general", "empty_batch", "input=0x3x4x4 outputs=2 filter=1 beta=2 dtype=float64"},

    {"gemm_sm90", "resnet", "input=3x64x14x14 outputs=72 filter=3 padding=1 dtype=float16 layout=last"},
    {"gemm_sm90", "pointwise", "input=9x136x7x7 outputs=264 filter=1 beta=1 dtype=bfloat16 layout=last weight.dtype=float32"},
    {"gemm_sm90", "stem", "input=2x3x30x41 outputs=13 filter=7x5 stride=2x3 dilation=1x2 padding=3x1:5 alpha=0.25 beta=2 previous=yes dtype=bfloat16 scale.dtype=float32"},
    {"gemm_sm90", "long", "input=1x8x200x190 outputs=8 filter=1 dtype=float16 layout=last weight.dtype=float32"},
    {"gemm_sm90_split", "strided", "input=2x24x19x17 outputs=40 filter=3 stride=2 padding=1 alpha=2 layout=last"},
    {"gemm", "dilated", "input=2x40x12x13 outputs=16 filter=3 dilation=2 padding=2 dtype=bfloat16 layout=last"},
    {"gemm_split", "first", "input=2x9x9x10 outputs=20 filter=2x3 padding=1 beta=1"},
    {"direct", "views", "input=3x16x9x10 outputs=72 filter=3 layout=last scale.strides=-2 bias.strides=0"},
    {"direct", "half", "input=2x24x9x10 outputs=72 filter=3 padding=1 beta=1 dtype=bfloat16 weight.dtype=float32"},
});
// clang-format on

using Parameters = std::tuple<Executor, Case, const char*>;

// The pass is empty for the fused weight gradient.
Problem problem_of(const std::string& line, const std::string& pass) {
  return parse_problem(pass.empty() ? "fused_wgrad " + line : "local_share " + line + " pass=" + pass);
}

class DenseConvKernels : public TestOnExecutor<Parameters> {};

TEST_P(DenseConvKernels, MatchTheReference) {
  const auto& [executor, row, pass] = GetParam();
  check_schedules(problem_of(row.line, pass), row.algorithm, executor, executor == Executor::gpu ? 3 : 1);
}

std::string name_of(const ::testing::TestParamInfo<Parameters>& info) {
  const auto& [executor, row, pass] = info.param;
  return std::string(row.algorithm) + "_" + row.name + "_" + pass;
}

constexpr std::array passes{"forward", "grad_input", "grad_weight"};

auto shared_on(Executor executor) {
  return ::testing::Combine(::testing::Values(executor), ::testing::ValuesIn(shared), ::testing::ValuesIn(passes));
}

auto fused_on(Executor executor) {
  return ::testing::Combine(::testing::Values(executor), ::testing::ValuesIn(fused), ::testing::Values(""));
}

INSTANTIATE_TEST_SUITE_P(EmulatedShared, DenseConvKernels, shared_on(Executor::emulator), name_of);
INSTANTIATE_TEST_SUITE_P(OnGpuShared, DenseConvKernels, shared_on(Executor::gpu), name_of);
INSTANTIATE_TEST_SUITE_P(EmulatedFused, DenseConvKernels, fused_on(Executor::emulator), name_of);
INSTANTIATE_TEST_SUITE_P(OnGpuFused, DenseConvKernels, fused_on(Executor::gpu), name_of);

INSTANTIATE_TEST_SUITE_P(EmulatedWave64Shared, DenseConvKernels,
                         ::testing::Combine(::testing::Values(Executor::amd_wave64),
                                            ::testing::ValuesIn(matrix_core_rows(shared, "gemm", 2)),
                                            ::testing::ValuesIn(passes)),
                         name_of);
INSTANTIATE_TEST_SUITE_P(EmulatedWave64Fused, DenseConvKernels,
                         ::testing::Combine(::testing::Values(Executor::amd_wave64),
                                            ::testing::ValuesIn(matrix_core_rows(fused, "gemm", 1)),
                                            ::testing::Values("")),
                         name_of);

// Every fourth seed gives a fused weight gradient, and the others the passes of a local-share convolution.
Problem random_problem(int seed) {
  std::mt19937 random(seed);
  const bool is_fused = seed % 4 == 3;
  const auto draw = [&](int least, int most) {
    return least + static_cast<int>(random() % (1 + random() % (most - least + 1)));
  };
  const auto one_of = [&](std::vector<std::string> words) { return words[random() % words.size()]; };
  std::string sides, filter, tiles, stride, padding, dilation;
  for (const char* separator : {"", "x"}) {
    const int taps = draw(1, 7), count = is_fused ? 1 : draw(1, 4), step = draw(1, 3),
              spread = is_fused ? draw(1, 3) : 1;
    const int padded = (count * draw(1, 24 / count) - 1) * step + (taps - 1) * spread + 1 + draw(0, step - 1);
    const int before = std::min(draw(0, 6), (padded - 1) / 2), after = std::min(draw(0, 6), (padded - 1) / 2);
    sides += "x" + std::to_string(padded - before - after);
    filter += separator + std::to_string(taps);
    tiles += separator + std::to_string(count);
    stride += separator + std::to_string(step);
    dilation += separator + std::to_string(spread);
    padding += separator + std::to_string(before) + ":" + std::to_string(after);
  }
  std::string line = "input=" + one_of({"1x", "3x", "20x"});
  line += one_of({"2", "16", "70", "144"}) + sides + " filter=" + filter + " stride=" + stride + " padding=" + padding;
  line += " outputs=" + one_of({"6", "64", "144"});
  line += one_of({"", " layout=last"});
  line += one_of({"", " dtype=float16", " dtype=bfloat16"});
  if (is_fused) return problem_of(line + " dilation=" + dilation + one_of({"", " alpha=2 beta=0.5"}), "");
  line += one_of({"", " groups=2"});
  return problem_of(line + " tiles=" + tiles + one_of({"", " mode=convolution"}), passes[seed % 4]);
}

class DenseConvVectors : public OnEachTarget {};

TEST_P(DenseConvVectors, MatchTheReference) {
  for (const Case& row : shared) {
    for (const char* pass : passes) check_schedules(problem_of(row.line, pass), GetParam(), Executor::cpu);
  }
  for (const Case& row : fused) check_schedules(problem_of(row.line, ""), GetParam(), Executor::cpu);
  for (int seed = 0; seed < 32; ++seed) check_schedules(random_problem(seed), GetParam(), Executor::cpu);
}

INSTANTIATE_TEST_SUITE_P(Cpu, DenseConvVectors, ::testing::ValuesIn(targets()));

// The emulator would take minutes for more of these.
class RandomDenseConv : public TestOnExecutor<std::tuple<Executor, int>> {};

TEST_P(RandomDenseConv, MatchesTheReference) {
  const auto& [executor, seed] = GetParam();
  const Problem problem = random_problem(seed);
  EXPECT_EQ(parse_problem(to_string(problem)), problem);
  for (const Offer& offer : offers_for(problem, &h100, {.allow_split = true})) {
    if (std::holds_alternative<Refusal>(offer.verdict)) continue;
    check_schedules(problem, std::string(offer.algorithm), executor, 0);
    if (executor == Executor::emulator) break;
  }
}

INSTANTIATE_TEST_SUITE_P(Emulated, RandomDenseConv,
                         ::testing::Combine(::testing::Values(Executor::emulator), ::testing::Range(0, 4)));
INSTANTIATE_TEST_SUITE_P(OnGpu, RandomDenseConv,
                         ::testing::Combine(::testing::Values(Executor::gpu), ::testing::Range(0, 40)));

TEST(DenseConv, WorkspaceKeepsToItsLimits) {
  // Packed all at once, it would take 8/3 of the operands.
  const Problem problem = problem_of("input=64x3x224x224 outputs=3 filter=3 padding=1 dtype=float16", "");
  const Choice in_pieces = choose(problem, &h100, {}, std::nullopt);
  EXPECT_EQ(in_pieces.algorithm, "gemm_sm90");
  EXPECT_LE(in_pieces.schedule.workspace_bytes, 2 * sizeof(u16) * 64 * 3 * 224 * 224 + workspace_allowance);
  EXPECT_EQ(choose(problem, &h100, {.workspace_limit = 0}, std::nullopt).algorithm, "general");
  const Problem packed = problem_of("input=64x64x56x56 outputs=64 filter=3 padding=1 dtype=float16 layout=last", "");
  const Choice choice = choose(packed, &h100, {.workspace_limit = 0}, std::nullopt);
  EXPECT_EQ(choice.schedule.workspace_bytes, 0);
  EXPECT_EQ(choice.algorithm, "gemm_sm90");
}

class DenseConvInPieces : public TestOnExecutor<std::tuple<Executor, const char*>> {};

TEST_P(DenseConvInPieces, MatchesTheReference) {
  const auto& [executor, pass] = GetParam();
  const std::string line = "input=6x3x41x39 outputs=5 filter=2 dtype=float16";
  const Problem problem = problem_of(line + (*pass == 0 ? " beta=2" : ""), pass);
  EXPECT_NE(check_schedules(problem, "gemm", executor, 1, 260'000).label.find("pieces="), std::string::npos);
}

constexpr std::array all_passes{"forward", "grad_input", "grad_weight", ""};
INSTANTIATE_TEST_SUITE_P(Emulated, DenseConvInPieces,
                         ::testing::Combine(::testing::Values(Executor::emulator), ::testing::ValuesIn(all_passes)));
INSTANTIATE_TEST_SUITE_P(OnGpu, DenseConvInPieces,
                         ::testing::Combine(::testing::Values(Executor::gpu), ::testing::ValuesIn(all_passes)));

TEST(DenseConv, AHugeStrideIsNoMatrixProduct) {
  const Problem problem =
      problem_of("input=1x4096x1x1 outputs=4096 groups=4096 filter=1 stride=67108864 dtype=float16", "grad_input");
  EXPECT_EQ(choose(problem, &h100, {}, std::nullopt).algorithm, "narrow");
}

// The Python tests compare the CPU's steps with PyTorch's batch norm.
TEST(KernelBudget, MatrixProductsNeitherSpillNorWaitForEachOther) {
  for (const Problem& problem : {
           problem_of("input=128x128x28x28 outputs=128 filter=3 padding=1 dtype=float16 layout=last", ""),
           problem_of("input=128x64x56x56 outputs=256 filter=1 layout=last", ""),
           problem_of("input=64x256x48x48 outputs=256 filter=5 tiles=3 padding=2 dtype=bfloat16 layout=last",
                      "grad_input"),
       }) {
    const Schedule schedule = choose(problem, &h100, {.allow_split = true}, std::nullopt).schedule;
    const auto compiled = gpu::compile(schedule.launches.front().kernel, h100);
    EXPECT_EQ(compiled.spill_bytes, 0) << to_string(problem);
    EXPECT_FALSE(compiled.serialises) << to_string(problem);
  }
}

}  // namespace
}  // namespace chanwise::testing
