// What the checker, plan/checker.h, needs to know about an operator beyond its description.
#pragma once

#include <algorithm>
#include <cstdint>
#include <random>
#include <span>
#include <vector>

#include "ops/operator.h"

namespace chanwise {

enum class Data : std::uint8_t {
  integers,    // Small enough that every sum is exact, so a linear operator's results must be the rounded reference.
  random,      // Results may be off by the rounding, plus a share of the sum of their terms' magnitudes.
  non_finite,  // Integers, with a NaN and both infinities in each operand that has a batch axis.
};

using Values = std::vector<double>;  // of an operand, in row-major order

/// What an element of this type holds of the value. Integers wrap around.
double rounded(DType dtype, double value);

/// The made-up values of one operand. Those of a result start as NaN, and all others are drawn.
struct Filling {
  Slot slot;
  DType dtype;
  Data data;
  bool is_timed;  // so indices should be as in a real program, and not try every irregularity
  std::mt19937& random;
  Values values;

  void draw(bool with_non_finite = false);
  [[nodiscard]] double integer(std::int64_t least, std::int64_t most) const;
  [[nodiscard]] double real(double least, double most) const;
};

/// All by slot.
struct Expected {
  std::vector<Values> wanted;
  /// Before it is rounded, a result may be off by the share of this that docs/limits.md allows a sum: 2^-19, or 2^-48
  /// in float64. If there are none, or one is not finite, that result must be exact.
  std::vector<Values> magnitudes = std::vector<Values>(wanted.size());
  std::vector<std::vector<bool>> may_be_nan = std::vector<std::vector<bool>>(wanted.size());
  bool counts_split = false;  ///< Whether the magnitudes already allow for split products.
};

/// One operand's axis in a `SharedAxis`. If it is longer than the shortest, each place there stands for several
/// neighbours here or, if it `repeats`, for one in each turn.
struct OperandAxis {
  Slot slot;
  std::size_t axis;
  bool repeats = false;
};

/// Axes of several operands that run together, and along which nothing mixes but in a result that lacks them. A large
/// problem is checked at only three places along each that all of its results have.
using SharedAxis = std::vector<OperandAxis>;

struct SharedAxes {
  SharedAxis batch;    // the first axis of each role that has one
  SharedAxis channel;  // the next
  std::vector<SharedAxis> others;
};

/// The magnitudes of all values but indices, which are the integers of a floating-point problem.
std::vector<Values> absolute(std::span<const Operand> operands, std::vector<Values> values);

/// Makes every view dense, and float64 unless it holds indices. The problem must be the caller's own.
void make_float64(std::span<const Operand> operands);

/// What a schedule for the CPU leaves in such operands.
std::vector<Values> run_in_float64(std::span<const Operand> operands, const Schedule& schedule,
                                   std::vector<Values> values);

/// What the algorithm "reference" leaves in the operands, with nothing rounded.
template <class Kind>
std::vector<Values> reference_of(Kind problem, std::vector<Values> values) {
  const std::vector<Operand> operands = operands_of(problem);
  make_float64(operands);
  const auto algorithms = description_of<Kind>().algorithms(problem);
  const Verdict verdict = std::ranges::find(algorithms, "reference", &Algorithm<Kind>::name)->plan(problem, {});
  return run_in_float64(operands, std::get<std::vector<Schedule>>(verdict).front(), std::move(values));
}

/// The sum of the magnitudes of each result's terms, for a problem that only adds products of its operands.
template <class Kind>
std::vector<Values> magnitudes_of(const Kind& problem, const std::vector<Values>& given) {
  return reference_of(problem, absolute(operands_of(problem), given));
}

template <class Kind>
Expected expect_linear(const Kind& problem, Data data, const std::vector<Values>& given) {
  Expected expected{reference_of(problem, given)};
  if (data == Data::random && is_floating(operands_of(problem)[0].view->dtype)) {
    expected.magnitudes = magnitudes_of(problem, given);
  }
  return expected;
}

/// Whether sums of small integers stay exact if they are multiplied by this.
bool is_short(double factor);

template <class Kind>
struct Checking {
  /// Changes the values of an operand that holds indices, must be positive, or is read as well as written.
  void (*fill)(const Kind& problem, Filling& operand) = [](const Kind& /*problem*/, Filling& /*operand*/) {};
  Expected (*expect)(const Kind& problem, Data data, const std::vector<Values>& given) = expect_linear<Kind>;
  /// Corrects the axes that the roles give.
  void (*share)(const Kind& problem, SharedAxes& axes) = [](const Kind& /*problem*/, SharedAxes& /*axes*/) {};
};

/// An operator's checking.cpp specialises this.
template <class Kind>
Checking<Kind> checking_of();

}  // namespace chanwise
