// Int8 depthwise convolution: in the emulator, on a GPU where there is one, and on each instruction set of the CPU.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <random>
#include <string>
#include <tuple>

#include "cpu_test_support.h"
#include "harness.h"
#include "matrix_core_rows.h"

namespace chanwise::testing {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

// Scales are powers of two, so that small integers meet exact ties. The filters' own are anything.
// clang-format off
constexpr auto cases = std::to_array<Case>({
    {"general", "everything", "input=2x3x7x9 filter=3x2 stride=2x1 dilation=1x2 padding=1x2 padding_mode=reflect multiplier=2 bias=yes residual=yes activation=hswish input_scale=0.0009765625 residual_scale=0.03125 output_scale=0.25 weight_scales=yes"},
    {"general", "sums", "input=1x2x40x40 filter=37x37 padding=1 bias=yes output.dtype=int32"},

    {"direct", "last", "input=2x12x9x10 filter=3x3 padding=1 bias=yes activation=relu output_scale=256 weight_scales=yes layout=last"},
    {"direct", "ties", "input=2x3x9x16 filter=3x3 padding=1 bias=yes residual=yes output_scale=2"},
    {"direct", "pairs", "input=2x6x9x7 filter=5x5 stride=2 padding=2 padding_mode=circular residual=yes activation=hswish input_scale=0.0009765625 output_scale=0.5 layout=last"},
    {"direct", "relu6", "input=2x12x9x10 filter=3x3 padding=1 bias=yes activation=relu6 input_scale=0.0009765625 output_scale=0.0625 layout=last"},
    {"direct", "patch_sums", "input=1x2x15x13 filter=13x13 padding=6 bias=yes output.dtype=int32"},
    {"direct", "transposed_sums", "input=2x4x5x6 filter=4x4 stride=2 padding=1 transposed=yes bias=yes output.dtype=int32 layout=last"},

    {"banded", "wide", "input=3x2x20x80 filter=7x31 padding=same bias=yes output_scale=1024 weight_scales=yes"},
    {"banded", "sums", "input=17x2x37x28 filter=37x29 padding=same bias=yes output.dtype=int32"},
    {"banded", "last", "input=4x32x14x14 filter=13x13 padding=6 residual=yes activation=relu residual_scale=128 output_scale=512 layout=last"},
    {"banded", "odd", "input=9x3x7x7 filter=13x13 padding=6 multiplier=2 bias=yes output_scale=2"},
    {"banded", "strided", "input=2x2x23x46 filter=9x9 stride=2 dilation=1x3 padding=5x12 padding_mode=replicate output_scale=512"},
    {"banded", "tall", "input=2x2x40x24 filter=21x3 padding=same residual=yes activation=hswish input_scale=0.0009765625 residual_scale=0.03125 output_scale=0.5"},
    {"banded", "relu6", "input=2x2x14x14 filter=9x9 padding=4 residual=yes activation=relu6 input_scale=0.000244140625 residual_scale=0.03125 output_scale=0.09375"},
    {"banded", "signal", "input=1x2x1000 filter=51 padding=same bias=yes output_scale=512"},
    {"banded", "volume", "input=1x2x5x9x20 filter=3x5x5 padding=same output_scale=512"},
    {"banded", "transposed", "input=2x2x9x20 filter=8x8 stride=2 padding=3 transposed=yes bias=yes output_scale=256 weight_scales=yes"},
});
// clang-format on

Depthwise problem_of(const std::string& line) { return parse_depthwise(line + " dtype=int8"); }

class QuantizedKernels : public TestOnExecutor<std::tuple<Executor, Case>> {};

TEST_P(QuantizedKernels, MatchTheReference) {
  const auto& [executor, row] = GetParam();
  check_schedules(problem_of(row.line), row.algorithm, executor, executor == Executor::gpu ? 3 : 0);
}

std::string name_of(const ::testing::TestParamInfo<QuantizedKernels::ParamType>& info) {
  return std::string(std::get<Case>(info.param).algorithm) + "_" + std::get<Case>(info.param).name;
}

INSTANTIATE_TEST_SUITE_P(Emulated, QuantizedKernels,
                         ::testing::Combine(::testing::Values(Executor::emulator), ::testing::ValuesIn(cases)),
                         name_of);
INSTANTIATE_TEST_SUITE_P(EmulatedWave64, QuantizedKernels,
                         ::testing::Combine(::testing::Values(Executor::amd_wave64),
                                            ::testing::ValuesIn(matrix_core_rows(cases, "banded", 6))),
                         name_of);
INSTANTIATE_TEST_SUITE_P(OnGpu, QuantizedKernels,
                         ::testing::Combine(::testing::Values(Executor::gpu), ::testing::ValuesIn(cases)), name_of);

Depthwise random_problem(int seed) {
  std::mt19937 random(seed);
  const auto draw = [&](int least, int most) {
    return least + static_cast<int>(random() % (1 + random() % (most - least + 1)));
  };
  const auto one_of = [&](std::vector<std::string> words) { return words[random() % words.size()]; };
  std::string sides, filter, stride, dilation, padding;
  const bool is_signal = seed % 5 == 4;
  for (const char* separator : {"", "x"}) {
    const int taps = draw(1, 33), spread = draw(1, 2), span = (taps - 1) * spread + 1, grain = 1 << random() % 5;
    const int side = (draw(1, is_signal ? 900 : 90) + grain - 1) / grain * grain, before = draw(0, span);
    sides += "x" + std::to_string(side);
    filter += separator + std::to_string(taps);
    stride += separator + std::to_string(draw(1, 3));
    dilation += separator + std::to_string(spread);
    padding += separator + std::to_string(before) + ":" + std::to_string(std::max(span - before - side, draw(0, span)));
    if (is_signal) break;
  }
  std::string line = "input=" + one_of({"1x", "3x", "18x"});
  line += one_of({"1", "4", "16", "19"}) + sides + " filter=" + filter + " stride=" + stride + " dilation=" + dilation +
          " padding=" + padding;
  line += one_of({"", " layout=last"});
  line += one_of({"", "", " multiplier=2", " mode=convolution"});
  return problem_of(line + one_of({" output.dtype=int32", " bias=yes output_scale=512 weight_scales=yes",
                                   " residual=yes residual_scale=64 output_scale=256 activation=relu"}));
}

class RandomQuantized : public TestOnExecutor<std::tuple<Executor, int>> {};

TEST_P(RandomQuantized, MatchesTheReference) {
  const auto& [executor, seed] = GetParam();
  const Depthwise problem = random_problem(seed);
  EXPECT_EQ(parse_problem(to_string(problem)), Problem(problem));
  for (const Offer& offer : offers_for(problem, &h100, {})) {
    if (std::holds_alternative<Refusal>(offer.verdict) || offer.algorithm == "general") continue;
    check_schedules(problem, std::string(offer.algorithm), executor, 1);
  }
}

INSTANTIATE_TEST_SUITE_P(Emulated, RandomQuantized,
                         ::testing::Combine(::testing::Values(Executor::emulator), ::testing::Range(0, 10)));
INSTANTIATE_TEST_SUITE_P(OnGpu, RandomQuantized,
                         ::testing::Combine(::testing::Values(Executor::gpu), ::testing::Range(0, 40)));

class QuantizedVectors : public OnEachTarget {};

TEST_P(QuantizedVectors, MatchTheReference) {
  for (const Case& row : cases) check_schedules(problem_of(row.line), GetParam(), Executor::cpu);
  for (int seed = 0; seed < 16; ++seed) check_schedules(random_problem(seed), GetParam(), Executor::cpu);
}

INSTANTIATE_TEST_SUITE_P(Cpu, QuantizedVectors, ::testing::ValuesIn(targets()));

TEST(Quantized, TheReferenceFollowsTheDefinition) {
  for (const Case& row : cases) check_schedules(problem_of(row.line), "reference", Executor::cpu);
}

TEST(Quantized, ErrorsNameTheirCause) {
  for (const auto& [words, cause] : {
           std::pair{"dtype=int8 output_scale=0", "output_scale must be finite and positive"},
           std::pair{"dtype=int8 input_scale=inf", "input_scale must be finite and positive"},
           std::pair{"dtype=int8 activation=sigmoid", "identity, relu, hswish or relu6"},
           std::pair{"dtype=int8 pass=grad_input", "only the forward pass"},
           std::pair{"dtype=int8 alpha=2", "no alpha"},
           std::pair{"dtype=int8 bias=full", "bias (1x2x2) must be 2"},
           std::pair{"dtype=int8 output.dtype=int32 residual=yes", "an int32 output takes no"},
           std::pair{"dtype=int8 output.dtype=float32", "output has dtype float32"},
           std::pair{"weight_scale=2", "only an int8 input"},
       }) {
    const std::string line = std::string("input=1x2x4 filter=3 ") + words;
    EXPECT_THAT([&] { parse_depthwise(line); }, ThrowsMessage<InvalidArgument>(HasSubstr(cause))) << line;
  }
}

}  // namespace
}  // namespace chanwise::testing
