// The lookups and their pyramid against the reference: in the emulator, on a GPU where there is one, and on each
// instruction set of the CPU. A fixed bug adds a row.
#include <gtest/gtest.h>

#include <array>
#include <string>
#include <tuple>

#include "cpu_test_support.h"
#include "harness.h"

namespace chanwise::testing {
namespace {

// clang-format off
constexpr auto cases = std::to_array<Case>({
    {"pyramid", "first", "pyramid input=2x35x9x19 dtype=float16"},
    {"pyramid", "stereo_backward", "pyramid input=1x5x3x21 levels=6 stereo=yes layout=last pass=backward dtype=float64"},
    {"pyramid", "backward", "pyramid input=1x33x11x14 levels=3 pass=backward"},

    {"volume_lookup", "groups", "volume_lookup input=2x3x21x3x5 levels=3 dtype=bfloat16"},
    {"volume_lookup", "backward", "volume_lookup input=1x2x37x3x5 radius=2 coords.dtype=float64 grad_volume=yes grad_coords=yes grad_volume.strides=0,555,1,185,37"},

    {"lookup", "raft", "lookup input=1x64x15x18 dtype=float16 layout=last"},
    {"lookup", "raft_backward", "lookup input=1x40x9x10 levels=3 radius=2 dtype=bfloat16 layout=last pass=backward"},
    {"lookup", "stereo", "lookup input=2x13x3x23 second=3x70 stereo=yes output.dtype=float32 dtype=float16 grad_first=yes grad_pyramid=yes grad_coords=yes"},
    {"lookup_split", "slabs", "lookup input=1x260x3x6 second=9x7 levels=2 radius=1 normalize=no"},
    {"lookup_split", "parts", "lookup input=1x8x34x40 second=17x6 levels=2 radius=1 layout=last grad_pyramid=yes"},
    {"lookup_direct", "sparse", "lookup input=2x5x2x3 second=40x70 radius=1 coords.dtype=float16 first.strides=0,1,-50,5 pyramid.strides=1,7500,2"},
    {"lookup_direct", "float64", "lookup input=1x6x7x9 second=5x11 radius=3 dtype=float64 coords.dtype=float32 grad_first=yes grad_pyramid=yes grad_coords=yes"},
});

// Too slow for the emulator, or only of other sizes.
constexpr auto more_cases = std::to_array<Case>({
    {"lookup", "raft", "lookup input=2x256x46x62 dtype=bfloat16"},
    {"lookup", "raft_backward", "lookup input=1x256x46x62 dtype=float16 layout=last pass=backward"},
    {"lookup_split", "raft", "lookup input=1x256x46x62 layout=last"},
    {"lookup_split", "many_pixels", "lookup input=1x4x100x130 levels=5 radius=1 grad_first=yes grad_pyramid=yes grad_coords=yes"},
    {"lookup_direct", "slabs", "lookup input=1x300x17x20 layout=last grad_first=yes grad_pyramid=yes grad_coords=yes"},
    {"lookup_direct", "wide_window", "lookup input=1x8x9x11 second=40x37 levels=2 radius=15"},
    {"lookup_direct", "eight_levels", "lookup input=1x2x9x11 second=300x140 levels=8 radius=0 pass=backward"},
    {"lookup_direct", "no_images", "lookup input=0x4x5x6 pass=backward"},
    {"lookup_direct", "no_channels", "lookup input=2x0x5x6"},
    {"lookup_direct", "no_pixels", "lookup input=2x4x0x6 second=9x9 pass=backward"},
    {"lookup_direct", "nothing_to_see", "lookup input=2x4x5x6 second=0x3 grad_first=yes grad_pyramid=yes grad_coords=yes"},
    {"pyramid", "eight_levels", "pyramid input=1x3x130x260 levels=8 dtype=bfloat16 layout=last"},
    {"volume_lookup", "no_depth", "volume_lookup input=1x2x0x3x5"},
});
// clang-format on

using Parameters = std::tuple<Executor, Case>;

class LookupKernels : public TestOnExecutor<Parameters> {};

TEST_P(LookupKernels, MatchTheReference) {
  const auto& [executor, row] = GetParam();
  check_schedules(parse_problem(row.line), row.algorithm, executor, executor == Executor::gpu ? 2 : 0);
}

std::string name_of(const ::testing::TestParamInfo<Parameters>& info) {
  const Case& row = std::get<Case>(info.param);
  return std::string(row.algorithm) + "_" + row.name;
}

auto all_on(Executor executor, const auto& rows) {
  return ::testing::Combine(::testing::Values(executor), ::testing::ValuesIn(rows));
}

INSTANTIATE_TEST_SUITE_P(Emulated, LookupKernels, all_on(Executor::emulator, cases), name_of);
INSTANTIATE_TEST_SUITE_P(OnGpu, LookupKernels, all_on(Executor::gpu, cases), name_of);
INSTANTIATE_TEST_SUITE_P(MoreOnGpu, LookupKernels, all_on(Executor::gpu, more_cases), name_of);

class LookupVectors : public OnEachTarget {};

TEST_P(LookupVectors, MatchTheReference) {
  for (const Case& row : cases) check_schedules(parse_problem(row.line), GetParam(), Executor::cpu);
  for (const Case& row : more_cases) {
    if (!std::string_view(row.name).starts_with("raft"))
      check_schedules(parse_problem(row.line), GetParam(), Executor::cpu);
  }
}

INSTANTIATE_TEST_SUITE_P(Cpu, LookupVectors, ::testing::ValuesIn(targets()));

}  // namespace
}  // namespace chanwise::testing
