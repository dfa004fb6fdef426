// Runs a schedule on made-up operands and compares every byte that it wrote with the float64 reference.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <functional>
#include <random>
#include <string>
#include <vector>

#include "chanwise/plan.h"
#include "emulator/card.h"
#include "ops/algorithm.h"

namespace chanwise::testing {

enum class Data : std::uint8_t {
  integers,    // Small enough that every sum is exact, so results must be the rounded reference.
  random,      // Results may be off by the rounding, plus a share of the sum of their terms' magnitudes.
  non_finite,  // Integers, with a few NaNs and Infs among the activations.
};

enum class Executor : std::uint8_t { emulator, gpu, cpu };

/// The executor, or nothing if this machine lacks it.
std::vector<Executor> if_present(Executor executor);

Depthwise parse_depthwise(const std::string& line);

using Values = std::vector<double>;  // of an operand, in row-major order

/// Values that the view's type holds exactly. Only an `activation` gets non-finite ones.
Values make_values(const View& view, Data data, bool activation, std::mt19937& random);

struct Leeway {
  double magnitude = 0;  // a share of which a result may be off by
  bool may_be_nan = false;
};

/// Whether the schedule turns the operands `given` into those `wanted`, within `leeway(slot, i)` at element i of a
/// written slot. Memory between and around the operands' elements holds NaN, and must be left alone.
::testing::AssertionResult turns_into(const Problem& problem, const Schedule& schedule, Executor executor,
                                      const std::vector<Values>& given, const std::vector<Values>& wanted,
                                      const std::function<Leeway(std::size_t, std::size_t)>& leeway,
                                      Precision precision = Precision::standard);

::testing::AssertionResult matches_reference(const Depthwise& problem, const Schedule& schedule, Data data,
                                             Executor executor, Precision precision = Precision::standard);

}  // namespace chanwise::testing
