// The way from a problem to a plan: its line, its validation, the choice of an algorithm, and the cache.
#include "chanwise/plan.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <string>
#include <utility>
#include <vector>

#include "core/element.h"
#include "harness.h"
#include "plan/choice.h"
#include "plan/lru_cache.h"

namespace chanwise::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

auto refuses_with(const char* cause) { return ThrowsMessage<InvalidArgument>(HasSubstr(cause)); }

TEST(ProblemLine, ParsesBackToItself) {
  for (const std::string line : {
           "depthwise input=8x96x56x56 filter=13x13 padding=6 dtype=bfloat16 layout=last",
           "depthwise pass=grad_input input=2x4x99 filter=4 stride=3 dilation=2 padding=6:0 dtype=float64",
           "depthwise pass=grad_weight input=1x2x5x6x7 filter=1x2x3 multiplier=3 bias=yes dtype=float16",
           "depthwise input=1x2x5 filter=3 mode=convolution dtype=float32",
           "depthwise pass=backward input=2x3x8 filter=3 bias=yes dtype=float32 weight.strides=1,0,3",
           "depthwise input=2x3x8 filter=3 dtype=float32 input.strides=0,-9,1 input.alignment=4",
           "depthwise pass=backward input=2x3x8x8 filter=3x3 labels=uint8 dtype=float16 layout=last "
           "output_labels.strides=0,1,6",
           "correlation input=2x3x8x9 patch=21 patch_dilation=2 window=1x3 padding=-1 mean=yes dtype=float16 "
           "layout=last",
           "correlation pass=grad_second input=2x3x8x9 stride=2 measure=difference dtype=float32 "
           "grad_second.alignment=4",
           "sliding_window pass=backward input=2x3x8x9 window=3x2 dilation=2 innermost=positions dtype=uint8",
           "pad input=2x3x8 padding=0x-1:2x3 value=nan dtype=float32 layout=last",
           "pad pass=backward input=8 padding=3 mode=circular dtype=float64",
       }) {
    EXPECT_EQ(to_string(parse_problem(line)), line);
  }
}

TEST(ProblemLine, ErrorsNameTheirCause) {
  for (const auto& [line, cause] : {
           std::pair{"pooling input=1x1x4", "pooling"},
           std::pair{"depthwise filter=3", "input"},
           std::pair{"depthwise input=1x2x4 filter=3x3", "one size for each spatial axis"},
           std::pair{"depthwise input=1x2x4 filter=3 strides=2", "strides"},
           std::pair{"depthwise input=1x2x4 filter=3 stride=0", "stride"},
           std::pair{"depthwise input=1x2x4 filter=3 padding=-1", "padding"},
           std::pair{"depthwise input=1x2x4 filter=3 dtype=half", "float16"},
           std::pair{"depthwise input=1x2x4 filter=3 output.strides=0,0,1", "output"},
           std::pair{"depthwise input=4000000000x4000000000x4 filter=3", "input"},
           std::pair{"depthwise input=1x2x4x4 filter=3x3 stride=2 labels=int32", "regions need stride 1"},
           std::pair{"depthwise input=1x2x4x4 filter=3x3 labels=int64", "int32 or uint8"},
           std::pair{"correlation input=1x2x4x4 patch=0", "patch (0) must be at least 1"},
           std::pair{"correlation input=1x2x4x4 padding=-2", "spans 1"},
           std::pair{"correlation input=1x2x4x4 dtype=int8", "floating-point"},
           std::pair{"sliding_window input=1x2x4x4 window=5", "spans 5"},
           std::pair{"pad input=4 padding=4 mode=reflect", "at least 5 elements on axis 0"},
           std::pair{"pad input=4 padding=-1:4 mode=circular", "but it has 3"},
           std::pair{"pad input=4 padding=-3", "crops more"},
           std::pair{"pad input=4 padding=1 value=256 dtype=uint8", "value (256)"},
           std::pair{"pad input=4 padding=1 value=1 mode=replicate", "constant mode"},
           std::pair{"pad input=4 padding=1 dtype=int8 pass=backward", "gradient"},
       }) {
    const char* text = line;
    EXPECT_THAT([&] { parse_problem(text); }, refuses_with(cause)) << line;
  }
}

std::string_view chosen(const std::string& line, const Options& options = {}, const Gpu& gpu = h100) {
  return choose(parse_depthwise(line), &gpu, options, std::nullopt).algorithm;
}

TEST(Choice, FollowsTheKindOfProblem) {
  EXPECT_EQ(chosen("input=32x64x56x56 filter=31x31 padding=15 dtype=float16"), "banded");
  EXPECT_EQ(chosen("input=32x64x56x56 filter=3x3 padding=1 dtype=float16 layout=last"), "direct");
  EXPECT_EQ(chosen("input=128x96x56x56 filter=7x7 padding=3 dtype=bfloat16 layout=last"), "banded_last");
  EXPECT_EQ(chosen("input=1x512x9000 filter=200 dtype=bfloat16"), "banded");
  EXPECT_EQ(chosen("input=1x4x90000 filter=3 dilation=20000 stride=100 dtype=int8"), "general");
}

TEST(Choice, ABandDoesWithoutItsMarginWhereThatLeavesNoTile) {
  const Depthwise problem = parse_depthwise("input=2x32x14x14x14 filter=7x7x7 padding=3 multiplier=5 pass=grad_input");
  EXPECT_EQ(choose(problem, &h100, {.allow_split = true}).algorithm, "banded_split");
}

