// How a layer norm is checked. A normalized value n may be off by a share of |n| + 1, however large the mean is.
#include "ops/checking.h"

#include <cmath>
#include <limits>

#include "ops/layer_norm/problem.h"

namespace chanwise {
namespace layer_norm {
namespace {

void fill(const LayerNorm& problem, Filling& operand) {
  if (operand.slot == input_slot && operand.data == Data::random) {
    const double mean = size_of(operand.dtype) == 2 ? 50 : 1e4;  // of every other image
    for (std::size_t i = 0; double& value : operand.values) {
      if (i++ * problem.input.sizes[0] / operand.values.size() % 2 == 1) value = rounded(operand.dtype, value + mean);
    }
  }
  // Whether an infinity times a normalized value near zero is NaN would depend on the rounding.
  for (double& value : operand.values) {
    if (operand.slot == output_slot && std::isinf(value)) value = std::numeric_limits<double>::quiet_NaN();
  }
}

// Adds the magnitudes of the pixel whose channels are `step` apart from `first` on.
void add_pixel(const LayerNorm& problem, const std::vector<Values>& given, i64 first, i64 step,
               std::vector<Values>& sums) {
  const i64 channels = problem.input.sizes[1];
  const auto mean_of = [&](const auto& term) {
    double sum = 0;
    for (i64 c = 0; c < channels; ++c) sum += term(c);
    return sum / static_cast<double>(channels);
  };
  const auto x = [&](i64 c) { return given[input_slot][first + c * step]; };
  const double mean = mean_of(x);
  const double scale = 1 / std::sqrt(mean_of([&](i64 c) { return std::pow(x(c) - mean, 2); }) + problem.epsilon);
  const auto n = [&](i64 c) { return std::abs(x(c) - mean) * scale + 1; };
  const auto weight = [&](i64 c) { return problem.weight ? std::abs(given[weight_slot][c]) : 1; };
  if (is_forward(problem)) {
    for (i64 c = 0; c < channels; ++c) {
      sums[output_slot][first + c * step] = n(c) * weight(c) + (problem.bias ? std::abs(given[bias_slot][c]) : 0);
    }
    return;
  }
  const auto dy = [&](i64 c) { return std::abs(given[output_slot][first + c * step]); };
  const double through_moments = mean_of([&](i64 c) { return dy(c) * weight(c) * n(c); });
  for (i64 c = 0; c < channels; ++c) {
    sums[input_gradient_slot][first + c * step] = scale * (dy(c) * weight(c) + n(c) * through_moments);
    if (problem.weight_gradient) sums[weight_gradient_slot][c] += dy(c) * n(c);
    if (problem.bias_gradient) sums[bias_gradient_slot][c] += dy(c);
  }
}

Expected expect(const LayerNorm& problem, Data /*data*/, const std::vector<Values>& given) {
  Expected expected{reference_of(problem, given)};
  for (std::size_t slot = 0; const Operand& operand : operands_of(problem)) {
    if (operand.written) expected.magnitudes[slot].resize(given[slot].size());
    ++slot;
  }
  const i64 pixels = element_count(sizes_from(problem.input.sizes, 2)), image = problem.input.sizes[1] * pixels;
  for (i64 first = 0; first < std::ssize(given[input_slot]); first += image) {
    for (i64 pixel = 0; pixel < pixels; ++pixel) add_pixel(problem, given, first + pixel, pixels, expected.magnitudes);
  }
  return expected;
}

}  // namespace
}  // namespace layer_norm

template <>
Checking<LayerNorm> checking_of() {
  return {.fill = layer_norm::fill, .expect = layer_norm::expect};
}

}  // namespace chanwise
