// The causal problems: their lines, their errors, and their kernels against the reference, on the CPU, in the emulator
// and on a GPU where there is one. tests/python/torch/ops/test_causal.py checks the reference itself. A fixed bug adds
// a row.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <set>
#include <string>
#include <tuple>
#include <vector>

#include "cpu_test_support.h"
#include "harness.h"
#include "ops/causal/problem.h"
#include "plan/choice.h"
#include "plan/problem.h"
#include "runtime/sources.h"

namespace chanwise::testing {
namespace {

// clang-format off
constexpr auto cases = std::to_array<Case>({
    {"general", "states", "causal input=2x3x9 filter=20 bias=yes activation=silu initial_states=yes final_states=yes dtype=float64"},
    {"general", "seq_idx", "causal input=2x2x700 filter=3 bias=yes seq_idx=yes seq_idx.strides=1,2 input.strides=1,-2,5"},
    {"general", "packed", "causal input=1x3x40 filter=3 sequences=9 initial_states=yes final_states=yes layout=last"},
    {"general", "seq_idx_states", "causal input=19x2x7 filter=6 activation=silu seq_idx=yes seq_idx.dtype=int64 initial_states=yes"},
    {"general", "narrow_states", "causal input=1x3x20 filter=3 sequences=4 cu_seqlens.dtype=int64 final_states=yes state.dtype=bfloat16"},
    {"general", "sigmoid", "causal input=9x2x7 filter=3 activation=sigmoid seq_idx=yes"},
    {"general", "no_sequences", "causal input=1x3x5 filter=3 sequences=0 bias=yes"},
    {"general", "no_steps", "causal input=2x3x0 filter=3 initial_states=yes final_states=yes"},
    {"general", "no_channels", "causal input=2x0x5 filter=3"},

    {"streaming", "rows", "causal input=3x2x520 filter=4 bias=yes activation=silu dtype=bfloat16 weight.dtype=float32"},
    {"streaming", "rows_shared_among_lanes", "causal input=3x2x1096 filter=7 bias=yes activation=silu dtype=bfloat16"},
    {"streaming", "rows_shared_among_three_lanes", "causal input=37x2x21 filter=10 activation=gelu initial_states=yes output_gate=yes"},
    {"streaming", "rows_states", "causal input=3x2x43 filter=4 bias=yes initial_states=yes final_states=yes dtype=float16"},
    {"streaming", "rows_shorter_than_filter", "causal input=3x2x2 filter=4 initial_states=yes final_states=yes dtype=float16"},
    {"streaming", "rows_relu", "causal input=3x4x49 filter=1 bias=yes activation=relu dtype=float16 weight.dtype=float32"},
    {"streaming", "columns_relu", "causal input=3x24x49 filter=1 bias=yes activation=relu dtype=float16 weight.dtype=float32 layout=last"},
    {"streaming", "rows_seq_idx", "causal input=2x2x139 filter=3 bias=yes activation=silu seq_idx=yes"},
    {"streaming", "rows_seq_idx_states", "causal input=9x2x35 filter=4 bias=yes seq_idx=yes initial_states=yes dtype=bfloat16 state.dtype=float32"},
    {"streaming", "rows_packed", "causal input=1x2x96 filter=6 sequences=12 initial_states=yes final_states=yes dtype=bfloat16"},
    {"streaming", "columns", "causal input=2x24x150 filter=4 bias=yes activation=silu dtype=bfloat16 layout=last input.strides=9600,1,64"},
    {"streaming", "columns_states", "causal input=2x6x40 filter=16 initial_states=yes final_states=yes layout=last weight.dtype=float16"},
    {"streaming", "columns_packed", "causal input=1x8x130 filter=4 bias=yes activation=silu sequences=9 initial_states=yes dtype=float16 layout=last"},
    {"streaming", "columns_seq_idx_states", "causal input=9x8x21 filter=5 bias=yes activation=silu seq_idx=yes seq_idx.dtype=int64 initial_states=yes layout=last"},
    {"streaming", "rows_sigmoid", "causal input=9x2x35 filter=3 bias=yes activation=sigmoid seq_idx=yes"},
    {"streaming", "columns_sigmoid", "causal input=9x8x21 filter=3 activation=sigmoid seq_idx=yes layout=last"},
    {"streaming", "rows_gelu", "causal input=2x2x139 filter=4 bias=yes activation=gelu dtype=bfloat16"},
    {"streaming", "columns_relu6", "causal input=3x24x49 filter=1 bias=yes activation=relu6 dtype=float16 weight.dtype=float32 layout=last"},
    {"streaming", "columns_short_sequences", "causal input=37x2x5 filter=3 bias=yes layout=last"},
    {"streaming", "columns_one_tap", "causal input=2x3x33 filter=1 bias=yes seq_idx=yes dtype=float16 layout=last"},

    {"tiled", "long_filter", "causal input=2x9x600 filter=37 bias=yes activation=silu dtype=bfloat16 weight.dtype=float32"},

    {"update", "one_step", "causal_update input=3x50x1 filter=4 slots=4 bias=yes activation=silu dtype=bfloat16 weight.dtype=float32"},
    {"update", "more_steps_than_slots", "causal_update input=3x5x7 filter=4 slots=3 layout=last"},
    {"update", "ring", "causal_update input=9x3x2 filter=4 slots=5 cache_seqlens=yes rows=12 bias=yes"},
    {"update", "ring_one_step", "causal_update input=9x3x1 filter=3 slots=2 cache_seqlens=yes dtype=float16"},
    {"update", "ring_overrun", "causal_update input=9x3x8 filter=4 slots=3 cache_seqlens=yes"},
    {"update", "wide_state", "causal_update input=3x50x1 filter=4 slots=4 bias=yes dtype=bfloat16 state.dtype=float32"},
    {"update", "wide_indices", "causal_update input=9x3x2 filter=4 slots=5 cache_seqlens=yes rows=12 cache_seqlens.dtype=int64 state_indices.dtype=int64 state.dtype=float16"},
    {"update", "sigmoid", "causal_update input=9x3x2 filter=4 slots=5 rows=12 activation=sigmoid"},
    {"update", "long_filter", "causal_update input=6x3x2 filter=21 slots=23 rows=7 state.strides=1,-7,21 dtype=float64"},
    {"update", "no_slots", "causal_update input=2x3x2 filter=1 slots=0 cache_seqlens=yes dtype=float16"},
});

// Nothing that these add depends on the width of a warp.
constexpr auto further_cases = std::to_array<Case>({
    {"general", "gated", "causal input=1x3x40 filter=3 dilation=2 bias=yes activation=silu sequences=4 initial_states=yes final_states=yes input_gate=yes output_gate=yes residual=yes adds_input=yes"},
    {"streaming", "columns_gated", "causal input=2x16x70 filter=3 input_gate=yes output_gate=yes dtype=bfloat16 weight.dtype=float32 layout=last input.strides=3360,1,48"},
    {"streaming", "columns_dilated", "causal input=2x6x71 filter=4 dilation=3 activation=silu adds_input=yes initial_states=yes final_states=yes layout=last"},
    {"streaming", "columns_dilated_gated", "causal input=5x2x45 filter=3 dilation=4 bias=yes seq_idx=yes input_gate=yes output_gate=yes residual=yes layout=last"},
    {"streaming", "rows_gated", "causal input=2x2x139 filter=3 bias=yes activation=silu input_gate=yes output_gate=yes output_gate.alignment=2 residual=yes initial_states=yes dtype=float16"},
    {"streaming", "rows_dilated", "causal input=2x2x136 filter=4 dilation=3 adds_input=yes seq_idx=yes dtype=bfloat16"},
    {"streaming", "rows_far_apart", "causal input=2x2x140 filter=3 dilation=16 activation=silu input_gate=yes initial_states=yes final_states=yes"},
    {"streaming", "rows_far_apart_unaligned", "causal input=1x2x150 filter=3 dilation=11 sequences=3 output_gate=yes dtype=float16"},
    {"streaming", "dilation_beyond_the_end", "causal input=2x2x9 filter=3 dilation=20 initial_states=yes final_states=yes"},
    {"tiled", "last_states", "causal input=2x20x150 filter=70 initial_states=yes final_states=yes dtype=float16 layout=last"},
    {"tiled", "dilated_seq_idx_gated", "causal input=2x3x331 filter=18 dilation=3 bias=yes activation=silu seq_idx=yes initial_states=yes input_gate=yes output_gate=yes residual=yes adds_input=yes"},
    {"tiled", "phases_packed", "causal input=1x6x400 filter=17 dilation=2 bias=yes sequences=3 layout=last"},
    {"depthwise", "long_filter", "causal input=2x3x150 filter=21 bias=yes final_states=yes weight.strides=1,-3"},
    {"depthwise", "longer_than_signal", "causal input=3x16x4 filter=51 dtype=bfloat16"},
    {"depthwise", "dilated", "causal input=2x8x50 filter=3 dilation=7 dtype=float16 layout=last"},
    {"update", "gated", "causal_update input=9x3x4 filter=3 dilation=2 slots=5 cache_seqlens=yes rows=12 input_gate=yes output_gate=yes residual=yes"},
});

// The CPU's kernels take those above too.
constexpr auto cpu_lines = std::to_array({
    "causal input=2x35x515 filter=5 bias=yes activation=silu initial_states=yes final_states=yes dtype=float64",
    "causal input=2x300x66 filter=4 bias=yes initial_states=yes final_states=yes layout=last",
    "causal input=2x18x200 filter=9 bias=yes seq_idx=yes layout=last dtype=bfloat16 weight.dtype=float32",
    "causal input=1x17x600 filter=70 sequences=2 final_states=yes layout=last",
    "causal input=1x16x3000 filter=2 sequences=90 initial_states=yes final_states=yes",
    "causal input=3x18x600 filter=9 activation=silu seq_idx=yes seq_idx.dtype=int64 initial_states=yes",
    "causal input=1x18x700 filter=3 dilation=40 sequences=3 initial_states=yes final_states=yes input_gate=yes output_gate=yes adds_input=yes layout=last",
    "causal input=2x3x0 filter=3 seq_idx=yes initial_states=yes",
    "causal input=0x3x5 filter=3 bias=yes",
    "causal_update input=70x33x1 filter=4 slots=4 layout=last state.strides=132,1,33",
    "causal_update input=5x20x40 filter=4 slots=37 cache_seqlens=yes rows=6 bias=yes activation=silu",
});
// clang-format on

// The case's problem and, if it has one, its backward pass.
std::vector<Problem> problems_of(const Case& row) {
  const Problem forward = parse_problem(row.line);
  const auto* causal = std::get_if<Causal>(&forward);
  if (causal == nullptr) return {forward};
  const std::string states = causal->final_states || causal->seq_idx ? " grad_initial_states=yes" : "";
  return {forward, parse_problem(row.line + states + " pass=backward")};
}

std::vector<Schedule> schedules_of(const Problem& problem, const Gpu& gpu, const Options& options) {
  Offer offer = offers_for(problem, &gpu, options, SIZE_MAX).front();
  return std::get<std::vector<Schedule>>(std::move(offer.verdict));
}

class CausalKernels : public TestOnExecutor<std::tuple<Executor, Case>> {};

TEST_P(CausalKernels, MatchTheReference) {
  const auto& [executor, row] = GetParam();
  const Gpu& gpu = *card_of(executor);
  for (const Problem& problem : problems_of(row)) {
    EXPECT_EQ(parse_problem(to_string(problem)), problem);
    const std::vector<Schedule> schedules = schedules_of(problem, gpu, {.algorithm = row.algorithm});
    for (const Data data : {Data::integers, Data::random, Data::non_finite}) {
      EXPECT_TRUE(matches_reference(problem, schedules.front(), data, executor));
    }
    // Each tile of the tiled kernels takes long to compile for the emulator.
    const bool all = executor == Executor::gpu || std::string_view(row.algorithm) != "tiled";
    for (const Schedule& other : std::span(schedules).last(all ? schedules.size() - 1 : 1)) {
      EXPECT_TRUE(matches_reference(problem, other, Data::integers, executor));
    }
  }
}

std::string name_of(const ::testing::TestParamInfo<std::tuple<Executor, Case>>& info) {
  const Case& row = std::get<Case>(info.param);
  return std::string(row.algorithm) + "_" + row.name;
}

std::vector<Case> cases_for(Executor executor) {
  std::vector<Case> rows(cases.begin(), cases.end());
  if (executor != Executor::amd_wave32 && executor != Executor::amd_wave64) {
    rows.insert(rows.end(), further_cases.begin(), further_cases.end());
  }
  return rows;
}

auto all_on(Executor executor) {
  return ::testing::Combine(::testing::Values(executor), ::testing::ValuesIn(cases_for(executor)));
}

INSTANTIATE_TEST_SUITE_P(Emulated, CausalKernels, all_on(Executor::emulator), name_of);
INSTANTIATE_TEST_SUITE_P(EmulatedWave32, CausalKernels, all_on(Executor::amd_wave32), name_of);
INSTANTIATE_TEST_SUITE_P(EmulatedWave64, CausalKernels, all_on(Executor::amd_wave64), name_of);
INSTANTIATE_TEST_SUITE_P(OnGpu, CausalKernels, all_on(Executor::gpu), name_of);

class CausalVectors : public OnEachTarget {};

TEST_P(CausalVectors, MatchTheReference) {
  std::vector<Case> rows = cases_for(Executor::cpu);
  for (const char* line : cpu_lines) rows.push_back({.line = line});
  for (const Case& row : rows) {
    for (const Problem& problem : problems_of(row)) {
      for (const Data data : {Data::integers, Data::random, Data::non_finite}) {
        EXPECT_TRUE(matches_reference(problem, schedule_of(problem), data, Executor::cpu));
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Cpu, CausalVectors, ::testing::ValuesIn(targets()),
                         [](const auto& info) { return info.param; });

// The results are unspecified, but the emulator throws at any access out of bounds, and a stray write fails anywhere.
TEST(Causal, DisorderedCuSeqlensStayInBounds) {
  for (const Problem& problem : problems_of(
           {.line = "causal input=1x3x40 filter=3 sequences=5 initial_states=yes final_states=yes layout=last"})) {
    std::vector<Values> given = made_up(problem, Data::integers);
    given[causal::cu_seqlens_slot] = {30, std::numeric_limits<int>::max(), 2, 39, std::numeric_limits<int>::min(), 41};
    const std::vector<Values> wanted = reference_of(std::get<Causal>(problem), given);
    const auto any = [](std::size_t, std::size_t) { return Leeway{1e30, true}; };
    EXPECT_TRUE(turns_into(problem, choose(problem, nullptr, {}).schedule, Executor::cpu, given, wanted, any));
    for (const char* algorithm : {"general", "streaming"}) {
      const Schedule schedule = schedules_of(problem, h100, {.algorithm = algorithm}).front();
      EXPECT_TRUE(turns_into(problem, schedule, Executor::emulator, given, wanted, any));
    }
  }
}

TEST(Causal, KeepsToAWorkspaceLimit) {
  const Problem problem = parse_problem("causal input=64x64x4096 filter=4 seq_idx=yes pass=backward");
  for (const std::size_t limit : {0, 1 << 19, (1 << 19) + 3000}) {
    EXPECT_LE(choose(problem, &h100, {.workspace_limit = limit}).schedule.workspace_bytes, limit);
  }
}

TEST(Causal, SequenceLengthsShareKernels) {
  const std::string causal = "causal activation=silu";
  const std::string plain = "depthwise padding=3";
  for (const std::string& words :
       {causal, causal + " pass=backward", plain, plain + " pass=grad_input", plain + " pass=grad_weight"}) {
    for (const char* layout : {" layout=first", " layout=last"}) {
      std::set<std::string> kernels;
      for (int index = 0; index < 200; ++index) {
        const std::string steps = std::to_string(1 + index * index / 3 + index);
        const Problem problem = parse_problem(
            std::string(words).append(layout).append(" filter=4 dtype=bfloat16 input=4x768x").append(steps));
        for (const Launch& launch : choose(problem, &h100, {}).schedule.launches) {
          kernels.insert(std::string(launch.kernel.entry) + translation_unit(launch.kernel));
        }
      }
      EXPECT_LE(kernels.size(), 12) << words << layout;
    }
  }
}

TEST(Causal, ShortFiltersStreamAndDecodingIsOneLaunch) {
  for (const char* words : {"", " layout=last", " pass=backward", " layout=last pass=backward"}) {
    const Problem problem = parse_problem(std::string("causal input=2x768x999 filter=4 dtype=float16") + words);
    EXPECT_EQ(choose(problem, &h100, {}).algorithm, "streaming") << words;
  }
  const Problem update = parse_problem("causal_update input=64x768x1 filter=4 slots=4 cache_seqlens=yes rows=99");
  EXPECT_EQ(choose(update, &h100, {}).schedule.launches.size(), 1);
}

TEST(Causal, DilatedGatedAndLongFiltersHaveFastKernels) {
  for (const std::string words :
       {"filter=3 input_gate=yes output_gate=yes weight.dtype=float32",
        "filter=4 dilation=3 activation=silu adds_input=yes seq_idx=yes",
        "filter=7 dilation=9 bias=yes weight.dtype=float32", "filter=3 dilation=512 residual=yes",
        "filter=16 dilation=64", "filter=32 bias=yes", "filter=128"}) {
    for (const char* more : {"", " layout=last", " pass=backward", " layout=last pass=backward"}) {
      const Choice choice = choose(parse_problem("causal input=8x768x4001 dtype=bfloat16 " + words + more), &h100, {});
      EXPECT_NE(choice.algorithm, "general") << words << more;
      EXPECT_TRUE(choice.schedule.fast) << words << more;
    }
  }
}

TEST(Causal, ALongFilterGoesOnFromItsStates) {
  const Problem problem =
      parse_problem("causal input=2x3x90 filter=21 activation=silu initial_states=yes final_states=yes");
  const Schedule schedule = schedules_of(problem, h100, {.algorithm = "depthwise"}).front();
  EXPECT_TRUE(matches_reference(problem, schedule, Data::random, Executor::emulator));
}

TEST(Causal, ErrorsNameTheirCause) {
  const std::vector<std::pair<const char*, const char*>> rows{
      {"causal input=2x3 filter=4", "batch x channels x steps"},
      {"causal input=2x3x9 filter=0", "at least 1"},
      {"causal input=2x3x9 filter=4 dilation=0", "dilation must be from 1"},
      {"causal_update input=2x3x1 filter=4 dilation=3 slots=8", "at least 9 slots"},
      {"causal input=2x3x9 filter=4 dtype=int32", "floating-point"},
      {"causal input=2x3x9 filter=4 weight.dtype=float64", "float64 mixes with no other"},
      {"causal input=2x3x9 filter=4 seq_idx=yes final_states=yes", "seq_idx goes with neither"},
      {"causal input=2x3x9 filter=4 seq_idx=yes seq_idx.dtype=int16", "must have int32 or int64"},
      {"causal_update input=2x3x1 filter=4 slots=3 state.dtype=float64", "and the state float64"},
      {"causal input=2x3x9 filter=4 sequences=2", "batch of 1"},
      {"causal input=2x3x9 filter=4 pass=backward grad_input.strides=0,9,1", "grad_input is written"},
      {"causal_update input=2x3x1 filter=4 slots=2", "at least 3 slots"},
      {"causal_update input=2x3x1 filter=4 slots=3 state.strides=0,3,1", "state is written"},
      {"depthwise input=2x3x9 filter=4 dtype=int32", "floating-point"},
  };
  for (const auto& row : rows) {
    EXPECT_THAT([&] { parse_problem(row.first); },
                ::testing::ThrowsMessage<InvalidArgument>(::testing::HasSubstr(row.second)));
  }
}

}  // namespace
}  // namespace chanwise::testing
