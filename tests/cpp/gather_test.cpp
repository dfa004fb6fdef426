// Padding and sliding windows against their reference: in the emulator, on a GPU where there is one, and on each
// instruction set of the CPU. A fixed bug adds a row.
#include <gtest/gtest.h>

#include <array>
#include <random>
#include <string>
#include <tuple>

#include "chanwise/tune.h"
#include "cpu_test_support.h"
#include "harness.h"

namespace chanwise::testing {
namespace {

struct Row {
  const char* name;
  const char* line;
};

// clang-format off
constexpr auto cases = std::to_array<Row>({
    {"unfold", "sliding_window input=3x7x8x12 window=3 padding=1 innermost=positions dtype=float16"},
    {"windows", "sliding_window input=2x3x9x11 window=3x4 stride=2x3 dilation=2x1 padding=2:0x1"},
    {"shared_factor", "sliding_window input=1x2x30x29 window=4x3 stride=4x6 dilation=6x4 padding=5 dtype=float64"},
    {"windows_last", "sliding_window input=3x24x5x6 window=2x3 padding=1 layout=last dtype=bfloat16"},
    {"last_to_first", "sliding_window input=2x16x5x6 window=3x1 input.strides=480,1,96,16 output.strides=864,54,6,1,18,1 dtype=float16"},
    {"bytes", "sliding_window input=2x5x6x8 window=3 padding=1 innermost=positions dtype=uint8"},
    {"long_integers", "sliding_window input=1x1x6x7 window=2 stride=1x5 dtype=int64"},
    {"one_pixel", "sliding_window input=2x3x4x5 window=1 stride=2x1 padding=0x3 dtype=int16"},
    {"far_apart", "sliding_window input=2x1x4x5 window=2 stride=3000000000 dilation=3000000001 padding=3000000000"},
    {"only_padding", "sliding_window input=2x2x0x3 window=2 padding=1"},
    {"no_images", "sliding_window input=0x2x4x3 window=2"},

    {"constant", "pad input=5x3x6x7 padding=0x0x2:1x0:3 value=1.5 dtype=bfloat16"},
    {"not_a_number", "pad input=9 padding=2 value=nan"},
    {"crop", "pad input=3x5x8 padding=-1:2x-6:4x3:-2 value=-7 dtype=int8"},
    {"reflect", "pad input=2x3x4x9 padding=0x0x3x1:8 mode=reflect dtype=float16"},
    {"reflect_crop", "pad input=2x4x9 padding=0x-5:3x2:-3 mode=reflect"},
    {"replicate", "pad input=2x1x4x5 padding=0x2x5:-4x-6:9 mode=replicate dtype=float64"},
    {"circular", "pad input=3x4x6 padding=1:3x-2:1x6:0 mode=circular"},
    {"last", "pad input=3x16x5x6 padding=0x0x1x2 mode=reflect layout=last dtype=float16"},
    {"replicate_last", "pad input=2x8x5x6 padding=0x0x-1:2x9:1 mode=replicate dtype=float16 layout=last"},
    {"seven_axes", "pad input=2x2x2x2x2x2x3 padding=1:0x0x0:1x0x1x0x2 mode=replicate dtype=float16"},
    {"views", "pad input=3x4x5 padding=0x1x2 mode=circular input.strides=1,-40,4 input.alignment=4 output.strides=-200,1,13"},
    {"broadcast", "pad input=3x4x5 padding=1 input.strides=0,1,0 dtype=int32"},
    {"nothing_to_pad", "pad input=3x4x8 dtype=float16"},
    {"from_nothing", "pad input=0x3 padding=1 value=2"},
    {"to_nothing", "pad input=3x4 padding=1x-2 mode=reflect"},
});
// clang-format on

class GatherKernels : public TestOnExecutor<std::tuple<Executor, Row>> {};

TEST_P(GatherKernels, MatchTheReference) {
  const auto& [executor, row] = GetParam();
  for (const Problem& problem : parse_problems(row.line)) check_schedules(problem, "gather", executor, 2);
}

auto all_on(Executor executor) { return ::testing::Combine(::testing::Values(executor), ::testing::ValuesIn(cases)); }
const auto case_name = [](const auto& info) { return std::get<Row>(info.param).name; };

INSTANTIATE_TEST_SUITE_P(Emulated, GatherKernels, all_on(Executor::emulator), case_name);
INSTANTIATE_TEST_SUITE_P(OnGpu, GatherKernels, all_on(Executor::gpu), case_name);

class GatherVectors : public OnEachTarget {
 protected:
  static void check(const std::string& line) {
    for (const Problem& problem : parse_problems(line)) check_schedules(problem, GetParam(), Executor::cpu);
  }
};

TEST_P(GatherVectors, MatchTheReference) {
  for (const Row& row : cases) check(row.line);
}

TEST_P(GatherVectors, TakeLongRowsInParts) {
  for (const std::string mode : {"constant", "reflect", "replicate", "circular"})
    check("pad input=2x40000 padding=1x20001:17000 dtype=float16 mode=" + mode);
  check("sliding_window input=1x1x2x50000 window=2x3 stride=1x2 dilation=1x9000 padding=0x3");
}

TEST_P(GatherVectors, MatchItOnRandomProblems) {
  std::mt19937 random(1);
  const auto draw = [&](int least, int most) {
    return std::to_string(least + static_cast<int>(random() % (most - least + 1)));
  };
  const auto pair = [&](int least, int most, const char* between) {
    const std::string first = draw(least, most);
    return first + between + draw(least, most);
  };
  const auto one_of = [&](std::vector<std::string> words) { return words[random() % words.size()]; };
  for (int count = 0; count < 100; ++count) {
    std::string input = " input=" + pair(1, 9, "x");
    input += "x" + pair(10, 45, "x");
    input += one_of({"", " layout=last"});
    input += one_of({"", " dtype=float16", " dtype=bfloat16", " dtype=float64", " dtype=int8"});
    std::string pad = "pad" + input + " padding=0x0x" + pair(-4, 6, ":");
    pad += "x" + pair(-4, 6, ":");
    check(pad + one_of({" value=3", " mode=reflect", " mode=replicate", " mode=circular"}));
    std::string windows = "sliding_window" + input + one_of({"", " innermost=positions"});
    for (const char* key : {" window=", " stride=", " dilation=", " padding="}) windows += key + pair(1, 3, "x");
    check(windows);
  }
}

INSTANTIATE_TEST_SUITE_P(Cpu, GatherVectors, ::testing::ValuesIn(targets()));

// Its results on floating-point types are what the others are held to.
TEST(GatherReference, WrapsIntegersAround) {
  for (const Problem& problem : parse_problems("sliding_window input=1x2x9x9 window=3 padding=1 dtype=uint8")) {
    check_schedules(problem, "reference", Executor::cpu);
  }
}

}  // namespace
}  // namespace chanwise::testing
