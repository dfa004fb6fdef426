// The banded kernels that Hopper's copy engine feeds, against the reference: in the emulator, and on such a GPU.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <limits>
#include <regex>
#include <string>
#include <tuple>
#include <vector>

#include "harness.h"
#include "ops/depthwise/problem.h"
#include "plan/problem.h"

namespace chanwise::testing {
namespace {

struct Streamed {
  const char* name;
  const char* label;  // a pattern for that of the schedule
  const char* line;
};

// clang-format off
constexpr auto streamed_cases = std::to_array<Streamed>({
    {"aligned_rows", "warpgroup job=4x7 grain=8", "input=10x2x56x56 filter=31x31 padding=15 dtype=bfloat16"},
    {"small_planes", "warpgroup job=1x14 grain=2", "input=36x6x14x14 filter=27x27 padding=13 dtype=float16 bias=yes"},
    {"odd_width", "warpgroup .* grain=1", "input=8x2x35x29 filter=16x17 padding=same dtype=float16 bias=yes activation=relu alpha=0.5"},
    {"wide_image", "warpgroup .* columns=120", "input=1x2x40x600 filter=11x9 dtype=float16"},
    {"stride", "warpgroup", "input=6x2x48x64 filter=15x15 padding=7 stride=2 multiplier=2 dtype=float16"},
    {"spread", "warpgroup", "input=4x2x48x62 filter=15x15 padding=7 stride=2 dtype=bfloat16 pass=grad_input"},
    {"dilated", "warpgroup", "input=4x2x30x40 filter=11x9 padding=10x12 dilation=2x3 dtype=bfloat16"},
    {"padding_beyond_filter", "warpgroup", "input=4x2x13x18 filter=9x11 padding=49:4x37:20 dtype=float16 bias=yes"},
    {"sliced", "warpgroup", "input=11x2x20x21 filter=11x11 padding=5 input.strides=9002,4005,102,1 weight.strides=1,0,-2,30 output.strides=-2000,700,23,1 dtype=float16"},
    {"floats", "warpgroup .* grain=2", "input=9x2x36x32 filter=13x13 padding=6 bias=yes"},
    {"odd_floats", "warpgroup .* grain=1", "input=4x2x37x41 filter=9x11 padding=4x5 pass=grad_input"},

    {"whole_images", "planes .* job=14 tile=4x16x14x16", "input=19x24x14x14 filter=27x27 padding=13 dtype=float16 layout=last bias=yes"},
    {"tiny_images", "planes .* job=8 tile=..x16x7x8", "input=35x40x7x7 filter=13x13 padding=6 dtype=bfloat16 layout=last pass=grad_input"},
    {"strips", "planes .* job=14 tile=1x8x56x56 .* slots=2x1", "input=3x8x56x56 filter=31x31 padding=15 dtype=bfloat16 layout=last"},
    {"halos", "planes .* diagonals=2 job=16 tile=.x8x16x32", "input=3x8x45x61 filter=9x9 padding=4 dtype=bfloat16 layout=last bias=yes activation=relu alpha=0.5"},
    {"tall_filter", "planes band=height", "input=3x16x30x20 filter=21x3 padding=10x1 dtype=float16 layout=last"},
    {"dilated_pixels", "planes band=width", "input=1x8x30x29 filter=8x9 dilation=2 padding=3:0x0:20 input.strides=20000,1,600,16 output.strides=20000,1,800,24 dtype=float16"},
});
// clang-format on

class StreamedBands : public TestOnExecutor<std::tuple<Executor, Streamed>> {};

// On a card of one slow multiprocessor these problems are large, and so the rings go round and tables are replaced.
TEST_P(StreamedBands, MatchTheReference) {
  const auto& [executor, row] = GetParam();
  Gpu card = *card_of(executor);
  if (card.architecture != 90) GTEST_SKIP() << "needs sm_90";
  card.multiprocessors = 1;
  card.bytes_per_us /= 1000;
  const Depthwise problem = parse_depthwise(row.line);
  const std::string algorithm = problem.input.dtype == DType::float32 ? "banded_split" : "banded";
  const Offer offer = offers_for(problem, &card, {.algorithm = algorithm}, SIZE_MAX).front();
  const auto& schedules = std::get<std::vector<Schedule>>(offer.verdict);
  const std::regex wanted(row.label);
  const auto schedule = std::ranges::find_if(
      schedules, [&](const Schedule& offered) { return std::regex_search(offered.label, wanted); });
  ASSERT_NE(schedule, schedules.end());
  for (const Data data : {Data::integers, Data::random, Data::non_finite})
    EXPECT_TRUE(matches_reference(problem, *schedule, data, executor, precision_of(algorithm)));
}

// Such a float rounds to an infinite leading part. Its results are finite all the same.
TEST(StreamedFloats, TooLargeToSplitAreSummedByTheDefinition) {
  using namespace depthwise;
  Gpu card = h100;
  card.bytes_per_us = 1;
  const Depthwise problem = parse_depthwise("input=17x1x16x16 filter=9x9 padding=4");
  const Offer offer = offers_for(problem, &card, {.algorithm = "banded_split"}, SIZE_MAX).front();
  const auto& schedules = std::get<std::vector<Schedule>>(offer.verdict);
  const auto schedule =
      std::ranges::find_if(schedules, [](const Schedule& own) { return own.label.starts_with("warpgroup"); });
  ASSERT_NE(schedule, schedules.end());
  constexpr double largest = std::numeric_limits<float>::max();
  std::vector<Values> given(operands_in(problem).size());
  given[input_slot] = given[output_slot] = Values(17 * 16 * 16);
  given[input_slot][5 * 16 + 6] = largest;
  given[weight_slot] = Values(9 * 9, 0.5);
  const Values results = results_of(problem, *schedule, Executor::emulator, given)[output_slot];
  for (int index = 0; index < std::ssize(results); ++index) {
    const bool is_reached = std::abs(index / 16 - 5) <= 4 && std::abs(index % 16 - 6) <= 4;
    EXPECT_EQ(results[index], is_reached ? largest / 2 : 0) << index;
  }
}

auto streamed_on(Executor executor) {
  return ::testing::Combine(::testing::Values(executor), ::testing::ValuesIn(streamed_cases));
}
constexpr auto streamed_name = [](const auto& info) { return std::string(std::get<Streamed>(info.param).name); };

INSTANTIATE_TEST_SUITE_P(Emulated, StreamedBands, streamed_on(Executor::emulator), streamed_name);
INSTANTIATE_TEST_SUITE_P(OnGpu, StreamedBands, streamed_on(Executor::gpu), streamed_name);

}  // namespace
}  // namespace chanwise::testing
