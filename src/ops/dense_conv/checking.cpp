// How local-share convolution and the fused weight gradient are checked.
#include "ops/checking.h"

#include <cmath>

#include "ops/dense_conv/problem.h"

namespace chanwise::dense_conv {
namespace {

// In a weight gradient, a non-finite gradient times zero padding may be NaN. These are the taps of the output channels
// with such a gradient, where there is padding.
std::vector<bool> taps_that_may_be_nan(const DenseConv& problem, const Values& gradient) {
  if (problem.window.pad_before == Dims{0, 0} && problem.window.pad_after == Dims{0, 0}) return {};
  const Dims& sizes = problem.output.sizes;
  const i64 channels = sizes[1] * sizes[2];
  std::vector<bool> spoilt(channels);
  for (std::size_t i = 0; i < gradient.size(); ++i) {
    if (!std::isfinite(gradient[i])) spoilt[i / (sizes[3] * sizes[4]) % channels] = true;
  }
  std::vector<bool> allowed(element_count(problem.weight.sizes));
  for (std::size_t i = 0; i < allowed.size(); ++i) {
    // The output channels are a fused gradient's first axis, and a local-share filter's last.
    allowed[i] = spoilt[problem.affine ? i * channels / allowed.size()
                                       : i * sizes[1] / allowed.size() * sizes[2] + i % sizes[2]];
  }
  return allowed;
}

Expected expect_local_share(const LocalShare& problem, Data data, const std::vector<Values>& given) {
  Expected expected = expect_linear(problem, data, given);
  if (problem.pass == Pass::grad_weight) {
    expected.may_be_nan[weight_slot] = taps_that_may_be_nan(dense_conv_of(problem), given[output_slot]);
  }
  return expected;
}

void share_local_share(const LocalShare& problem, SharedAxes& axes) {
  const bool is_grouped = problem.weight.sizes.size() == 7;
  const std::size_t missing = is_grouped ? 0 : 1;
  if (is_grouped) axes.channel = {{input_slot, 1}, {weight_slot, 0}, {output_slot, 1}};
  axes.others = {{{input_slot, 1, true}, {weight_slot, inputs_axis - missing}},
                 {{output_slot, 1, true}, {weight_slot, outputs_axis - missing}}};
}

void fill_fused(const FusedWgrad& problem, Filling& operand) {
  if (problem.beta != 0 && operand.slot == (problem.previous ? previous_slot : weight_slot)) {
    operand.draw(/*with_non_finite=*/true);
  }
}

// The input is transformed here, as the float64 reference would not round it to its own type.
Expected expect_fused(const FusedWgrad& problem, Data data, const std::vector<Values>& given) {
  std::vector<Values> values = given;
  std::ranges::fill(values[scale_slot], 1);
  std::ranges::fill(values[bias_slot], 0);
  std::vector<Values> terms = values;
  const auto& [dtype, sizes, strides, alignment] = problem.input;
  for (std::size_t i = 0; i < given[input_slot].size(); ++i) {
    const std::size_t channel = i / (sizes[2] * sizes[3]) % sizes[1];
    const double exact =
        std::max(std::fma(given[input_slot][i], given[scale_slot][channel], given[bias_slot][channel]), 0.0);
    const double value = values[input_slot][i] = rounded(dtype, exact);
    // Near a tie, a kernel that rounds to float32 on the way gets the other neighbour.
    const double other = size_of(dtype) == 2 ? rounded(dtype, rounded(DType::float32, exact)) : value;
    terms[input_slot][i] = value + 0x1p19 * std::abs(other - value);
  }
  Expected expected{reference_of(problem, values)};
  expected.may_be_nan[weight_slot] = taps_that_may_be_nan(dense_conv_of(problem), given[output_slot]);
  if (data != Data::random && is_short(problem.alpha) && is_short(problem.beta)) return expected;
  FusedWgrad positive = problem;
  positive.alpha = std::abs(problem.alpha);
  positive.beta = std::abs(problem.beta);
  expected.magnitudes = magnitudes_of(positive, terms);
  return expected;
}

void share_fused(const FusedWgrad& /*problem*/, SharedAxes& axes) {
  axes.others = {{{input_slot, 1}, {weight_slot, 1}, {previous_slot, 1}, {scale_slot, 0}, {bias_slot, 0}},
                 {{output_slot, 1}, {weight_slot, 0}, {previous_slot, 0}}};
}

}  // namespace
}  // namespace chanwise::dense_conv

namespace chanwise {

template <>
Checking<LocalShare> checking_of() {
  return {.expect = dense_conv::expect_local_share, .share = dense_conv::share_local_share};
}

template <>
Checking<FusedWgrad> checking_of() {
  return {.fill = dense_conv::fill_fused, .expect = dense_conv::expect_fused, .share = dense_conv::share_fused};
}

}  // namespace chanwise
