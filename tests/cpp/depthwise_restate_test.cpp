// Passes that run as copies and other passes.
#include <gtest/gtest.h>

#include <array>
#include <string>

#include "harness.h"

namespace chanwise::testing {
namespace {

struct Restated {
  const char* algorithm;
  const char* name;
  const char* label;  // begins with the restatements, the outermost first
  const char* line;
  std::size_t workspace_limit = SIZE_MAX;
};

// clang-format off
constexpr auto restated = std::to_array<Restated>({
    {"banded", "padded", "padded", "input=2x2x9x21 filter=5x7 padding=2x3:1 padding_mode=reflect bias=yes dtype=float16"},
    {"banded", "padded_weight", "padded", "input=2x2x9x21 filter=5x7 padding=2x3:1 padding_mode=circular dtype=float16 pass=grad_weight"},
    {"banded", "folded_on_tensor_cores", "padded", "input=2x2x9x21 filter=5x7 padding=2x3:1 padding_mode=reflect dtype=float16 pass=grad_input"},
    {"direct", "folded", "padded", "input=2x3x7x9 filter=3x4 padding=2x3 padding_mode=reflect dtype=bfloat16 pass=grad_input"},
    {"banded", "broadcast", "broadcast", "input=2x2x70 filter=19 multiplier=9 bias=yes dtype=bfloat16"},
    {"direct", "upsampling", "phases", "input=2x2x3x4 filter=18x3 stride=9x1 padding=4x1 output_padding=7x0 transposed=yes bias=yes residual=yes activation=relu"},
    {"direct", "overlapping", "phases", "input=2x2x75 filter=23 stride=10 padding=3 mode=convolution dtype=bfloat16 pass=grad_input"},
    {"direct", "overlapping_fused", "phases", "input=2x2x6 filter=23 stride=10 transposed=yes bias=yes activation=relu dtype=bfloat16 layout=last"},
    {"direct", "downsampling", "phases", "input=2x2x4x30x41 filter=1x10x18 stride=2x10x9 padding=0x1x5 bias=yes dtype=float16 layout=last"},
    {"direct", "taps_left_over", "phases", "input=2x2x75 filter=23 stride=10 padding=3 bias=yes pass=grad_weight"},
    {"direct", "upsampling_weight", "phases", "input=1x8x1x2 filter=2x33 stride=3x16 padding=0x1:34 transposed=yes output_padding=0x15 mode=convolution dtype=float16 layout=last pass=grad_weight"},
    {"direct", "transposed_multiplier", "phases", "input=2x2x4 filter=18 stride=9 multiplier=3 transposed=yes pass=grad_input"},
    {"direct", "pieces", "pieces", "input=1x2x3x90 filter=2x70 padding=1x20 bias=yes residual=yes activation=silu alpha=0.5 gamma=2"},
    {"direct", "widened_pieces", "widened pieces", "input=1x2x130 filter=100 padding=3 dtype=bfloat16 pass=grad_input"},
    {"direct", "weight_pieces", "pieces", "input=1x1x1100 filter=1030 bias=yes pass=grad_weight"},
    {"direct", "slices", "pieces", "input=5x2x200 filter=70", 3000},
    {"gemm", "bank", "windows", "input=2x2x90 filter=11 stride=4 padding=2 multiplier=16 bias=yes dtype=float16"},
    {"gemm", "small_padded_bank", "padded windows", "input=2x3x90 filter=11 stride=9 padding=5 padding_mode=reflect multiplier=3 bias=yes"},
    {"gemm", "bank_input", "windows", "input=2x1x9x8 filter=3x2 stride=2 multiplier=17 dtype=float16 pass=grad_input"},
    {"gemm", "bank_weight", "windows", "input=2x2x90 filter=11 stride=4 padding=2 multiplier=16 bias=yes dtype=float16 pass=grad_weight"},
});
// clang-format on

class RestatedKernels : public TestOnExecutor<std::tuple<Executor, Restated>> {};

TEST_P(RestatedKernels, MatchTheReference) {
  const auto& [executor, row] = GetParam();
  const Depthwise problem = parse_depthwise(row.line);
  const Options options{.algorithm = row.algorithm, .workspace_limit = row.workspace_limit};
  const Offer offer = offers_for(problem, card_of(executor), options, SIZE_MAX).front();
  const auto& schedules = std::get<std::vector<Schedule>>(offer.verdict);
  const auto schedule =
      std::ranges::find_if(schedules, [&](const Schedule& one) { return one.label.starts_with(row.label); });
  ASSERT_NE(schedule, schedules.end()) << schedules.front().label;
  EXPECT_LE(schedule->workspace_bytes, row.workspace_limit);
  for (const Data data : {Data::integers, Data::random, Data::non_finite}) {
    EXPECT_TRUE(matches_reference(problem, *schedule, data, executor));
  }
}

std::string name_of_row(const ::testing::TestParamInfo<std::tuple<Executor, Restated>>& info) {
  return std::get<Restated>(info.param).name;
}

auto rows_on(Executor executor) {
  return ::testing::Combine(::testing::Values(executor), ::testing::ValuesIn(restated));
}

INSTANTIATE_TEST_SUITE_P(Emulated, RestatedKernels, rows_on(Executor::emulator), name_of_row);
INSTANTIATE_TEST_SUITE_P(OnGpu, RestatedKernels, rows_on(Executor::gpu), name_of_row);

}  // namespace
}  // namespace chanwise::testing
