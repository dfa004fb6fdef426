// What the tests of the CPU's kernels share.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <string>
#include <thread>
#include <vector>

#include "harness.h"
#include "ops/depthwise/problem.h"
#include "plan/choice.h"
#include "runtime/cpu/threads.h"

namespace chanwise::testing {

/// A thread for each of any number of shares, however few cores there are.
class PoolOf final : public ThreadPool {
 public:
  explicit PoolOf(int threads) : size_(threads) {}

  [[nodiscard]] int size() const override { return size_; }
  [[nodiscard]] int most_used() const { return most_used_; }

  void run(int count, const std::function<void(int)>& work) override {
    most_used_ = std::max(most_used_, count);
    std::vector<std::jthread> threads;
    for (int index = 0; index < count; ++index) threads.emplace_back(work, index);
  }

 private:
  int size_;
  int most_used_ = 0;
  cpu::PoolScope scope_{*this};
};

/// The algorithms of the instruction sets, the widest first.
inline std::vector<std::string> targets() {
  std::vector<std::string> names;
  for (const auto& algorithm : algorithms_for(Depthwise{})) {
    if (algorithm.name.starts_with("vector_")) names.emplace_back(algorithm.name);
  }
  return names;
}

/// Its parameter is one of `targets()`.
class OnEachTarget : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    const Offer offer = offers_for(parse_depthwise("input=1x1x1 filter=1"), nullptr, {.algorithm = GetParam()}).front();
    if (std::holds_alternative<Refusal>(offer.verdict)) GTEST_SKIP() << "this CPU lacks the instructions";
  }

  static Schedule schedule_of(const Problem& problem) {
    return choose(problem, nullptr, {.algorithm = GetParam()}).schedule;
  }

 private:
  PoolOf pool_{3};
};

}  // namespace chanwise::testing
