// The checker finds each kind of planted fault, and its samples of a large problem are problems by themselves.
#include <gmock/gmock.h>

#include <cmath>

#include "harness.h"
#include "plan/problem.h"
#include "plan/random_problem.h"

namespace chanwise::testing {
namespace {

using ::testing::HasSubstr;

// `spoil` gets the input and the output, after the run.
Finding finding_of(const Problem& problem, Data data, bool is_timed,
                   const std::function<void(float*, float*)>& spoil = nullptr) {
  const Trial trial(problem, data, is_timed);
  OperandCopies copies(Device::cpu(), trial.operands(), 0);
  Plan(problem, Device::cpu()).run(copies.addresses());
  if (spoil) spoil(static_cast<float*>(copies.addresses()[0]), static_cast<float*>(copies.addresses()[2]));
  return trial.judge(copies.fetch(), Precision::standard);
}

TEST(Checker, FindsOneWrongElement) {
  const Problem problem = parse_problem("depthwise input=2x5x9x12 filter=4x3 padding=same");
  const Finding right = finding_of(problem, Data::random, false);
  EXPECT_EQ(right.fault, "");
  EXPECT_THAT(right.share_of_bound, ::testing::AllOf(::testing::Gt(0), ::testing::Lt(1)));
  for (const float error : {1e-4F, NAN}) {
    const Finding wrong = finding_of(problem, Data::random, false, [&](float*, float* y) { y[700] += error; });
    EXPECT_THAT(wrong.fault, HasSubstr("output element 700"));
    EXPECT_GT(wrong.share_of_bound, 1);
    EXPECT_THAT(finding_of(problem, Data::random, true, [&](float*, float* y) { y[1079] += error; }).fault,
                HasSubstr("output element"));
  }
}

TEST(Checker, FindsAFaultThatNoFiniteResultShows) {
  const Problem problem = parse_problem("depthwise input=1x2x9 filter=3 output.strides=0,8,1");
  const auto fault = [&](const auto& spoil) { return finding_of(problem, Data::non_finite, false, spoil).fault; };
  EXPECT_THAT(fault([](float*, float* y) { y[14] = 0; }), HasSubstr("output element 13"));
  EXPECT_THAT(fault([](float*, float* y) { y[7] = 0; }), HasSubstr("stray write"));
  EXPECT_THAT(fault([](float* x, float*) { x[0] = 7; }), HasSubstr("input was changed"));
}

TEST(Checker, PassesSamplesOfRandomProblems) {
  for (std::uint64_t index = 0; index < 400; ++index) {
    const Problem problem = random_problem(index * (random_family_size + 1));
    EXPECT_EQ(finding_of(problem, Data::random, true).fault, "") << to_string(problem);
  }
}

TEST(Checker, PassesASampleOfOperandsThatRepeat) {
  EXPECT_EQ(finding_of(parse_problem("depthwise input=9x40x61x67 filter=3x3 layout=last"), Data::random, true).fault,
            "");
}

}  // namespace
}  // namespace chanwise::testing
