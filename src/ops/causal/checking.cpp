// How causal convolution and its decoding step are checked.
#include "ops/checking.h"

#include <cmath>
#include <limits>
#include <numeric>

#include "core/activation.h"
#include "ops/causal/problem.h"

namespace chanwise::causal {
namespace {

// Indices have every irregularity that has a defined result. The upper half of an int64 matters too.
void fill_convolution(const Causal& problem, Filling& operand) {
  const i64 steps = problem.input.sizes[2];
  if (operand.slot == seq_idx_slot) {
    const double unit = operand.dtype == DType::int64 ? 0x1p32 : 1;
    const i64 length = operand.is_timed ? steps / 8 : 3;
    double id = 0;
    for (double& value : operand.values) {
      value = id = operand.integer(0, length) == 0 ? operand.integer(operand.is_timed ? 0 : -1, 2) * unit : id;
    }
  } else if (operand.slot == cu_seqlens_slot) {
    for (double& value : operand.values) value = operand.integer(-2, steps + 2);
    std::ranges::sort(operand.values);
  }
}

void fill_update(const CausalUpdate& /*problem*/, Filling& operand) {
  if (operand.slot == state_slot) {
    operand.draw(/*with_non_finite=*/true);
  } else if (operand.slot == cache_seqlens_slot) {
    using Limits = std::numeric_limits<int>;
    const double unit = operand.dtype == DType::int64 ? 0x1p16 : 1;
    for (double& value : operand.values) value = operand.integer(Limits::min(), Limits::max()) * unit;
  } else if (operand.slot == state_indices_slot) {
    std::iota(operand.values.begin(), operand.values.end(), 0);
    for (double& value : operand.values) value = operand.is_timed ? value : 2 * value - 3;
    std::ranges::shuffle(operand.values, operand.random);
  }
}

// An activation and its slope change no faster than about their argument, so the slope carries the forward sum's error
// into the gradients.
template <class Kind>
Expected expect_results(const Kind& problem, Data data, const std::vector<Values>& given) {
  if (problem.activation == Activation::identity) return expect_linear(problem, data, given);
  Kind linear = problem;
  linear.activation = Activation::identity;
  std::vector<Values> terms = absolute(operands_of(problem), given);
  for (Values& values : terms) {
    // A sigmoid makes finite results of the others.
    std::ranges::replace_if(values, [](double value) { return !std::isfinite(value); }, 0);
  }
  bool is_factor = problem.input_gate || problem.output_gate;  // the activation or its slope, of other data
  if constexpr (std::is_same_v<Kind, Causal>) {
    if (problem.gradients) {
      is_factor = true;
      Causal forward = linear;
      forward.gradients.reset();
      forward.output_gate = forward.residual = std::nullopt;
      forward.adds_input = false;
      const Values sums = reference_of(forward, terms)[output_slot];
      for (std::size_t i = 0; i < sums.size(); ++i) terms[output_slot][i] *= 1 + sums[i];
    }
  }
  Expected expected{reference_of(problem, given), reference_of(linear, terms)};
  // A sigmoid's own rounding does not shrink with its argument.
  for (std::size_t slot = 0; problem.activation == Activation::sigmoid && slot < given.size(); ++slot) {
    for (std::size_t i = 0; double& magnitude : expected.magnitudes[slot]) {
      magnitude += std::abs(expected.wanted[slot][i++]);
    }
  }
  // An activation's tail is zero in float32 long before it is in float64, and zero times infinity is NaN.
  for (std::size_t slot = 0; is_factor && !traits_of(problem.activation).is_clamp && slot < given.size(); ++slot) {
    for (const double value : expected.wanted[slot]) expected.may_be_nan[slot].push_back(std::isinf(value));
  }
  return expected;
}

// As in a depthwise convolution, a gradient that is not finite times the padding before a signal may be nothing or NaN.
// Between sequences it must be nothing.
Expected expect_convolution(const Causal& problem, Data data, const std::vector<Values>& given) {
  Expected expected = expect_results(problem, data, given);
  if (!problem.gradients || problem.activation != Activation::identity || problem.output_gate ||
      problem.initial_states || problem.seq_idx || problem.cu_seqlens)
    return expected;
  const i64 channels = problem.input.sizes[1], steps = problem.input.sizes[2], taps = problem.weight.sizes[1];
  std::vector<bool>& allowed = expected.may_be_nan[grad_weight_slot];
  allowed.resize(expected.wanted[grad_weight_slot].size());
  for (i64 i = 0; i < std::ssize(given[output_slot]) && !allowed.empty(); ++i) {
    if (std::isfinite(given[output_slot][i])) continue;
    for (i64 tap = 0; i % steps < (taps - 1 - tap) * problem.dilation; ++tap)
      allowed[i / steps % channels * taps + tap] = true;
  }
  return expected;
}

void share_unless_indexed(const CausalUpdate& problem, SharedAxes& axes) {
  if (problem.state_indices) axes.batch.clear();
}

}  // namespace
}  // namespace chanwise::causal

namespace chanwise {

template <>
Checking<Causal> checking_of() {
  return {.fill = causal::fill_convolution, .expect = causal::expect_convolution};
}

template <>
Checking<CausalUpdate> checking_of() {
  using namespace causal;
  return {.fill = fill_update, .expect = expect_results<CausalUpdate>, .share = share_unless_indexed};
}

}  // namespace chanwise
