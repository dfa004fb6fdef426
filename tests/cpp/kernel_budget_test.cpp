// What the planners promise of the kernels that they choose, checked without a GPU.
#include <gtest/gtest.h>

#include <random>
#include <set>
#include <string>

#include "harness.h"
#include "plan/choice.h"
#include "runtime/cuda/compiler.h"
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
    for (const char* pass : {"forward", "grad_input", "grad_weight"}) {
      std::mt19937 random(1);
      const auto size = [&] { return "x" + std::to_string(is_image ? 20 + random() % 300 : 50 + random() % 5000); };
      std::set<std::string> kernels;
      for (int count = 0; count < 200; ++count) {
        std::string line = "input=8x96" + size();
        line.append(is_image ? size() : "").append(" pass=").append(pass).append(" ").append(layer);
        for (const Launch& launch : schedule_for(line).launches) kernels.insert(translation_unit(launch.kernel));
      }
      EXPECT_LE(kernels.size(), 12) << layer << " pass=" << pass;
    }
  }
}

TEST(KernelBudget, CommonLayersDoNotSpill) {
  for (const std::string layer : {
           "input=64x128x56x56 filter=31x31 padding=15 dtype=bfloat16",
           "input=64x512x14x14 filter=27x27 padding=13 dtype=bfloat16 layout=last",
           "input=64x256x28x28 filter=29x29 padding=14",
           "input=128x96x56x56 filter=7x7 padding=3 layout=last",
           "input=128x144x56x56 filter=3x3 padding=1 dtype=float16 layout=last",
       }) {
    for (const char* pass : {" pass=forward", " pass=grad_weight"}) {
      const Kernel kernel = schedule_for(layer + pass).launches.front().kernel;
      EXPECT_EQ(cuda::compile(kernel, h100.architecture).spill_bytes, 0) << layer << pass;
    }
  }
}

}  // namespace
}  // namespace chanwise::testing
