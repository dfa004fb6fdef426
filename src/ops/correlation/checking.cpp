// How a correlation is checked.
#include "ops/checking.h"

#include "ops/correlation/problem.h"

namespace chanwise {

template <>
Checking<Correlation> checking_of() {
  return {.expect = [](const Correlation& problem, Data data, const std::vector<Values>& given) {
    Expected expected{reference_of(problem, given)};
    if (data != Data::random && !problem.comparison.mean) return expected;
    std::vector<Values> terms = absolute(operands_of(problem), given);
    if (problem.comparison.measure == Measure::difference) {
      // Then no difference is small, and all have one sign.
      for (double& value : terms[correlation::second_slot]) value = -value;
    }
    expected.magnitudes = absolute(operands_of(problem), reference_of(problem, terms));
    return expected;
  }};
}

}  // namespace chanwise
