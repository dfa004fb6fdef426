// Options::batch_invariant on a GPU. tests/python/runtime/test_invariance.py covers every operator on a real device.
#include <gtest/gtest.h>

#include <array>
#include <set>
#include <string>

#include "harness.h"
#include "plan/problem.h"
#include "runtime/sources.h"

namespace chanwise::testing {
namespace {

// N stands for the batch size.
constexpr std::array layers{
    "depthwise input=Nx24x20x28 filter=3x3 padding=1 bias=yes activation=silu alpha=0.3 residual=yes layout=last",
    "depthwise input=Nx3x24x24 filter=13x13 padding=6 dtype=float16",
    "depthwise input=Nx2x5x9x8 filter=3x5x5 stride=2 padding=1x2x2 pass=grad_input",
    "depthwise input=Nx8x70 filter=4 padding=3:0 padding_mode=reflect pass=grad_input",
    "depthwise input=Nx4x12x16 filter=3x3 padding=1 pass=backward",
    "depthwise input=Nx2x400 filter=3 stride=9",
};

Problem in_batch_of(int images, std::string layer) {
  for (auto at = layer.find('N'); at != std::string::npos; at = layer.find('N'))
    layer.replace(at, 1, std::to_string(images));
  return parse_problem(layer);
}

Choice invariant_choice(const Problem& problem, const Gpu& gpu) {
  return choose(problem, &gpu, {.batch_invariant = true, .allow_split = true});
}

TEST(BatchInvariance, OneKernelServesEveryBatch) {
  std::vector<std::string> all(layers.begin(), layers.end());
  all.insert(all.end(), {"depthwise input=Nx96x56x56 filter=7x7 padding=3 dtype=bfloat16 layout=last",
                         "depthwise input=Nx128x56x56 filter=31x31 padding=15 dtype=bfloat16",
                         "depthwise input=Nx512x1000 filter=31 padding=15",
                         "depthwise input=Nx128x56x56 filter=31x31 padding=15 dtype=bfloat16 layout=last pass=backward",
                         "causal input=Nx768x999 filter=4 activation=silu dtype=bfloat16",
                         "causal input=Nx768x24 filter=4 dtype=bfloat16 layout=last pass=backward",
                         "causal input=Nx768x999 filter=31 activation=silu dtype=bfloat16 pass=backward",
                         "local_share input=Nx8x24x24 outputs=8 filter=3 padding=1 tiles=3"});
  int varied = 0;
  for (const std::string& layer : all) {
    std::set<std::string> invariant;
    std::set<std::string> usual;
    const auto first_kernel = [](const Choice& choice) { return identity(choice.schedule.launches.front().kernel); };
    for (const int images : {1, 2, 3, 16, 17, 64, 1000, 70000}) {
      invariant.insert(first_kernel(invariant_choice(in_batch_of(images, layer), h100)));
      usual.insert(first_kernel(choose(in_batch_of(images, layer), &h100, {})));
    }
    EXPECT_EQ(invariant.size(), 1) << layer;
    varied += usual.size() > 1 ? 1 : 0;
  }
  EXPECT_GT(varied, 3);
}

TEST(BatchInvariance, LeavesAWeightGradientItsFastestAlgorithm) {
  const std::string layer = "depthwise input=Nx128x56x56 filter=31x31 padding=15 dtype=bfloat16";
  EXPECT_EQ(invariant_choice(in_batch_of(64, layer), h100).algorithm, "direct");
  EXPECT_EQ(invariant_choice(in_batch_of(64, layer + " pass=grad_weight"), h100).algorithm, "banded");
}

TEST(BatchInvariance, KeepsCausalConvolutionOnItsFastKernels) {
  EXPECT_EQ(invariant_choice(in_batch_of(8, "causal input=Nx768x999 filter=4"), h100).algorithm, "streaming");
  EXPECT_EQ(invariant_choice(in_batch_of(8, "causal input=Nx768x999 filter=31"), h100).algorithm, "tiled");
}

class Invariant : public TestOnExecutor<std::tuple<Executor, const char*>> {};

TEST_P(Invariant, TheLastImageHasTheBitsThatItHasAlone) {
  constexpr int images = 37;
  const auto [executor, layer] = GetParam();
  const Problem batch = in_batch_of(images, layer);
  const Problem alone = in_batch_of(1, layer);
  const std::vector<Operand> roles = operands_in(batch);
  const auto last_image = [&](std::vector<Values> all) {
    for (std::size_t slot = 0; slot < all.size(); ++slot) {
      if (roles[slot].view->sizes[0] == images)
        all[slot].erase(all[slot].begin(), all[slot].end() - std::ssize(all[slot]) / images);
    }
    return all;
  };
  std::mt19937 random(1);
  std::vector<Values> given;
  for (const Operand& role : roles) given.push_back(make_values(*role.view, Data::random, false, random));

  const Gpu& gpu = *card_of(executor);
  const auto among_others = last_image(results_of(batch, invariant_choice(batch, gpu).schedule, executor, given));
  const auto by_itself = results_of(alone, invariant_choice(alone, gpu).schedule, executor, last_image(given));
  for (std::size_t slot = 0; slot < roles.size(); ++slot) {
    if (roles[slot].written && roles[slot].view->sizes[0] == images) {
      EXPECT_NE(by_itself[slot], last_image(given)[slot]);
      EXPECT_EQ(among_others[slot], by_itself[slot]);
    }
  }
}

auto all_on(Executor executor) {
  std::vector<const char*> all(layers.begin(), layers.end());
  all.insert(all.end(), {"sliding_window input=Nx3x7x5 window=3 padding=1 innermost=positions pass=backward",
                         "pad input=Nx3x5x4 padding=0x0x2x2 mode=reflect layout=last pass=backward",
                         "causal input=Nx3x70 filter=4 activation=silu pass=backward",
                         "causal input=Nx2x70 filter=18 activation=silu layout=last",
                         "layer_norm input=Nx40x5x4 weight=yes layout=last",
                         "gate input=Nx40x5x60 gate=Nx40x1x1 layout=last pass=backward"});
  return ::testing::Combine(::testing::Values(executor), ::testing::ValuesIn(all));
}

INSTANTIATE_TEST_SUITE_P(Emulated, Invariant, all_on(Executor::emulator));
INSTANTIATE_TEST_SUITE_P(OnGpu, Invariant, all_on(Executor::gpu));

}  // namespace
}  // namespace chanwise::testing
