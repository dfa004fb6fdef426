// The GPU kernels against the reference: in the emulator, and on a GPU where there is one. A fixed bug adds a row.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <string>
#include <tuple>
#include <vector>

#include "harness.h"
#include "matrix_core_rows.h"
#include "ops/depthwise/problem.h"

namespace chanwise::testing {
namespace {

struct Row {
  const char* algorithm;
  const char* name;
  const char* line;
  bool strides_overlap = false;  // so the input cannot be written
};

// clang-format off
constexpr auto cases = std::to_array<Row>({
    {"general", "line", "input=3x4x37 filter=4 padding=3:0 bias=yes"},
    {"general", "plane", "input=2x5x13x17 filter=3x5 padding=1x2 dtype=float64 bias=yes"},
    {"general", "volume", "input=2x3x6x9x11 filter=3x5x2 padding=1x2x0 dilation=1x1x2 stride=2x1x1 layout=last dtype=float16"},
    {"general", "multiplier", "input=2x3x13x17 filter=3x5 padding=same stride=2 multiplier=3 dtype=bfloat16 bias=yes"},
    {"general", "stride_and_dilation", "input=2x2x19x17 filter=3x4 stride=2x3 dilation=3x2 padding=4:1x7 mode=convolution"},
    {"general", "untouched_inputs", "input=1x2x12x12 filter=2x2 stride=5"},
    {"general", "sliced", "input=2x3x5x7 filter=3x3 padding=1 input.strides=700,200,30,2 weight.strides=40,1,-7,2 output.strides=1,-2,6,40 bias=yes bias.strides=3 input.alignment=4"},
    {"general", "zero_strides", "input=3x2x5x7 filter=3x3 input.strides=0,1,0,2", true},
    {"general", "long_sum", "input=9x1x40x40 filter=1x2 bias=yes"},
    {"general", "empty_batch", "input=0x3x5x5 filter=3x3 bias=yes"},
    {"general", "no_channels", "input=2x0x5x5 filter=3x3"},
    {"general", "only_padding", "input=2x2x0 filter=3 padding=2 bias=yes"},
    {"general", "wide_coordinates", "input=2x2x9 filter=2 stride=3000000000 dilation=3000000001 padding=3000000000 bias=yes"},
    {"general", "relu", "input=2x3x9x11 filter=3x3 padding=1 multiplier=2 bias=yes residual=yes activation=relu alpha=0.5 beta=-2 gamma=3 residual.strides=1,2,12,108"},
    {"general", "sigmoid", "input=2x3x19 filter=3 residual=yes activation=sigmoid dtype=float64"},
    {"general", "hswish", "input=2x3x9x11 filter=3x3 bias=full activation=hswish layout=last dtype=float16"},
    {"general", "silu", "input=2x3x19 filter=4 bias=yes activation=silu alpha=0.3"},
    {"general", "hswish_derivative", "input=2x3x99 filter=2 activation=hswish derivative=yes"},
    {"general", "silu_derivative", "input=2x3x19 filter=2 activation=silu derivative=yes"},
    {"general", "reflect", "input=2x2x5x9x11 filter=3x5x4 padding=1x4:2x0:3 stride=1x2x1 padding_mode=reflect multiplier=2 bias=yes"},
    {"general", "replicate", "input=2x3x1x11 filter=3x3 padding=4x2:5 dilation=2 padding_mode=replicate layout=last"},
    {"general", "circular", "input=2x2x4x17 filter=7x3 padding=4x1:3 stride=1x3 padding_mode=circular mode=convolution"},
    {"general", "periodic", "input=2x3x5x8 filter=6x3 dilation=1x2 padding=5:0x1:3 padding_mode=circular"},
    {"general", "transposed", "input=2x3x7x9 filter=3x4 stride=2x1 dilation=1x3 padding=1x2:0 transposed=yes output_padding=1x2 multiplier=2 bias=yes residual=yes activation=relu"},
    {"general", "regions", "input=2x3x9x11 filter=3x4 padding=1x2:0 dilation=1x2 multiplier=2 labels=int32 bias=yes input_labels.strides=1,-2,20"},

    {"direct", "last_3x3", "input=3x24x13x10 filter=3x3 padding=1 layout=last dtype=bfloat16 bias=yes"},
    {"direct", "last_7x7", "input=2x70x18x14 filter=7x7 padding=3 layout=last dtype=float16 bias=yes"},
    {"direct", "last_stride_2", "input=2x58x11x17 filter=5x5 padding=same stride=2 layout=last dtype=bfloat16"},
    {"direct", "last_three_channels", "input=2x3x9x20 filter=3x4 padding=5:0x1:7 layout=last mode=convolution"},
    {"direct", "last_dilated", "input=2x12x17x19 filter=3x3 padding=6 dilation=6 stride=1x2 layout=last dtype=float16"},
    {"direct", "last_volume", "input=2x12x5x6x7 filter=3x3x3 padding=1 stride=2x1x1 layout=last dtype=bfloat16 bias=yes"},
    {"direct", "last_signal", "input=2x8x45 filter=5 padding=2 layout=last dtype=float64 bias=yes"},
    {"direct", "last_one_column", "input=1x8x30x5 filter=11x1 padding=5x0 layout=last dtype=float16 bias=yes"},
    {"direct", "dilated_signal", "input=2x2x333 filter=3 padding=16 dilation=16 bias=yes"},
    {"direct", "first_3x3", "input=5x2x37x40 filter=3x3 padding=1 dtype=float16 bias=yes"},
    {"direct", "first_multiplier", "input=2x2x20x24 filter=5x5 padding=2 stride=2 multiplier=2 dtype=bfloat16 bias=yes"},
    {"direct", "first_dilated", "input=2x2x20x28 filter=4x5 padding=3x6 dilation=3"},
    {"direct", "one_pixel", "input=3x5x1x1 filter=3x3 padding=1 bias=yes"},
    {"direct", "stride_beyond_filter", "input=2x2x21x22 filter=1x2 stride=3x4 dilation=1x2"},
    {"direct", "large_filter", "input=3x2x22x36 filter=19x17 padding=9x8 bias=yes residual=yes activation=relu"},
    {"direct", "wide_filter", "input=2x2x9x44 filter=3x37 padding=1x18 dilation=1x2 bias=yes dtype=float16"},
    {"direct", "large_volume", "input=1x2x6x15x13 filter=3x12x13 padding=1x5x6 stride=1x2x2"},
    {"direct", "fused", "input=2x8x9x11 filter=3x3 padding=1 layout=last bias=full residual=yes activation=hswish alpha=0.5 dtype=float16"},
    {"direct", "reflect", "input=2x2x12x16 filter=5x5 padding=2 stride=2x1 padding_mode=reflect"},
    {"direct", "transposed", "input=2x4x7x9 filter=4x4 stride=2 padding=1 transposed=yes layout=last bias=yes residual=yes"},
    {"direct", "transposed_multiplier", "input=2x3x7x9 filter=3x4 stride=2x1 padding=1x2:0 transposed=yes multiplier=2 layout=last bias=yes"},
    {"direct", "sliced", "input=2x4x9x12 filter=3x3 padding=1 input.strides=2000,300,-24,1 input.alignment=4 weight.strides=1,0,-4,15 output.strides=900,1,96,8 bias=yes bias.strides=-2 dtype=bfloat16"},
    {"direct", "zero_strides", "input=4x3x10x16 filter=2x2 input.strides=0,16,0,1", true},
    {"direct", "regions_last", "input=2x24x13x10 filter=3x3 padding=1 layout=last labels=int32 dtype=bfloat16 bias=yes"},
    {"direct", "regions_first", "input=2x2x37x40 filter=5x5 padding=2 labels=int32 dtype=float16"},
    {"direct", "regions_in_bytes", "input=2x2x20x24 filter=4x3 padding=5x1 dilation=2x1 multiplier=2 labels=uint8 residual=yes activation=relu"},
    {"direct", "regions_large", "input=2x2x22x35 filter=19x17 padding=9x8 labels=uint8 output_labels.strides=1,2,44 dtype=float64"},

    {"streaming", "aligned_rows", "input=3x2x264 filter=4 padding=3:0 dtype=bfloat16 bias=yes"},
    {"streaming", "rows_of_odd_length", "input=3x3x296 filter=4 padding=3 dtype=bfloat16"},
    {"streaming", "misaligned_rows", "input=2x3x37 filter=16 padding=7:20 dtype=float16 mode=convolution input.alignment=2 output.alignment=4 bias=yes"},
    {"streaming", "short_rows", "input=70x2x3 filter=5 padding=2 input.strides=-20,7,1 bias=yes"},
    {"streaming", "fused_rows", "input=2x2x41 filter=3 padding=0 bias=full residual=yes activation=hswish alpha=2 dtype=float16"},
    {"streaming", "columns", "input=3x40x75 filter=4 padding=3 layout=last dtype=bfloat16 bias=yes"},
    {"streaming", "wide_columns", "input=1x260x40 filter=3 padding=1 layout=last"},
    {"streaming", "fused_columns", "input=2x6x50 filter=9 padding=4 layout=last bias=full residual=yes activation=relu gamma=-1"},
    {"streaming", "any_strides", "input=2x35x20 filter=2 padding=0:1 input.strides=1500,41,-2 weight.strides=1,0,-35 dtype=float16"},

    {"banded", "sixteen_images", "input=16x2x32x32 filter=31x31 padding=15 dtype=float16"},
    {"banded", "ragged_batch", "input=19x3x14x14 filter=27x27 padding=13 dtype=bfloat16 bias=yes"},
    {"banded", "tiny_planes", "input=35x5x7x7 filter=13x13 padding=6 dtype=bfloat16"},
    {"banded", "one_pixel", "input=3x2x1x1 filter=3x3 padding=1 dtype=float16 bias=yes"},
    {"banded", "one_large_plane", "input=1x1x150x168 filter=9x9 padding=4 dtype=float16 bias=yes"},
    {"banded", "odd_width", "input=3x2x45x53 filter=13x11 padding=6x5 dtype=bfloat16"},
    {"banded", "even_filter", "input=5x2x28x28 filter=8x12 padding=same dtype=float16 mode=convolution"},
    {"banded", "no_padding", "input=2x2x40x72 filter=11x17 dtype=float16"},
    {"banded", "padding_beyond_filter", "input=2x3x13x18 filter=3x5 padding=9:4x37:20 dtype=float16 bias=yes"},
    {"banded", "widest_filter", "input=1x1x20x130 filter=101x101 padding=50 dtype=bfloat16"},
    {"banded", "filter_beyond_image", "input=2x2x9x10 filter=101x101 padding=50 dtype=float16"},
    {"banded", "tall_filter", "input=6x2x56x24 filter=51x5 padding=25x2 dtype=bfloat16 bias=yes"},
    {"banded", "wide_filter", "input=6x2x12x56 filter=5x51 padding=2x25 dtype=bfloat16"},
    {"banded", "stride_2", "input=9x2x48x64 filter=15x15 padding=7 stride=2 dtype=float16 bias=yes"},
    {"banded", "stride_2_odd", "input=2x2x31x37 filter=6x7 padding=same stride=2 dtype=bfloat16"},
    {"banded", "strides_3_and_4", "input=2x1x40x70 filter=7x9 padding=3 stride=4x3 dtype=float16"},
    {"banded", "stride_beyond_filter", "input=2x1x21x70 filter=1x2 stride=2x4 dtype=float16"},
    {"banded", "dilated", "input=4x2x30x40 filter=7x7 padding=9 dilation=3 dtype=bfloat16 bias=yes"},
    {"banded", "stride_and_dilation", "input=2x2x33x36 filter=5x4 padding=5x3 stride=2x1 dilation=3x2 dtype=float16"},
    {"banded", "transposed", "input=3x2x15x18 filter=8x7 stride=2 padding=3 transposed=yes output_padding=1x0 dtype=float16 bias=yes"},
    {"banded", "transposed_dilated", "input=2x8x9x12 filter=3x3 dilation=3 transposed=yes output_padding=2 layout=last dtype=bfloat16 bias=yes"},
    {"banded", "last", "input=5x16x14x14 filter=13x13 padding=6 layout=last dtype=bfloat16 bias=yes"},
    {"banded", "last_ragged_channels", "input=1x20x33x41 filter=17x9 padding=8x4 layout=last dtype=float16"},
    {"banded", "last_three_channels", "input=2x3x24x20 filter=9x9 padding=4 stride=2 layout=last dtype=float16"},
    {"banded", "multiplier", "input=3x2x20x24 filter=7x7 padding=3 stride=2 multiplier=3 dtype=float16 bias=yes"},
    {"banded", "signal", "input=21x2x200 filter=51 padding=50:0 dtype=bfloat16 bias=yes"},
    {"banded", "long_signal", "input=1x2x3000 filter=128 padding=127 dtype=float16 bias=yes residual=yes"},
    {"banded", "long_signal_last", "input=2x8x1203 filter=31 padding=40:3 layout=last dtype=bfloat16 mode=convolution"},
    {"banded_split", "long_signal", "input=3x1x1001 filter=51 multiplier=2 bias=yes"},
    {"banded", "volume", "input=2x2x19x10x16 filter=5x5x5 padding=2 dtype=float16 bias=yes"},
    {"banded", "strided_volume", "input=2x8x21x9x11 filter=3x4x3 padding=2x1x1 stride=2x1x2 dilation=3x1x1 layout=last dtype=bfloat16"},
    {"banded", "fused", "input=5x3x18x24 filter=9x9 padding=4 dtype=bfloat16 bias=yes residual=yes activation=relu alpha=0.5 beta=2 gamma=-1"},
    {"banded", "gelu", "input=2x2x20x19 filter=7x7 padding=3 dtype=bfloat16 bias=yes activation=gelu"},
    {"banded", "fused_views", "input=2x8x20x9 filter=9x3 padding=4x1 layout=last dtype=float16 bias=full residual=yes residual.strides=1440,180,9,1 activation=hswish derivative=yes"},
    {"banded_split", "plane", "input=9x2x20x32 filter=21x21 padding=10 bias=yes"},
    {"banded_split", "last", "input=3x12x15x13 filter=7x7 padding=3 stride=2 layout=last"},
    {"banded_split", "tall_odd", "input=2x2x31x11 filter=17x3 padding=8x1 input.alignment=4"},
    {"banded_split", "fused", "input=18x2x90 filter=25 padding=12 multiplier=2 bias=full residual=yes activation=silu"},
    {"banded", "mixed_layouts", "input=2x8x12x16 filter=7x7 padding=3 layout=last output.strides=1536,192,16,1 dtype=float16"},
    {"banded", "misaligned", "input=2x3x16x16 filter=7x7 padding=3 input.alignment=2 output.alignment=4 weight.alignment=2 dtype=float16"},
    {"banded", "sliced", "input=2x3x9x12 filter=5x5 padding=2 input.strides=2000,600,-60,2 weight.strides=1,0,-3,15 output.strides=900,250,24,1 bias=yes bias.strides=-2 dtype=bfloat16"},
    {"banded", "zero_strides", "input=4x3x10x16 filter=5x5 padding=2 input.strides=0,16,0,1 dtype=float16", true},

    {"banded_last", "small_images", "input=19x40x7x7 filter=7x7 padding=3 layout=last dtype=bfloat16 bias=yes"},
    {"banded_last", "wide_image", "input=1x8x21x150 filter=5x8 padding=same layout=last dtype=float16 mode=convolution"},
    {"banded_last", "uneven_padding", "input=5x16x9x19 filter=3x4 padding=5:0x0:6 layout=last dtype=float16 bias=yes activation=relu alpha=0.5"},
    {"banded_last", "relu6", "input=2x16x9x19 filter=7x7 padding=3 layout=last dtype=float16 bias=yes activation=relu6"},
    {"banded_last", "residual", "input=5x40x9x19 filter=7x7 padding=3x2 layout=last dtype=bfloat16 bias=yes residual=yes residual.strides=8000,1,-800,48 activation=hswish gamma=-2"},
    {"banded_last", "sliced", "input=3x8x6x12 filter=1x2 input.strides=-2000,1,304,24 layout=last dtype=bfloat16"},
});

// For the joint backward pass. Those named "joint" must get the one kernel, and the others two passes.
constexpr auto backward_cases = std::to_array<Row>({
    {"direct", "joint_last", "input=3x24x13x10 filter=3x3 padding=1 layout=last dtype=bfloat16 bias=yes"},
    {"direct", "joint_first", "input=5x2x37x40 filter=3x3 padding=1 dtype=float16 bias=yes"},
    {"direct", "joint_stride_2", "input=2x6x21x18 filter=3x3 padding=1 stride=2 layout=last bias=yes"},
    {"direct", "joint_uneven", "input=2x3x19x23 filter=4x3 padding=3:0x0 stride=3x1 mode=convolution dtype=float64 bias=yes"},
    {"direct", "joint_stride_beyond_filter", "input=2x2x21x24 filter=1x2 stride=2x4 bias=yes"},
    {"direct", "joint_signal", "input=2x8x75 filter=7 padding=6:0 layout=last dtype=float16 bias=yes"},
    {"banded_last", "joint_small_images", "input=19x40x7x10 filter=7x5 padding=same layout=last dtype=bfloat16 bias=yes"},
    {"banded_last", "less_padding", "input=2x8x9x12 filter=3x3 layout=last dtype=float16"},
    {"direct", "much_padding", "input=2x2x9x12 filter=3x3 padding=2 bias=yes"},
    {"direct", "regions", "input=2x2x9x12 filter=3x3 padding=1 labels=int32 bias=yes"},
    {"general", "transposed", "input=2x3x7x9 filter=3x2 stride=2 transposed=yes bias=yes"},
});
// clang-format on

using Parameters = std::tuple<Executor, Row, const char*>;

class DepthwiseKernels : public TestOnExecutor<Parameters> {};

Depthwise problem_of(const Row& row, const char* pass) {
  Depthwise problem = depthwise::in_pass(parse_depthwise(row.line),
                                         parse_depthwise(std::string("input=1x1x1 filter=1 pass=") + pass).pass);
  if (problem.pass == Pass::grad_input && row.strides_overlap)
    problem.input = View::dense(problem.input.dtype, problem.input.sizes);
  return problem;
}

TEST_P(DepthwiseKernels, MatchTheReference) {
  const auto& [executor, row, pass] = GetParam();
  const auto is_joint = [](const Launch& launch) { return launch.kernel.entry.ends_with("_backward"); };
  const Schedule best =
      check_schedules(problem_of(row, pass), row.algorithm, executor, executor == Executor::amd_wave64 ? 0 : 3);
  if (std::string_view(pass) != "backward") return;
  EXPECT_EQ(std::ranges::any_of(best.launches, is_joint), std::string_view(row.name).starts_with("joint"));
}

// Small problems go to one shot, and large ones march, so each must meet what the other would take from it.
TEST(EmulatedDirect, BothMethods) {
  for (const auto& [line, method] : {
           std::pair{"input=2x12x9x10 filter=3x3 padding=1 layout=last bias=yes residual=yes", "march"},
           {"input=2x2x19x24 filter=3x3 padding=1", "march"},
           {"input=2x12x9x10 filter=3x3 padding=1 layout=last bias=yes pass=grad_weight", "march"},
           {"input=2x12x9x10 filter=3x3 padding=1 layout=last bias=yes pass=grad_weight", "one_shot"},
           {"input=2x6x11x13 filter=3x3 padding=1 stride=2 layout=last pass=grad_input", "one_shot"},
           {"input=2x2x19x23 filter=3x3 padding=1 multiplier=2 pass=grad_input", "one_shot"},
           {"input=2x8x45 filter=4 padding=3 layout=last", "one_shot"},
           {"input=2x2x40x7 filter=40x1 multiplier=2", "one_shot"},
           {"input=2x2x40x7 filter=40x1 pass=grad_weight", "one_shot"},
       }) {
    const Depthwise problem = parse_depthwise(std::string(line) + " dtype=bfloat16");
    const Offer offer = offers_for(problem, &h100, {.algorithm = "direct"}, SIZE_MAX).front();
    const auto& schedules = std::get<std::vector<Schedule>>(offer.verdict);
    const auto schedule =
        std::ranges::find_if(schedules, [&](const Schedule& offered) { return offered.label.starts_with(method); });
    ASSERT_NE(schedule, schedules.end()) << line;
    for (const Data data : {Data::integers, Data::non_finite})
      EXPECT_TRUE(matches_reference(problem, *schedule, data, Executor::emulator));
  }
}

TEST(DepthwiseChoice, AFavouriteComesFirstUnlessAnotherIsNamedOrTuned) {
  const Depthwise problem = parse_depthwise("input=2x144x150x243 filter=3x3 padding=1 dtype=bfloat16");
  EXPECT_EQ(choose(problem, &h100, {}).algorithm, "direct");
  EXPECT_EQ(candidates_for(problem, &h100, {}).front().algorithm, "direct");
  const Choice named = choose(problem, &h100, {.algorithm = "general"});
  EXPECT_EQ(named.algorithm, "general");
  EXPECT_EQ(choose(problem, &h100, {}, Winner{"general", named.schedule.label}).algorithm, "general");
}

TEST(EmulatedBanded, SchedulesThatWinOnlyOnLargerProblems) {
  for (const auto& [line, words] : {
           // Each tile reads all rows, and may still start anywhere.
           std::pair{"input=16x1x24x8 filter=21x7 padding=10x3", "band=height tile=16x1x7x24 strips=1 warps=2 job=7x2"},
           {"input=2x3x90x43 filter=7x7 padding=3", "job=5x3"},
           {"input=2x8x1203 filter=31 padding=40:3 layout=last", "band=folded"},
       }) {
    const Depthwise problem = parse_depthwise(std::string(line) + " dtype=float16");
    const Offer offer = offers_for(problem, &h100, {.algorithm = "banded"}, SIZE_MAX).front();
    const auto& schedules = std::get<std::vector<Schedule>>(offer.verdict);
    const auto schedule = std::ranges::find_if(
        schedules, [&](const Schedule& offered) { return offered.label.find(words) != std::string::npos; });
    ASSERT_NE(schedule, schedules.end()) << line;
    for (const Data data : {Data::integers, Data::non_finite})
      EXPECT_TRUE(matches_reference(problem, *schedule, data, Executor::emulator));
  }
}

class BandedLast : public TestOnExecutor<Executor> {};

TEST_P(BandedLast, LargerFilters) {
  for (const char* line : {"input=5x24x15x19 filter=13x13 padding=6 bias=yes residual=yes dtype=bfloat16",
                           "input=3x8x12x21 filter=9x9 padding=4 pass=grad_input dtype=float16",
                           "input=2x8x5x70 filter=2x11 padding=1x5 dtype=float16"}) {
    check_schedules(parse_depthwise(std::string(line) + " layout=last"), "banded_last", GetParam(), 1);
  }
}

INSTANTIATE_TEST_SUITE_P(Emulated, BandedLast, ::testing::Values(Executor::emulator));
INSTANTIATE_TEST_SUITE_P(OnGpu, BandedLast, ::testing::Values(Executor::gpu));

class BandedWeightGradient : public TestOnExecutor<Executor> {
 protected:
  // The best schedule whose label has these words.
  static void check(const std::string& line, const char* words, const Gpu& gpu) {
    const Depthwise problem = parse_depthwise(line + " bias=yes pass=grad_weight");
    const std::string algorithm = problem.input.dtype == DType::float32 ? "banded_split" : "banded";
    const Offer offer = offers_for(problem, &gpu, {.algorithm = algorithm}, SIZE_MAX).front();
    const auto& schedules = std::get<std::vector<Schedule>>(offer.verdict);
    const auto schedule = std::ranges::find_if(
        schedules, [&](const Schedule& offered) { return offered.label.find(words) != std::string::npos; });
    ASSERT_NE(schedule, schedules.end()) << line;
    for (const Data data : {Data::integers, Data::non_finite})
      EXPECT_TRUE(matches_reference(problem, *schedule, data, GetParam(), precision_of(algorithm)));
  }
};

// On a card of two multiprocessors, a block of even a small problem has several items, and goes around its ring.
TEST_P(BandedWeightGradient, EachWayToLoadAndToMultiplyGoesAroundTheRing) {
  Gpu gpu = *card_of(GetParam());
  gpu.multiprocessors = 2;
  gpu.shared_bytes_per_block = 48 << 10;
  for (const auto& [line, words] : {
           std::pair{"input=50x3x20x24 filter=19x19 padding=9 dtype=float16", " rows="},
           {"input=3x3x90x83 filter=9x9 padding=4 dtype=bfloat16", " shifts="},
           {"input=3x2x45x21 filter=27x5 padding=13x2", " shifts="},
           {"input=9x24x20x21 filter=7x7 padding=3 dtype=float16 layout=last", " crews=2 "},
           {"input=9x12x20x21 filter=7x7 padding=3 layout=last", " in_place"},
           {"input=40x3x14x14 filter=13x13 padding=6", " rows="},
       }) {
    check(line, words, gpu);
  }
}

TEST_P(BandedWeightGradient, TheGramProductTakesEachLayoutAndPrecision) {
  Gpu gpu = *card_of(GetParam());
  if (gpu.architecture != 90) GTEST_SKIP() << "needs sm_90";
  gpu.multiprocessors = 2;
  for (const auto& [line, words] : {
           // Planes start within vectors, and the last tile has neither all its channels nor all its images.
           std::pair{"input=35x12x7x6 filter=15x7 padding=7x3 dtype=bfloat16", "gram=rows channels=8 sets=1"},
           {"input=50x8x14x14 filter=13x13 padding=6 dtype=float16 layout=last", "gram=rows channels=8 sets=2"},
           {"input=19x8x9x11 filter=7x7 padding=2x4 layout=last", "gram=rows channels=4 sets=2"},
           {"input=70x4x12x28 filter=13x29 padding=5x15 dtype=float16", "gram=pairs channels=1 sets=4"},
           {"input=19x4x6x19 filter=5x41 padding=2x20", "gram=pairs channels=1 sets=3"},
       }) {
    check(line, words, gpu);
  }
}

// Its leading part would round to an infinity.
TEST_P(BandedWeightGradient, TheLargestFloatStaysFinite) {
  const Depthwise problem = parse_depthwise("input=16x8x7x7 filter=7x7 padding=3 pass=grad_weight");
  const Schedule schedule = choose(problem, card_of(GetParam()), {.algorithm = "banded_split"}).schedule;
  constexpr double largest = std::numeric_limits<float>::max();
  std::vector<Values> given = made_up(problem, Data::integers);
  std::ranges::fill(given[depthwise::input_slot], 0);
  std::ranges::fill(given[depthwise::output_slot], 0.25);
  given[depthwise::input_slot][0] = largest;
  const Values weight = results_of(problem, schedule, GetParam(), given)[depthwise::weight_slot];
  EXPECT_NEAR(weight[0], largest / 4, largest / 4 * 0x1p-15) << schedule.label;
  EXPECT_EQ(weight[48], 0) << schedule.label;
}

INSTANTIATE_TEST_SUITE_P(Emulated, BandedWeightGradient, ::testing::Values(Executor::emulator));
INSTANTIATE_TEST_SUITE_P(OnGpu, BandedWeightGradient, ::testing::Values(Executor::gpu));

TEST(DepthwiseChoice, EachKindOfLargeFilterGetsItsKernel) {
  Gpu b200 = h100;
  b200.architecture = 100;
  for (const auto& [line, on_h100, on_b200] : {
           std::tuple{"input=64x128x56x56 filter=31x31 padding=15", "warpgroup", "pipeline"},
           {"input=64x128x56x56 filter=31x31 padding=15 layout=last pass=grad_input", "planes", "pipeline"},
           {"input=64x128x56x56 filter=31x31 padding=15 residual=yes", "pipeline", "pipeline"},
           {"input=64x128x56x56 filter=51x5 padding=25x2", "pipeline", "pipeline"},
           {"input=2x64x64x64x64 filter=5x5x5 padding=2", "pipeline", "pipeline"},
           {"input=2x128x256x256 filter=31x31 padding=15", "warpgroup", "band"},
           {"input=64x128x56x56 filter=31x31 padding=15 stride=2", "warpgroup", "band"},
           {"input=1x128x56x56 filter=31x31 padding=15", "band", "band"},
           {"input=64x384x32x32 filter=5x5 padding=2", "band", "band"},
       }) {
    for (const auto& [gpu, kernel] : {std::pair{&h100, on_h100}, {&b200, on_b200}}) {
      const Choice choice = choose(parse_depthwise(std::string(line) + " dtype=bfloat16"), gpu, {});
      EXPECT_EQ(choice.algorithm, "banded") << line;
      EXPECT_TRUE(choice.schedule.label.starts_with(kernel)) << line << " " << choice.schedule.label;
    }
  }
}

class BandedPipeline : public TestOnExecutor<Executor> {
 protected:
  // On a card this small and slow, the problems here are large.
  static Gpu small_card(int shared_bytes) {
    Gpu card = *card_of(GetParam());
    card.multiprocessors = 2;
    card.bytes_per_us = 1000;
    card.shared_bytes_per_block = std::min(card.shared_bytes_per_block, shared_bytes);
    card.shared_bytes_per_multiprocessor = h100.shared_bytes_per_multiprocessor;
    return card;
  }
};

// The rings go round, and tables are replaced.
TEST_P(BandedPipeline, RunsManyTilesInABlock) {
  const Gpu small = small_card(48 << 10);
  for (const auto& [line, band] : {
           std::pair{"input=41x9x14x14 filter=13x13 padding=6 bias=yes residual=yes dtype=float16", "width"},
           {"input=16x2x33x21 filter=35x19 padding=17x9 multiplier=2 bias=yes dtype=float16", "width"},
           {"input=16x5x56x8 filter=21x7 padding=10x3 dtype=float16", "height"},
           {"input=16x20x18x19 filter=15x15 padding=7 layout=last dtype=float16", "width"},
           {"input=16x2x30x24 filter=7x7 padding=9 dilation=3 dtype=float16", "width"},
           {"input=17x2x31x40 filter=15x15 padding=7 stride=2 pass=grad_input dtype=float16", "width"},
           {"input=2x2x19x10x16 filter=5x5x5 padding=2 activation=relu dtype=float16", "width margin=4"},
           {"input=16x3x20x36 filter=13x13 padding=6 bias=yes output_scale=4 dtype=int8", "width"},
           {"input=16x2x12x21 filter=9x11 padding=same dtype=int8 output.dtype=int32", "width"},
       }) {
    const Depthwise problem = parse_depthwise(line);
    const Offer offer = offers_for(problem, &small, {.algorithm = "banded"}, SIZE_MAX).front();
    const auto& schedules = std::get<std::vector<Schedule>>(offer.verdict);
    const std::string words = std::string("pipeline band=") + band;
    const auto schedule =
        std::ranges::find_if(schedules, [&](const Schedule& offered) { return offered.label.starts_with(words); });
    ASSERT_NE(schedule, schedules.end()) << line;
    for (const Data data : {Data::integers, Data::non_finite})
      EXPECT_TRUE(matches_reference(problem, *schedule, data, GetParam()));
  }
}

// Three crews share a ring whose slots are no multiple of three, behind a job that is late, as one with an Inf is.
TEST_P(BandedPipeline, WaitsForALateJobWithAnyCrews) {
  const Depthwise problem = parse_depthwise("input=16x1x56x56 filter=13x13 padding=6 dtype=float16");
  const Gpu card = small_card(128 << 10);
  const Offer offer = offers_for(problem, &card, {.algorithm = "banded"}, SIZE_MAX).front();
  int tried = 0;
  for (const Schedule& schedule : std::get<std::vector<Schedule>>(offer.verdict)) {
    if (schedule.label.find("warps=4x8x3x1") == std::string::npos) continue;
    EXPECT_TRUE(matches_reference(problem, schedule, Data::non_finite, GetParam()));
    ++tried;
  }
  EXPECT_GT(tried, 0);
}

INSTANTIATE_TEST_SUITE_P(Emulated, BandedPipeline, ::testing::Values(Executor::emulator));
INSTANTIATE_TEST_SUITE_P(OnGpu, BandedPipeline, ::testing::Values(Executor::gpu));

std::string name_of(const ::testing::TestParamInfo<Parameters>& info) {
  const auto& [executor, row, pass] = info.param;
  return std::string(row.algorithm) + "_" + row.name + "_" + pass;
}

auto all_on(Executor executor) {
  using ::testing::Values;
  return ::testing::Combine(::testing::Values(executor), ::testing::ValuesIn(cases),
                            Values("forward", "grad_input", "grad_weight"));
}

auto backward_on(Executor executor) {
  using ::testing::Values;
  return ::testing::Combine(::testing::Values(executor), ::testing::ValuesIn(backward_cases), Values("backward"));
}

INSTANTIATE_TEST_SUITE_P(EmulatedBackward, DepthwiseKernels, backward_on(Executor::emulator), name_of);
INSTANTIATE_TEST_SUITE_P(OnGpuBackward, DepthwiseKernels, backward_on(Executor::gpu), name_of);
INSTANTIATE_TEST_SUITE_P(Emulated, DepthwiseKernels, all_on(Executor::emulator), name_of);
INSTANTIATE_TEST_SUITE_P(EmulatedWave64, DepthwiseKernels,
                         ::testing::Combine(::testing::Values(Executor::amd_wave64),
                                            ::testing::ValuesIn(matrix_core_rows(cases, "banded", 11)),
                                            ::testing::Values("forward", "grad_input", "grad_weight")),
                         name_of);
INSTANTIATE_TEST_SUITE_P(OnGpu, DepthwiseKernels, all_on(Executor::gpu), name_of);

}  // namespace
}  // namespace chanwise::testing
