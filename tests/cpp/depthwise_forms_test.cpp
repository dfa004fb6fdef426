// Padding modes, transposition and the epilogue: their problem lines, their errors, and who takes them.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>
#include <utility>

#include "harness.h"
#include "ops/depthwise/algorithms.h"
#include "ops/depthwise/forms.h"

namespace chanwise::testing {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

TEST(DepthwiseForms, LinesParseBackToThemselves) {
  for (const std::string line : {
           "depthwise input=2x3x8x9 filter=3x3 padding=1x2:0 padding_mode=reflect dtype=float32",
           "depthwise input=2x3x8x9 filter=3x3 stride=2x3 transposed=yes output_padding=1x2 multiplier=2 dtype=float16",
           "depthwise input=2x3x8 filter=3 bias=full residual=yes activation=silu derivative=yes alpha=0.1 beta=-2 "
           "gamma=1e-09 dtype=float32 layout=last residual.strides=0,6,1",
           "depthwise input=2x3x8 filter=3 residual=yes dtype=bfloat16",
       }) {
    EXPECT_EQ(to_string(parse_problem(line)), line);
  }
}

TEST(DepthwiseForms, ErrorsNameTheirCause) {
  for (const auto& [words, cause] : {
           std::pair{"padding=4 padding_mode=reflect", "needs an input of at least 5"},
           std::pair{"padding=0:5 padding_mode=circular", "needs an input of at least 5"},
           std::pair{"transposed=yes padding_mode=replicate", "only padding_mode zeros"},
           std::pair{"transposed=yes stride=2 output_padding=2", "smaller than the stride or the dilation"},
           std::pair{"transposed=yes padding=3", "leaves no output"},
           std::pair{"transposed=yes padding=same", "padding in numbers"},
           std::pair{"output_padding=1", "needs transposed=yes"},
           std::pair{"pass=grad_input activation=relu", "only the forward pass"},
           std::pair{"pass=grad_weight bias=full", "one value for each"},
           std::pair{"alpha=nan", "must be finite"},
           std::pair{"beta=2x", "expected a number"},
       }) {
    const std::string line = std::string("input=1x2x4 filter=3 ") + words;
    EXPECT_THAT([&] { parse_depthwise(line); }, ThrowsMessage<InvalidArgument>(HasSubstr(cause))) << line;
  }
}

TEST(DepthwiseForms, ATransposedOutputMustBeWithinItsOutputPadding) {
  Depthwise problem = parse_depthwise("input=1x2x4 filter=3 stride=2 transposed=yes");
  for (const int size : {8, 11}) {
    problem.output = View::dense(DType::float32, {1, 2, size});
    EXPECT_THAT([&] { validate(problem); }, ThrowsMessage<InvalidArgument>(HasSubstr("between 1x2x9 and 1x2x10")));
  }
}

// The general planner stands in for one that has no forms of its own.
Verdict plan_plain(const std::string& line) {
  return depthwise::plan_forms<depthwise::plan_general>(parse_depthwise(line), {.gpu = &h100});
}

TEST(DepthwiseForms, AKernelWithZeroPaddingServesEveryMode) {
  for (const char* mode : {"reflect", "replicate", "circular"}) {
    for (const char* pass : {"forward bias=yes", "grad_input"}) {
      for (const char* shape : {"input=2x2x6x11x13 filter=3x3x4 padding=1x2:0x3 stride=1x2x1",
                                "input=2x2x5 filter=9 padding=4", "input=1x2x9 filter=2 padding=0"}) {
        const std::string line = std::string(shape) + " padding_mode=" + mode + " pass=" + pass;
        const Schedule schedule = std::get<std::vector<Schedule>>(plan_plain(line)).front();
        EXPECT_EQ(schedule.launches.size(), 2);
        EXPECT_TRUE(matches_reference(parse_depthwise(line), schedule, Data::integers, Executor::emulator));
      }
    }
  }
}

TEST(DepthwiseForms, WhatCannotBeRestatedIsRefused) {
  for (const char* words :
       {"labels=int32", "transposed=yes multiplier=2", "padding=1 padding_mode=reflect pass=grad_weight"}) {
    EXPECT_TRUE(std::holds_alternative<Refusal>(plan_plain(std::string("input=1x2x4x4 filter=3x3 ") + words))) << words;
  }
}

}  // namespace
}  // namespace chanwise::testing
