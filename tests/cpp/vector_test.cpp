// The CPU's kernels against the reference, on every instruction set that this machine has. A fixed bug adds a row.
#include <gtest/gtest.h>

#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <random>
#include <string>
#include <vector>

#include "core/element.h"
#include "cpu_test_support.h"
#include "harness.h"
#include "ops/depthwise/problem.h"
#include "runtime/cpu/threads.h"

namespace chanwise::testing {
namespace {

// clang-format off
constexpr auto lines = std::to_array({
    // Blocks that overhang the signal at either end, and the choice of the inner axis.
    "input=1x16x14x14 filter=27x27 padding=13",
    "input=2x17x33x29 filter=13x12 padding=same bias=yes",
    "input=1x8x3x2 filter=21x21 padding=12 dtype=float64",
    "input=2x9x13x18 filter=3x5 padding=9:4x37:20 bias=yes",
    "input=1x16x40x3 filter=25x1 padding=12x0 dtype=float16",
    "input=1x16x30x2x2 filter=9x1x2 padding=4x0x0 bias=yes",
    "input=3x2x1x1 filter=3x3 padding=1 dtype=float16 bias=yes",
    // Many groups that take turns on a pixel, of which some are 1 KiB apart.
    "input=1x256x5x40 filter=3x3 padding=1 layout=last bias=yes",
    "input=1x530x4x5x6 filter=3x2x3 padding=1 stride=1x1x2 layout=last bias=yes",
    // Channels last: in place, packed, with an overlapping last group, and too few for a vector.
    "input=2x32x20x40 filter=3x3 padding=1 layout=last bias=yes",
    "input=2x37x21x19 filter=3x3 padding=1 stride=2 layout=last bias=yes dtype=float64",
    "input=1x70x12x12 filter=15x15 padding=7 layout=last bias=yes",
    "input=2x19x9x31 filter=5x5 padding=2 layout=last bias=yes dtype=bfloat16",
    "input=1x16x5x6 filter=2x5 padding=0x1:2 layout=last",
    "input=1x16x3x46 filter=2x7 padding=0x3:1 layout=last",
    "input=1x3x40x50 filter=3x3 layout=last dtype=float16",
    "input=2x20x12x16 filter=3x3 padding=1 layout=last output.strides=3840,192,16,1",
    // Lanes that take several images or tiles.
    "input=1x3x150x170 filter=5x5 padding=2 bias=yes",
    "input=37x1x9x9 filter=3x3 padding=1 bias=yes dtype=bfloat16",
    "input=1x2x30000 filter=7 stride=2 padding=6:0 bias=yes",
    "input=1x1x120x130 filter=4x3 stride=3x2 padding=3 padding_mode=reflect",
    // Phases.
    "input=2x16x19x47 filter=3x4 stride=2x3 dilation=3x2 padding=4:1x7 mode=convolution",
    "input=1x16x90 filter=5 stride=4 dilation=6 padding=9",
    "input=1x2x12x12 filter=2x2 stride=5",
    // Larger filters that slide in the input gradient, where each phase meets three taps at most.
    "input=2x35x21x38 filter=5x6 stride=2 padding=2 layout=last",
    "input=1x9x23x40 filter=9x5 stride=3x4 dilation=2 padding=4 padding_mode=reflect",
    // Forms.
    "input=2x7x13x17 filter=3x5 padding=same stride=2 multiplier=3 dtype=bfloat16 bias=yes",
    "input=2x16x9x9 filter=3x3 multiplier=2 layout=last bias=yes",
    "input=2x18x7x9 filter=3x4 stride=2x1 dilation=1x3 padding=1x2:0 transposed=yes output_padding=1x2 multiplier=2 bias=yes residual=yes activation=relu",
    "input=2x2x5x9x11 filter=3x5x4 padding=1x4:2x0:3 stride=1x2x1 padding_mode=reflect multiplier=2 bias=yes",
    "input=1x16x60x70 filter=7x7 padding=3x9:1 padding_mode=replicate layout=last",
    "input=1x16x60x70 filter=7x3 padding=4x1:3 stride=1x3 padding_mode=circular mode=convolution",
    "input=2x19x9x16 filter=3x3 padding=1 bias=yes residual=yes activation=relu alpha=0.5 beta=-2 gamma=3 layout=last",
    "input=2x3x190 filter=3 residual=yes activation=sigmoid alpha=9 dtype=float64",
    "input=2x3x190 filter=3 activation=sigmoid alpha=9 derivative=yes",
    "input=2x18x9x11 filter=3x3 bias=full residual=yes activation=hswish layout=last dtype=float16",
    "input=2x3x190 filter=4 bias=yes activation=silu alpha=0.3",
    "input=2x3x99 filter=2 activation=hswish derivative=yes",
    "input=2x3x99 filter=2 activation=relu derivative=yes",
    "input=2x3x99 filter=2 activation=silu derivative=yes dtype=float64",
    "input=2x19x9x16 filter=3x5 padding=1 stride=2x1 bias=yes layout=last pass=backward",
    // Regions.
    "input=2x19x13x17 filter=3x3 padding=1 labels=int32 bias=yes layout=last",
    "input=2x9x3x41 filter=1x13 padding=0x6 labels=uint8 bias=yes",
    "input=2x9x7x9 filter=5x3 padding=14x1 dilation=3x1 labels=int32",
    "input=5x3x40x50 filter=9x6 padding=4x9:0 dilation=1x2 multiplier=2 labels=uint8 dtype=float16 mode=convolution",
    "input=1x8x70x80 filter=5x5 labels=int32 dtype=float64 residual=yes activation=relu input_labels.strides=0,-1,70",
    // Views.
    "input=2x3x5x7 filter=3x3 padding=1 input.strides=700,200,30,2 weight.strides=40,1,-7,2 output.strides=1,-2,6,40 bias=yes bias.strides=3 input.alignment=4",
    "input=2x17x6x20 filter=3x3 padding=1 layout=last input.strides=5000,1,-800,-35 input.alignment=4 output.alignment=4",
    "input=2x3x16x16 filter=7x7 padding=3 input.alignment=2 output.alignment=4 weight.alignment=2 dtype=float16",
    "input=3x16x5x7 filter=3x3 input.strides=0,1,0,2",
    "input=3x16x5x7 filter=3x3 output.strides=0,0,0,0 bias=yes pass=grad_weight",
    "input=0x3x5x5 filter=3x3 bias=yes",
    "input=2x0x5x5 filter=3x3",
    "input=2x2x0 filter=3 padding=2 bias=yes",
});
// clang-format on

// Those of its passes that write no broadcast operand.
std::vector<Depthwise> passes_of(const std::string& line) {
  const Depthwise given = parse_depthwise(line);
  if (given.pass != Pass::forward) return {given};
  std::vector<Depthwise> passes{given, depthwise::in_pass(given, Pass::grad_weight)};
  if (element_count(given.input.sizes) == 0 || has_distinct_elements(given.input)) {
    passes.push_back(depthwise::in_pass(given, Pass::grad_input));
  }
  return passes;
}

std::string random_line(std::mt19937& random) {
  const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
  const auto one_of = [&](std::vector<std::string> words) { return words[random() % words.size()]; };
  const int rank = 1 + below(3);
  const auto per_axis = [&](auto value) {
    std::string text = value();
    for (int axis = 1; axis < rank; ++axis) text += "x" + value();
    return text;
  };
  const auto up_to = [&](int most) { return per_axis([&] { return std::to_string(1 + below(1 + below(most))); }); };
  const int side = rank == 1 ? 900 : rank == 2 ? 70 : 18;
  std::string line = "input=" + one_of({"1x", "2x", "3x"}) + one_of({"1x", "3x", "6x", "16x", "19x"}) + up_to(side);
  line += " filter=" + up_to(24 / rank) + " stride=" + up_to(4) + " dilation=" + up_to(4);
  line += " padding=" + per_axis([&] { return std::to_string(below(7)) + ":" + std::to_string(below(7)); });
  line +=
      one_of({"", "", " transposed=yes", " padding_mode=reflect", " padding_mode=replicate", " padding_mode=circular"});
  line += one_of({"", "", " multiplier=2", " mode=convolution"}) + one_of({"", " layout=last"});
  line += one_of({"", " bias=yes", " bias=full residual=yes activation=relu"});
  return line + one_of({"", "", " dtype=float64", " dtype=float16", " dtype=bfloat16"});
}

class Vectors : public OnEachTarget {
 protected:
  // The bits of what a pass of dense float32 operands writes. Each operand's values begin alike whatever its size.
  static std::vector<std::uint32_t> bits_of(const Depthwise& problem) {
    std::vector<std::vector<std::uint32_t>> memories;
    Operands operands{};
    for (const Operand& operand : operands_of(problem)) {
      std::mt19937 random(memories.size());
      auto& memory = memories.emplace_back(element_count(operand.view->sizes));
      for (auto& bits : memory) bits = std::bit_cast<std::uint32_t>(std::uniform_real_distribution(-1.F, 1.F)(random));
      operands[memories.size() - 1] = memory.data();
    }
    schedule_of(problem).on_host(operands);
    return memories[problem.pass == Pass::forward ? 2 : problem.pass == Pass::grad_input ? 0 : 1];
  }
};

TEST_P(Vectors, MatchTheReference) {
  for (const char* line : lines) {
    for (const Depthwise& problem : passes_of(line)) {
      const Schedule schedule = schedule_of(problem);
      for (const Data data : {Data::integers, Data::random, Data::non_finite}) {
        EXPECT_TRUE(matches_reference(problem, schedule, data, Executor::cpu));
      }
    }
  }
}

TEST_P(Vectors, MatchTheReferenceOnRandomProblems) {
  std::mt19937 random(std::hash<std::string>{}(GetParam()) + GTEST_FLAG_GET(random_seed));
  for (int done = 0; done < 150;) {
    std::vector<Depthwise> passes;
    try {
      passes = passes_of(random_line(random));
    } catch (const InvalidArgument&) {
      continue;
    }
    if (work_of(passes.front()).bytes > 1e6) continue;
    for (const Depthwise& problem : passes) {
      ASSERT_TRUE(matches_reference(problem, schedule_of(problem), Data::integers, Executor::cpu));
    }
    ++done;
  }
}

constexpr std::array parallel_shapes{"x3x200x200 filter=5x5 padding=2 bias=yes",
                                     "x40x56x56 filter=7x7 padding=3 layout=last",
                                     "x16x70x70 filter=9x9 stride=2 padding=4 padding_mode=replicate"};

TEST_P(Vectors, GiveTheSameBitsOnAnyNumberOfThreads) {
  for (const std::string shape : parallel_shapes) {
    for (const Depthwise& problem : passes_of("input=1" + shape)) {
      int most_used = 0;
      const auto bits_on = [&](int threads) {
        PoolOf pool(threads);
        auto bits = bits_of(problem);
        most_used = std::max(most_used, pool.most_used());
        return bits;
      };
      EXPECT_TRUE(bits_on(1) == bits_on(2) && bits_on(1) == bits_on(7)) << to_string(problem);
      EXPECT_EQ(most_used, 7) << to_string(problem);
    }
  }
}

TEST_P(Vectors, GiveAnImageTheSameBitsInAnyBatch) {
  for (const std::string shape : parallel_shapes) {
    for (const char* pass : {"", " pass=grad_input"}) {
      const std::string rest = shape.substr(0, shape.find(" bias")) + pass;
      const auto alone = bits_of(parse_depthwise("input=1" + rest));
      const auto among_others = bits_of(parse_depthwise("input=9" + rest));
      EXPECT_TRUE(std::equal(alone.begin(), alone.end(), among_others.begin())) << rest;
    }
  }
}

// Every 16-bit number times a few others. The products are exact in float32, and include ties, overflows and
// subnormal numbers.
TEST_P(Vectors, RoundSixteenBitResultsOnce) {
  constexpr int count = 1 << 16;
  const std::vector<double> factors{1, 1.5, -1.0078125, 0.046875, 3 * 0x1p-14};
  for (const std::string type : {"float16", "bfloat16"}) {
    const Depthwise problem = parse_depthwise("input=1x1x65536 filter=1 multiplier=5 dtype=" + type);
    const DType dtype = problem.input.dtype;
    std::vector<std::uint16_t> input(count), weight(factors.size()), output(factors.size() * count);
    for (int bits = 0; bits < count; ++bits) input[bits] = bits;
    for (int i = 0; i < std::ssize(factors); ++i) write_element(dtype, weight.data(), i, factors[i]);
    schedule_of(problem).on_host({input.data(), weight.data(), output.data()});
    for (int i = 0; i < std::ssize(output); ++i) {
      std::uint16_t rounded = 0;
      write_element(dtype, &rounded, 0,
                    static_cast<float>(read_element(dtype, input.data(), i % count) * factors[i / count]));
      const double want = read_element(dtype, &rounded, 0);
      const double got = read_element(dtype, output.data(), i);
      ASSERT_TRUE(got == want || (std::isnan(got) && std::isnan(want)))
          << type << " " << i << ": " << got << " for " << want;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Cpu, Vectors, ::testing::ValuesIn(targets()), [](const auto& info) { return info.param; });

TEST(Cpu, TheWidestVectorsAreChosenUnlessTheyRefuse) {
  const auto candidates = explain(parse_depthwise("input=1x2x9 filter=2"), Device::cpu());
  std::vector<std::string> accepting;
  for (const Candidate& candidate : candidates) {
    if (candidate.refusal.empty()) accepting.push_back(candidate.algorithm);
  }
  std::vector<std::string> widest_first = targets();
  widest_first.emplace_back("reference");
  EXPECT_TRUE(std::equal(accepting.rbegin(), accepting.rend(), widest_first.rbegin()));
  EXPECT_GE(accepting.size(), 2);
  for (const char* line : {"input=2x2x9 filter=2 stride=3000000000", "input=1x16x9000x9000 filter=3x3 dilation=4000",
                           "input=17x40x16x3x4 filter=3x3x3 padding=4294967295:0x0:3x1:2"}) {
    EXPECT_EQ(Plan(parse_depthwise(line), Device::cpu()).algorithm(), "reference") << line;
  }
}

TEST(Cpu, AnExceptionInAThreadReachesTheCaller) {
  const auto fail = [](cpu::Tasks& /*tasks*/) { throw std::bad_alloc(); };
  EXPECT_THROW(cpu::share_out(100, 1e9, fail), std::bad_alloc);
}

}  // namespace
}  // namespace chanwise::testing
