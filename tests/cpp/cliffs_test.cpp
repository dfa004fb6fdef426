// No kind of layer that people use may be left to the general kernels at a high cost. This only plans.
#include <gtest/gtest.h>

#include <array>
#include <string>

#include "harness.h"
#include "plan/problem.h"

namespace chanwise::testing {
namespace {

constexpr double brief_us = 200;

// clang-format off
constexpr std::array on_fast_kernels{
    "causal input=8x4096x4096 filter=17 bias=yes activation=silu",
    "causal input=8x1024x4096 filter=32 seq_idx=yes weight.dtype=float32",
    "causal input=1x1024x32768 filter=31 sequences=20 activation=silu",
    "causal input=2x4096x8192 filter=128 input_gate=yes output_gate=yes",
    "causal input=8x1024x4096 filter=64 activation=silu initial_states=yes final_states=yes",
    "causal input=8x1024x4001 filter=19 dilation=9 activation=silu",
    "depthwise input=16x256x16000 filter=251 padding=same",
    "depthwise input=8x2x441000 filter=2049 padding=same",
    "depthwise input=16x256x16000 filter=3 dilation=2048 padding=same",
    "depthwise input=16x256x16000 filter=31 dilation=64 padding=same",
    "depthwise input=16x256x16000 filter=127 padding=same padding_mode=reflect",
    "depthwise input=32x1x160000 filter=251 multiplier=80",
    "depthwise input=32x1x160000 filter=400 stride=160 multiplier=402",
    "depthwise input=64x1x64x1000 filter=1x125 multiplier=8 padding=same",
    "depthwise input=64x1x224x224 filter=16x16 stride=16 multiplier=768 bias=yes",
    "depthwise input=4x3x2048x2048 filter=101x101 padding=same",
    "depthwise input=4x3x2048x2048 filter=1x301 padding=same",
    "depthwise input=1x64x255x255 filter=127x127",
    "depthwise input=16x21x64x64 filter=64x64 stride=32 transposed=yes",
    "depthwise input=16x256x32x32 filter=16x16 stride=8 transposed=yes bias=yes",
    "depthwise input=8x3x1024x1024 filter=16x16 stride=16",
    "depthwise input=8x32x512x512 filter=33x33 stride=8",
    "depthwise input=32x64x56x56 filter=4x4 stride=2 transposed=yes multiplier=4",
    "depthwise input=32x256x64x64 filter=31x31 padding=same padding_mode=reflect",
    "depthwise input=32x256x64x64 filter=13x13 padding=same padding_mode=replicate",
    "depthwise input=2x32x96x96x96 filter=21x21x21",
    "depthwise input=2x32x12x12x12 filter=16x16x16 stride=8 transposed=yes",
    "local_share input=256x256x24x24 outputs=256 filter=1 tiles=3 groups=64",
    "local_share input=64x128x48x48 outputs=128 filter=3 padding=1 tiles=3 groups=128",
    "local_share input=257x4x192x192 outputs=4 filter=3 padding=1 tiles=3",
    "local_share input=64x8x192x192 outputs=8 filter=3 padding=1 tiles=3",
};

// Each result has a few terms, so one thread for each can be faster than copying the input.
constexpr std::array with_large_strides{
    "depthwise input=16x256x16000 filter=20 stride=10",
    "depthwise input=16x256x16000 filter=25 stride=12",
    "depthwise input=16x256x100 filter=400 stride=160 transposed=yes bias=yes",
    "depthwise input=8x32x512x512 filter=14x14 stride=14",
    "depthwise input=8x32x512x512 filter=31x31 stride=16",
    "depthwise input=2x32x96x96x96 filter=16x16x16 stride=16",
    "depthwise input=8x32x512x512 filter=16x16 stride=16 multiplier=8",
};
// clang-format on

// Every pass, in two types and both layouts.
void for_each_choice(const std::string& layer, auto judge) {
  for (const char* format : {"float32", "float32 layout=last", "bfloat16", "bfloat16 layout=last"}) {
    for (const Problem& pass : all_passes(parse_problem(layer + " dtype=" + format))) {
      SCOPED_TRACE(to_string(pass));
      const Choice choice = choose(pass, &h100, {});
      const Work work = least_work(pass);
      EXPECT_LE(static_cast<double>(choice.schedule.workspace_bytes), work.bytes + workspace_allowance);
      // Without tensor cores.
      const double floor_us = std::max(work.bytes / h100.bytes_per_us,
                                       work.multiply_adds / (128 * h100.multiprocessors * h100.cycles_per_us));
      if (choice.schedule.estimate_us > brief_us) judge(choice, choice.schedule.estimate_us / floor_us);
    }
  }
}

TEST(Cliffs, UnusualLayersRunOnFastKernels) {
  for (const char* layer : on_fast_kernels) {
    for_each_choice(layer, [](const Choice& choice, double floors) {
      EXPECT_NE(choice.algorithm, "general");
      EXPECT_LT(floors, 25);
    });
  }
}

TEST(Cliffs, ALargeStrideCostsFewPassesOverTheImages) {
  for (const char* layer : with_large_strides) {
    for_each_choice(layer, [](const Choice& /*choice*/, double floors) { EXPECT_LT(floors, 30); });
  }
}

TEST(Cliffs, AWideFilterInFloat64RunsInPieces) {
  for (const Problem& pass : all_passes(parse_problem("depthwise input=4x3x1024x1024 filter=51x51 dtype=float64"))) {
    EXPECT_EQ(choose(pass, &h100, {}).algorithm, "direct") << to_string(pass);
  }
}

}  // namespace
}  // namespace chanwise::testing
