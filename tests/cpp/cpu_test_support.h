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
class PoolOf {
 public:
  explicit PoolOf(int threads) {
    size = threads;
    cpu::use_pool(&pool);
  }
  PoolOf(const PoolOf&) = delete;
  PoolOf& operator=(const PoolOf&) = delete;
  ~PoolOf() { cpu::use_pool(nullptr); }

  static inline int most_used = 0;

 private:
  static void run(int count, cpu::ThreadPool::Body body, void* context) {
    most_used = std::max(most_used, count);
    std::vector<std::jthread> threads;
    for (int index = 0; index < count; ++index) threads.emplace_back(body, index, index + 1, context);
  }

  static inline int size = 1;
  static constexpr cpu::ThreadPool pool{.size = [] { return size; }, .run = run};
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
