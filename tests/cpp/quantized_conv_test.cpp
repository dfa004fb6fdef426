// The quantised convolution against its reference: in the emulator, on a GPU where there is one, and on each
// instruction set of the CPU. Rows with an int32 output must match exactly on all data. A fixed bug adds a row.
#include <gtest/gtest.h>

#include <array>
#include <string>
#include <tuple>

#include "cpu_test_support.h"
#include "harness.h"
#include "matrix_core_rows.h"
#include "plan/random_problem.h"
#include "runtime/gpu/compiler.h"

namespace chanwise::testing {
namespace {

// clang-format off
constexpr auto layers = std::to_array<Case>({
    {"gemm_sm90", "sums", "input=2x144x6x7 outputs=136 filter=3 padding=1 padding_values=yes output.dtype=int32 dtype=int8 layout=last"},
    {"gemm_sm90", "expansion", "input=3x24x7x9 outputs=144 filter=1 affine=yes rounded_affine=yes activation=silu output_affine=yes dtype=int8 layout=last"},
    {"gemm_sm90", "from_floats", "input=2x3x15x18 outputs=32 filter=3 stride=2 padding=1 affine=yes activation=relu6 output_affine=yes output.dtype=int8 dtype=float16 layout=last"},
    {"gemm_sm90_split", "projection", "input=2x72x5x7 outputs=24 filter=1 affine=yes residual=yes layout=last"},
    {"gemm", "sums", "input=2x10x9x8 outputs=6 filter=3x2 groups=2 stride=2x1 dilation=1x2 padding=2:1x2 padding_mode=reflect output.dtype=int32 dtype=int8"},
    {"gemm", "projection", "input=2x200x9x8 outputs=40 filter=1 groups=2 affine=yes residual=yes residual.dtype=float16 activation=relu output.dtype=float16 dtype=int8 layout=last"},
    {"gemm_split", "circular", "input=1x8x6x6 outputs=12 filter=3 padding=1 padding_mode=circular affine=yes output.dtype=int8 input.strides=400,1,-56,8"},
    {"gemm_split", "rounded_twice", "input=2x48x12x16 outputs=51 filter=3 groups=3 stride=9 padding=2 affine=yes rounded_affine=yes activation=relu6 output_affine=yes output.dtype=int8"},
    {"direct", "sums", "input=2x48x5x6 outputs=20 filter=2 padding=1 padding_mode=replicate output.dtype=int32 dtype=int8 layout=last"},
    {"direct", "from_floats", "input=1x72x5x6 outputs=9 filter=1 stride=2 affine=yes activation=gelu dtype=bfloat16 layout=last"},
    {"depthwise", "sums", "input=2x72x9x11 outputs=72 groups=72 filter=3 padding=1 padding_values=yes output.dtype=int32 dtype=int8 layout=last"},
    {"depthwise", "wide_sums", "input=1x8x14x15 outputs=8 groups=8 filter=3x7 stride=1x2 padding=1x3 padding_values=yes output.dtype=int32 dtype=int8 layout=last"},
    {"depthwise", "strided", "input=2x12x13x37 outputs=12 groups=12 filter=5 stride=2 padding=same padding_mode=reflect affine=yes rounded_affine=yes residual=yes activation=hswish output.dtype=bfloat16 dtype=int8"},
    {"depthwise", "dilated", "input=1x6x20x9 outputs=6 groups=6 filter=3x2 dilation=4x1 stride=1x3 padding=4x0 affine=yes activation=relu dtype=int8 layout=last"},
    {"depthwise", "conversion", "input=2x3x7x9 outputs=3 groups=3 filter=1 affine=yes output.dtype=int8"},
    {"depthwise", "image", "input=2x3x5x32 outputs=3 groups=3 filter=1 affine=yes output.dtype=int8 dtype=float16 layout=last"},
    {"depthwise", "empty_batch", "input=0x4x7x9 outputs=4 groups=4 filter=3 dtype=int8"},
});
// clang-format on

Problem layer_of(const std::string& line) { return parse_problem("quantized_conv " + line); }

// The first random problem of this operator from a number on.
Problem random_layer(std::uint64_t seed) {
  for (std::uint64_t number = (seed << 20) + GTEST_FLAG_GET(random_seed);; number += random_family_size + 1) {
    if (const Problem problem = random_problem(number); std::holds_alternative<QuantizedConv>(problem)) return problem;
  }
}

class QuantizedConvKernels : public TestOnExecutor<std::tuple<Executor, Case>> {};

TEST_P(QuantizedConvKernels, MatchTheReference) {
  const auto& [executor, row] = GetParam();
  check_schedules(layer_of(row.line), row.algorithm, executor, executor == Executor::gpu ? 3 : 0);
}

auto layers_on(Executor executor) {
  return ::testing::Combine(::testing::Values(executor), ::testing::ValuesIn(layers));
}

std::string layer_name(const ::testing::TestParamInfo<std::tuple<Executor, Case>>& info) {
  return std::string(std::get<Case>(info.param).algorithm) + "_" + std::get<Case>(info.param).name;
}

INSTANTIATE_TEST_SUITE_P(Emulated, QuantizedConvKernels, layers_on(Executor::emulator), layer_name);
INSTANTIATE_TEST_SUITE_P(EmulatedWave64, QuantizedConvKernels,
                         ::testing::Combine(::testing::Values(Executor::amd_wave64),
                                            ::testing::ValuesIn(matrix_core_rows(layers, "gemm", 2))),
                         layer_name);
INSTANTIATE_TEST_SUITE_P(OnGpu, QuantizedConvKernels, layers_on(Executor::gpu), layer_name);

class RandomQuantizedConv : public TestOnExecutor<std::tuple<Executor, int>> {};

TEST_P(RandomQuantizedConv, MatchesTheReference) {
  const auto& [executor, seed] = GetParam();
  const Problem problem = random_layer(seed);
  for (const Offer& offer : offers_for(problem, card_of(executor), {.allow_split = true})) {
    if (std::holds_alternative<Refusal>(offer.verdict)) continue;
    check_schedules(problem, std::string(offer.algorithm), executor, 0);
    if (executor == Executor::emulator) break;
  }
}

INSTANTIATE_TEST_SUITE_P(Emulated, RandomQuantizedConv,
                         ::testing::Combine(::testing::Values(Executor::emulator), ::testing::Range(0, 3)));
INSTANTIATE_TEST_SUITE_P(OnGpu, RandomQuantizedConv,
                         ::testing::Combine(::testing::Values(Executor::gpu), ::testing::Range(0, 16)));

class QuantizedConvVectors : public OnEachTarget {};

TEST_P(QuantizedConvVectors, MatchTheReference) {
  const PoolOf pool(3);
  for (const Case& row : layers) check_schedules(layer_of(row.line), GetParam(), Executor::cpu);
  for (int seed = 0; seed < 24; ++seed) check_schedules(random_layer(seed), GetParam(), Executor::cpu);
  // Several chunks of filters, and the longest sum.
  check_schedules(layer_of("input=2x40x5x7 outputs=300 filter=1 affine=yes dtype=int8 layout=last"), GetParam(),
                  Executor::cpu);
  check_schedules(layer_of("input=1x131071x1x1 outputs=2 filter=1 output.dtype=int32 dtype=int8"), GetParam(),
                  Executor::cpu);
}

INSTANTIATE_TEST_SUITE_P(Cpu, QuantizedConvVectors, ::testing::ValuesIn(targets()));

TEST(QuantizedConv, TheReferenceFinishesItsSums) {
  for (const Case& row : layers) check_schedules(layer_of(row.line), "reference", Executor::cpu);
}

TEST(QuantizedConv, RefusesWhatItCannotMean) {
  for (const char* line :
       {"outputs=4 filter=1 dtype=float64", "outputs=4 filter=1 output.dtype=int32", "outputs=3 groups=2 filter=1",
        "outputs=4 filter=1 affine=yes output.dtype=int32 dtype=int8",
        "outputs=4 filter=3 padding=1 padding_mode=reflect padding_values=yes",
        "outputs=4 filter=3 padding=5 padding_mode=reflect", "outputs=4 filter=182 padding=91 dtype=int8",
        "outputs=4 filter=1 residual=yes residual.dtype=int8"}) {
    EXPECT_THROW(layer_of(std::string("input=1x4x5x5 ") + line), InvalidArgument) << line;
  }
}

TEST(KernelBudget, QuantizedLayersNeitherSpillNorWaitForEachOther) {
  for (const char* line : {
           "input=128x24x56x56 outputs=144 filter=1 activation=relu6 output_affine=yes output.dtype=int8 dtype=float16",
           "input=128x256x14x14 outputs=256 filter=3 padding=1 padding_values=yes activation=relu dtype=int8",
           "input=128x240x28x28 outputs=240 groups=240 filter=5 padding=2 activation=silu output.dtype=float16 "
           "dtype=int8",
       }) {
    const Problem problem = layer_of(line + std::string(" affine=yes layout=last"));
    const auto compiled = gpu::compile(choose(problem, &h100, {}, std::nullopt).schedule.launches.front().kernel, h100);
    EXPECT_EQ(compiled.spill_bytes, 0) << line;
    EXPECT_FALSE(compiled.serialises) << line;
  }
}

}  // namespace
}  // namespace chanwise::testing
