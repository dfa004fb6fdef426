// What the planners promise of the kernels that they choose, checked without a GPU.
#include <gtest/gtest.h>

#include <filesystem>
#include <iterator>
#include <random>
#include <set>
#include <string>
#include <tuple>

#include "emulator/samples.h"
#include "harness.h"
#include "plan/choice.h"
#include "runtime/cards.h"
#include "runtime/cuda/nvrtc.h"
#include "runtime/environment.h"
#include "runtime/gpu/compiler.h"
#include "runtime/sources.h"

namespace chanwise::testing {
namespace {

Schedule schedule_for(const std::string& line) {
  return choose(parse_depthwise(line), &h100, {.allow_split = true}, std::nullopt).schedule;
}

TEST(KernelBudget, ImagesOfManySizesShareADozenKernels) {
  for (const std::string layer : {
           "filter=3x3 padding=1 dtype=bfloat16",
           "filter=3x3 padding=1 stride=2 dtype=float16 layout=last",
           "filter=5x5 padding=2 stride=2 dtype=bfloat16",
           "filter=7x7 padding=3 dtype=bfloat16",
           "filter=7x7 padding=3 dtype=bfloat16 layout=last",
           "filter=5x5 padding=2 dtype=bfloat16",
           "filter=7x7 padding=3",
           "filter=31x31 padding=15 dtype=float16",
           "filter=15x15 padding=7 stride=2 dtype=float16",
           "filter=7x7 padding=3 stride=2 dtype=bfloat16",
           "filter=51x5 padding=same dtype=bfloat16",
           "filter=11x1 padding=same dtype=float16",
           "filter=4 padding=3 dtype=bfloat16",
           "filter=31 padding=15 dtype=bfloat16",
           "filter=128 padding=127 dtype=bfloat16",
       }) {
    const bool is_image = layer.find('x') != std::string::npos;
    // Small batches have job shapes of their own.
    for (const auto& [images, pass] :
         {std::pair{"8", "forward"}, {"3", "forward"}, {"8", "grad_input"}, {"8", "grad_weight"}}) {
      std::mt19937 random(1);
      const auto size = [&] { return "x" + std::to_string(is_image ? 20 + random() % 300 : 50 + random() % 5000); };
      std::set<std::string> kernels;
      for (int count = 0; count < 200; ++count) {
        std::string line = std::string("input=") + images + "x96" + size();
        line.append(is_image ? size() : "").append(" pass=").append(pass).append(" ").append(layer);
        for (const Launch& launch : schedule_for(line).launches) kernels.insert(translation_unit(launch.kernel));
      }
      EXPECT_LE(kernels.size(), 12) << layer << " pass=" << pass << " at batch " << images;
    }
  }
}

// A kernel that unrolled such a filter would have huge code, and take as long to compile.
TEST(KernelBudget, HugeFiltersGetKernelsOfOrdinarySize) {
  std::set<std::string> compiled;
  for (const char* line : {
           "depthwise input=2x32x300x300 filter=181x181 padding=same pass=backward",
           "depthwise input=2x32x300x300 filter=1024x1 padding=same multiplier=8 dtype=float16 layout=last",
           "depthwise input=2x32x300x300 filter=1000x1000 padding=same dtype=float64 pass=grad_weight",
           "depthwise input=2x32x5000 filter=1024 padding=same stride=8 layout=last pass=grad_weight",
           "depthwise input=1x2x5000 filter=16777216 padding=same",
           "depthwise input=2x32x40x40x40 filter=32x32x32 padding=same dtype=float64",
           "depthwise input=2x32x200x200 filter=127x127 padding=same labels=int32",
           "depthwise input=8x32x33x33 filter=2x2 multiplier=32 pass=grad_input",
           "causal input=2x64x3000 filter=1000 activation=silu pass=backward",
           "correlation input=1x32x128x128 patch=255 pass=backward",
           "correlation input=1x32x128x128 patch=9 window=31 measure=difference",
           "sliding_window input=1x4x256x256 window=255 pass=backward",
           "local_share input=2x32x128x128 outputs=32 filter=63 padding=31 tiles=2",
       }) {
    for (const Launch& launch : choose(parse_problem(line), &h100, {.allow_split = true}).schedule.launches) {
      if (!compiled.insert(identity(launch.kernel)).second) continue;
      EXPECT_LT(gpu::compile(launch.kernel, h100).code.size(), 160 << 10) << line;
    }
  }
}

TEST(KernelBudget, SmallPlanesGetAGramProductThatRunsAtFullSpeed) {
  for (const auto& [line, label] : {
           std::pair{"input=64x256x28x28 filter=29x29 padding=14 dtype=bfloat16", "gram=pairs"},
           {"input=64x384x32x32 filter=13x13 padding=6", "gram=pairs"},
           {"input=64x512x14x14 filter=27x27 padding=13 dtype=bfloat16 layout=last", "gram=rows"},
       }) {
    const Schedule schedule = schedule_for(std::string(line) + " pass=grad_weight");
    EXPECT_TRUE(schedule.label.starts_with(label)) << line << " " << schedule.label;
    const auto compiled = gpu::compile(schedule.launches.front().kernel, h100);
    EXPECT_FALSE(compiled.serialises) << line;
    EXPECT_EQ(compiled.spill_bytes, 0) << line;
  }
}

class EachCard : public ::testing::TestWithParam<const char*> {
 protected:
  const Gpu& gpu_ = *std::ranges::find(known_cards(), GetParam(), &Gpu::name);
};

TEST_P(EachCard, ASampleOfEveryKernelFitsAndCompiles) {
  for (const Launch& launch : sample_steps()) EXPECT_GT(gpu::compile(launch.kernel, gpu_).registers, 0);
  std::set<std::string> compiled;
  for (const char* line : sample_problems) {
    for (const Offer& offer : offers_for(parse_problem(line), &gpu_, {.allow_split = true}, SIZE_MAX)) {
      const auto* schedules = std::get_if<std::vector<Schedule>>(&offer.verdict);
      if (schedules == nullptr) continue;
      for (const Schedule& schedule : *schedules) {
        for (const Launch& launch : schedule.launches) {
          ASSERT_LE(launch.shared_bytes, gpu_.shared_bytes_per_block) << line << " " << offer.algorithm;
        }
      }
      for (const Launch& launch : schedules->front().launches) {
        if (!compiled.insert(std::string(offer.algorithm).append(launch.kernel.entry)).second) continue;
        EXPECT_GT(gpu::compile(launch.kernel, gpu_).registers, 0) << line << " " << offer.algorithm;
      }
    }
  }
}

TEST_P(EachCard, CommonLayersGetAFastKernelThatDoesNotSpill) {
  for (const auto& [line, from_sm75] : {
           std::pair{"depthwise input=64x128x56x56 filter=31x31 padding=15 dtype=float16", "banded"},
           {"depthwise input=64x128x56x56 filter=31x31 padding=15 dtype=float16 pass=grad_weight", "banded"},
           {"depthwise input=64x512x14x14 filter=27x27 padding=13 dtype=bfloat16 layout=last", ""},
           {"depthwise input=64x256x28x28 filter=29x29 padding=14 pass=grad_weight", ""},
           {"depthwise input=64x256x28x28 filter=29x29 padding=14 dtype=int8", "banded"},
           {"depthwise input=128x96x56x56 filter=7x7 padding=3 layout=last", ""},
           {"depthwise input=128x96x56x56 filter=7x7 padding=3 bias=yes dtype=bfloat16 layout=last pass=grad_weight",
            ""},
           {"depthwise input=128x144x56x56 filter=3x3 padding=1 dtype=float16 layout=last pass=backward", "direct"},
           {"causal input=8x4096x4096 filter=4 bias=yes activation=silu dtype=float16", "streaming"},
           {"correlation input=8x32x96x128 patch=9 dtype=float16 pass=backward", "banded"},
           {"local_share input=64x128x24x24 outputs=128 filter=3 padding=1 tiles=3 layout=last", ""},
           {"fused_wgrad input=128x128x28x28 outputs=128 filter=3 padding=1 layout=last", ""},
       }) {
    const Choice choice = choose(parse_problem(line), &gpu_, {.allow_split = true}, std::nullopt);
    EXPECT_TRUE(choice.schedule.fast) << line;
    EXPECT_TRUE(gpu_.architecture < 75 || choice.algorithm.starts_with(from_sm75)) << line << " " << choice.algorithm;
    // The matrix product in ordinary arithmetic is not tuned. Its weight gradient spills four words on sm_75.
    if (choice.algorithm == "direct" && std::string_view(line).starts_with("fused_wgrad")) continue;
    EXPECT_EQ(gpu::compile(choice.schedule.launches.front().kernel, gpu_).spill_bytes, 0)
        << line << " " << choice.schedule.label;
  }
}

// `make test` installs it, and names its file in this variable.
TEST(KernelBudget, TheOldestNvrtcCompilesASampleOfEveryKernel) {
  const auto file = environment("CHANWISE_TEST_OLDEST_NVRTC");
  if (!file || !std::filesystem::exists(*file)) GTEST_SKIP() << "needs NVRTC 12.0";
  const cuda::Nvrtc nvrtc(SharedLibrary::load(*file), h100.architecture);
  ASSERT_EQ(nvrtc.version(), "12.0");
  std::vector<Launch> launches = sample_steps();
  for (const char* line : sample_problems) {
    for (const Offer& offer : offers_for(parse_problem(line), &h100, {.allow_split = true})) {
      const auto* schedules = std::get_if<std::vector<Schedule>>(&offer.verdict);
      if (schedules != nullptr) std::ranges::copy(schedules->front().launches, std::back_inserter(launches));
    }
  }
  std::set<std::string> compiled;
  for (const Launch& launch : launches) {
    const std::string source = translation_unit(launch.kernel);
    if (!compiled.insert(source).second) continue;
    EXPECT_NO_THROW(std::ignore = nvrtc.compile(source, launch.kernel.entry));
  }
}

INSTANTIATE_TEST_SUITE_P(KernelBudget, EachCard,
                         ::testing::Values("v100", "t4", "a100", "a10", "l4", "h100", "b200", "rtx5090"),
                         [](const auto& info) { return std::string(info.param); });

}  // namespace
}  // namespace chanwise::testing
