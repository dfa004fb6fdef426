// How the lookups are checked.
#include "ops/checking.h"

#include <cmath>
#include <limits>

#include "ops/lookup/problem.h"

namespace chanwise {
namespace lookup {
namespace {

// A smooth flow between images of these sizes. Unless it is timed, some pixels look anywhere, in the image or out of
// it.
void fill_coords(Filling& operand, const Dims& sizes, Point second) {
  constexpr double infinity = std::numeric_limits<double>::infinity();
  const std::array lost{infinity, -infinity, std::nan(""), 3e9, -1e30};
  for (i64 index = 0; double& value : operand.values) {
    i64 rest = index++;
    const auto x = static_cast<double>(take_from(rest, sizes[3])), y = static_cast<double>(take_from(rest, sizes[2]));
    const bool is_x = take_from(rest, sizes[1]) == 0;
    const double extent = is_x ? second.x : second.y;
    value = extent * (is_x ? x / static_cast<double>(sizes[3]) : y / static_cast<double>(sizes[2])) +
            3 * std::sin(x / 19 + y / 13 + (is_x ? 0 : 1));
    if (!operand.is_timed && operand.integer(0, 5) == 0) value = operand.real(-12, extent + 12);
    if (operand.data != Data::random) value = std::round(2 * value) / 2;
    if (!operand.is_timed && operand.integer(0, 60) == 0) value = lost[operand.random() % lost.size()];
    value = rounded(operand.dtype, value);
  }
}

// Whether a difference of infinities is NaN would depend on the order of the terms.
void avoid_infinities(Filling& operand) {
  for (double& value : operand.values) value = std::isinf(value) ? std::nan("") : value;
}

template <class Kind>
Expected expect_samples(const Kind& problem, const std::vector<Values>& given, Slot coords, Slot slopes) {
  Expected expected{reference_of(problem, given)};
  Kind wide = problem;
  const std::vector<Operand> operands = operands_of(wide);
  make_float64(operands);
  std::vector<Values> terms = absolute(operands, given);
  terms[coords] = given[coords];
  expected.magnitudes = run_in_float64(operands, reference_for(wide, true), std::move(terms));
  // Sums have the precision of the features, even if the coordinates have more.
  if (problem.coords.dtype == DType::float64 && problem.output.dtype != DType::float64) {
    for (double& magnitude : expected.magnitudes[slopes]) magnitude *= 0x1p29;
  }
  return expected;
}

Expected expect(const Lookup& problem, Data /*data*/, const std::vector<Values>& given) {
  Expected expected = expect_samples(problem, given, coords_slot, coords_gradient_slot);
  // The parts of a split infinity are NaN.
  for (const double value : expected.wanted[output_slot]) expected.may_be_nan[output_slot].push_back(std::isinf(value));
  // With 16 bits, the corners' weights are split too, which gives the gradients the bound of split products.
  for (const Slot slot : {first_gradient_slot, pyramid_gradient_slot}) {
    for (double& magnitude : expected.magnitudes[slot]) magnitude *= size_of(problem.first.dtype) == 2 ? 16 : 1;
  }
  return expected;
}

}  // namespace
}  // namespace lookup

template <>
Checking<Pyramid> checking_of() {
  return {};
}

template <>
Checking<Lookup> checking_of() {
  const auto fill = [](const Lookup& problem, Filling& operand) {
    const lookup::Level second = lookup::geometry_of(problem).levels.at[0];
    if (operand.slot == lookup::coords_slot) {
      lookup::fill_coords(operand, problem.coords.sizes, {second.width, second.height});
    } else if (problem.coords_gradient) {
      lookup::avoid_infinities(operand);
    }
  };
  return {.fill = fill, .expect = lookup::expect};
}

template <>
Checking<VolumeLookup> checking_of() {
  const auto fill = [](const VolumeLookup& problem, Filling& operand) {
    if (operand.slot == lookup::volume::coords_slot) {
      lookup::fill_coords(operand, problem.coords.sizes, {lookup::geometry_of(problem).depth, 1});
    } else if (problem.coords_gradient) {
      lookup::avoid_infinities(operand);
    }
  };
  return {.fill = fill, .expect = [](const VolumeLookup& problem, Data /*data*/, const std::vector<Values>& given) {
            return lookup::expect_samples(problem, given, lookup::volume::coords_slot,
                                          lookup::volume::coords_gradient_slot);
          }};
}

}  // namespace chanwise