TEST(Choice, OnlyAJointBackwardPassCountsAsFast) {
  const auto backward = [](const std::string& window) {
    return choose(parse_depthwise("input=32x64x56x56 dtype=float16 layout=last pass=backward " + window), &h100, {})
        .schedule;
  };
  EXPECT_TRUE(backward("filter=3x3 padding=1").fast);
  EXPECT_FALSE(backward("filter=13x13 padding=6").fast);
}

TEST(Choice, TheGeneralKernelCountsAsFastOnlyWhereItBeatsAFastOne) {
  for (const auto& [line, fast] : {std::pair{"input=2x4x20x20 filter=3x3 stride=10", true},
                                   std::pair{"input=1x4x90000 filter=3 dilation=20000 stride=100 dtype=int8", false}}) {
    const Choice choice = choose(parse_depthwise(line), &h100, {});
    EXPECT_EQ(choice.algorithm, "general");
    EXPECT_EQ(choice.schedule.fast, fast) << line;
  }
}

TEST(Choice, KeepsToTheCallersOptions) {
  const std::string line = "input=32x64x56x56 filter=31x31 padding=15";
  EXPECT_EQ(chosen(line), "direct");
  EXPECT_EQ(chosen(line, {.allow_split = true}), "banded_split");
  EXPECT_EQ(chosen(line, {.algorithm = "general"}), "general");
  EXPECT_EQ(chosen(line, {.batch_invariant = true, .allow_split = true}), "direct");
  EXPECT_THAT([&] { chosen(line, {.algorithm = "banded"}); }, refuses_with("'banded' needs float16, bfloat16 or int8"));
  EXPECT_THAT([&] { chosen(line, {.algorithm = "fastest"}); }, refuses_with("no algorithm named 'fastest'"));

  const Depthwise gradient = parse_depthwise("input=64x2x56x56 filter=9x9 pass=grad_weight dtype=float16");
  EXPECT_GT(choose(gradient, &h100, {}, std::nullopt).schedule.workspace_bytes, 0);
  EXPECT_EQ(choose(gradient, &h100, {.workspace_limit = 0}, std::nullopt).schedule.workspace_bytes, 0);
}

TEST(Choice, ACardWithoutTheInstructionsGetsTheDirectKernels) {
  Gpu volta = h100;
  volta.architecture = 70;
  EXPECT_EQ(chosen("input=32x64x56x56 filter=31x31 padding=15 dtype=float16", {}, volta), "direct");
  const auto offers = offers_for(parse_depthwise("input=1x1x9x9 filter=9x9 dtype=float16"), &volta, {});
  const auto reason_of = [&](std::string_view name) {
    return std::get<Refusal>(std::ranges::find(offers, name, &Offer::algorithm)->verdict).reason;
  };
  EXPECT_EQ(reason_of("banded"), Reason::architecture);
  EXPECT_EQ(reason_of("banded_split"), Reason::attribute);
}

TEST(Plan, ChecksItsOperandsBeforeItWrites) {
  const Plan plan(parse_depthwise("input=1x1x4 filter=2"), Device::cpu(), {.algorithm = "reference"});
  alignas(max_alignment) std::array<float, 5> x{1, 2, 3, 4};
  alignas(max_alignment) std::array<float, 2> w{1, 10};
  alignas(max_alignment) std::array<float, 3> y{};
  const auto runs = counters()["reference"];
  EXPECT_THAT([&] { plan.run({x.data(), nullptr, y.data()}); }, refuses_with("weight is null"));
  EXPECT_THAT([&] { plan.run({&x[1], w.data(), y.data()}); }, refuses_with("input is not aligned"));
  EXPECT_THAT([&] { plan.run({y.data(), w.data(), y.data()}); }, refuses_with("cannot share memory with input"));
  EXPECT_THAT(y, ElementsAre(0, 0, 0));
  plan.run({x.data(), w.data(), y.data()});
  EXPECT_THAT(y, ElementsAre(21, 32, 43));
  EXPECT_EQ(counters()["reference"], runs + 1);
}

TEST(LruCache, ForgetsTheLeastRecentlyUsed) {
  LruCache<int, int> cache(2);
  std::vector<int> made;
  for (const int key : {1, 2, 1, 3, 1, 2}) {
    EXPECT_EQ(cache.get(key, [&] { return -made.emplace_back(key); }), -key);
  }
  EXPECT_THAT(made, ElementsAre(1, 2, 3, 2));
}

template <class Format>
void expect_nearest_even() {
  for (std::uint16_t bits = 0; bits + 1 < Format::infinity; ++bits) {
    const double value = Format::decode(bits);
    const double tie = (value + Format::decode(bits + 1)) / 2;
    ASSERT_EQ(Format::encode(-value), bits | 0x8000);
    ASSERT_EQ(Format::encode(tie), bits + bits % 2);
    ASSERT_EQ(Format::encode(tie * (1 + 1e-12)), bits + 1);
  }
}

TEST(SmallFloat, RoundsToNearestEven) {
  expect_nearest_even<Float16Format>();
  expect_nearest_even<BFloat16Format>();
  EXPECT_EQ(Float16Format::encode(65519), 0x7bff);
  EXPECT_EQ(Float16Format::encode(65520), 0x7c00);
  EXPECT_EQ(BFloat16Format::decode(0x3fc0), 1.5);
}

}  // namespace
}  // namespace chanwise::testing
