// How a depthwise convolution is checked.
#include "ops/checking.h"

#include <cmath>

#include "ops/depthwise/epilogue.h"
#include "ops/depthwise/quantization.h"
#include "ops/shared/epilogue.h"

namespace chanwise::depthwise {
namespace {

// Small integers make exact ties, random ones fill the types, and the third kind of data is the extremes.
double quantized_value(const Filling& operand) {
  if (operand.slot == weight_scales_slot) {
    return operand.data == Data::integers ? std::exp2(operand.integer(-3, 3)) : operand.real(0.2, 2);
  }
  const double small = operand.integer(-3, 3);
  if (operand.data == Data::integers) return small;
  const double limit = operand.dtype == DType::int8 ? 128 : operand.data == Data::random ? 0x1p14 : 0x1p31;
  if (operand.data == Data::random) return std::floor(operand.real(-limit, limit));
  return small == 0 ? limit - 1 : -limit;
}

void fill_operand(const Depthwise& problem, Filling& operand) {
  if (is_quantized(problem)) {
    std::ranges::generate(operand.values, [&] { return quantized_value(operand); });
  } else if (operand.slot == input_labels_slot || operand.slot == output_labels_slot) {
    std::ranges::generate(operand.values, [&] { return operand.integer(-1, 1); });
  }
}

// The sums are those of the float64 form, and so the int8 form of the reference is checked too.
Expected expect_quantized(const Depthwise& problem, Data data, const std::vector<Values>& given) {
  Depthwise plain = problem;
  plain.quantization = {};
  plain.epilogue = {};
  plain.residual.reset();
  Expected expected{reference_of(plain, given)};
  Values& results = expected.wanted[output_slot];
  const Quantization& scales = problem.quantization;
  const Activation activation = problem.epilogue.activation;
  const Dims& sizes = problem.output.sizes;
  for (std::size_t i = 0; i < results.size(); ++i) {
    double& v = results[i];
    if (problem.output.dtype == DType::int32) {
      v = std::clamp(v, -0x1p31, 0x1p31 - 1);
      continue;
    }
    v *= scales.input_scale * scales.weight_scale;
    if (scales.weight_scales) v *= given[weight_scales_slot][i / (results.size() / sizes[0] / sizes[1]) % sizes[1]];
    if (problem.residual) v += scales.residual_scale * given[residual_slot][i];
    v = std::clamp(activate(activation, v) / scales.output_scale, -128.0, 127.0);
    const double middle = std::floor(v) + 0.5;
    const bool is_exact_tie = v == middle && data == Data::integers && activation != Activation::hswish;
    const bool takes_either = std::abs(v - middle) < 1e-3 && !is_exact_tie;
    v = takes_either ? middle : std::nearbyint(v);
    constexpr double half_a_step = 0x1p18;
    expected.magnitudes[output_slot].push_back(takes_either ? half_a_step : 0);
  }
  return expected;
}

// The taps at which a non-finite gradient meets zero padding. That product may be nothing or NaN.
std::vector<bool> taps_that_may_be_nan(const Depthwise& problem, Slot taps, std::vector<Values> values) {
  // Counts the non-finite values of each channel, and those of them that meet the image at each tap.
  const Dims& sizes = (problem.transposed ? problem.input : problem.output).sizes;
  Values& marks = values[problem.transposed ? input_slot : output_slot];
  std::vector<double> counts(sizes[1]);
  for (std::size_t i = 0; i < marks.size(); ++i) {
    marks[i] = std::isfinite(marks[i]) ? 0 : 1;
    counts[i / (marks.size() / sizes[0] / sizes[1]) % sizes[1]] += marks[i];
  }
  std::ranges::fill(values[problem.transposed ? output_slot : input_slot], 1);
  const Values inside = reference_of(problem, std::move(values))[taps];
  std::vector<bool> allowed(inside.size());
  for (std::size_t i = 0; i < inside.size(); ++i) allowed[i] = inside[i] < counts[i * counts.size() / inside.size()];
  return allowed;
}

Expected expect_results(const Depthwise& problem, Data data, const std::vector<Values>& given) {
  if (is_quantized(problem)) return expect_quantized(problem, data, given);
  Expected expected{reference_of(problem, given)};
  if (data == Data::non_finite && problem.pass >= Pass::grad_weight && problem.padding_mode == PaddingMode::zeros) {
    const Slot taps = problem.pass == Pass::backward ? weight_gradient_slot : weight_slot;
    expected.may_be_nan[taps] = taps_that_may_be_nan(problem, taps, given);
  }
  const auto& [activation, alpha, beta, gamma, derivative] = problem.epilogue;
  const bool rounds = activation > Activation::relu;  // in proportion to its result
  if (data != Data::random && !rounds && is_short(alpha) && is_short(beta) && is_short(gamma)) return expected;
  Depthwise linear = problem;
  linear.epilogue = {.alpha = std::abs(alpha), .beta = std::abs(beta), .gamma = std::abs(gamma)};
  expected.magnitudes = magnitudes_of(linear, given);
  for (std::size_t i = 0; rounds && i < given[output_slot].size(); ++i) {
    expected.magnitudes[output_slot][i] += std::abs(expected.wanted[output_slot][i]);
  }
  return expected;
}

void share_full_bias(const Depthwise& problem, SharedAxes& axes) {
  if (!has_full_bias(problem)) return;
  axes.batch.push_back({bias_slot, 0});
  std::ranges::find(axes.channel, bias_slot, &OperandAxis::slot)->axis = 1;
}

}  // namespace
}  // namespace chanwise::depthwise

namespace chanwise {

template <>
Checking<Depthwise> checking_of() {
  return {.fill = depthwise::fill_operand, .expect = depthwise::expect_results, .share = depthwise::share_full_bias};
}

}  // namespace chanwise
