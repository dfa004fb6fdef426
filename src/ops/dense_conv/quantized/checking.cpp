// How a quantised convolution is checked. Each result gets the interval that its roundings allow.
#include "ops/checking.h"

#include <cmath>

#include "ops/dense_conv/quantized/problem.h"
#include "ops/shared/epilogue.h"

namespace chanwise::dense_conv::quantized {
namespace {

constexpr double share_of_error = 0x1p-19;  // as in `Expected`

// The factors bring the values near the range of what takes them next: that of int8, or of an activation's bend.
void fill_affine(const QuantizedConv& problem, Filling& operand) {
  const bool is_exact = operand.data == Data::integers;
  const bool gives_steps =
      operand.slot == affine_slot ? problem.rounded_affine.has_value() : operand.slot == output_affine_slot;
  const double term = problem.input.dtype == DType::int8 && !is_exact ? 5000 : 2;
  const double given = operand.slot == affine_slot           ? term * std::sqrt(geometry_of(problem).depth())
                       : operand.slot == rounded_affine_slot ? 64
                                                             : 4;
  const double wanted = gives_steps ? 64 : 4, factor = std::exp2(std::round(std::log2(wanted / given)));
  for (std::size_t i = 0; i < operand.values.size(); ++i) {
    const double value = i >= operand.values.size() / 2
                             ? wanted / 8 * operand.integer(-4, 4) + operand.integer(0, 1) / 2
                             : factor * std::exp2(operand.integer(-1, 1));
    operand.values[i] = rounded(DType::float32, is_exact ? value : value * operand.real(0.7, 1.3));
  }
}

void fill_layer(const QuantizedConv& problem, Filling& operand) {
  if (operand.slot == output_slot) return;
  if (operand.slot >= affine_slot) return fill_affine(problem, operand);
  if (operand.data != Data::non_finite) return;
  if (operand.dtype == DType::int8) {  // for which the third kind of data is the extremes
    for (double& value : operand.values) value = operand.integer(0, 3) == 0 ? 127 : -128;
  } else if (problem.output.dtype == DType::int8 || problem.rounded_affine) {
    operand.draw();  // A NaN may round to any integer.
  }
}

struct Interval {
  double middle, reach = 0;

  void round() {
    const auto end = [](double v) { return std::nearbyint(std::clamp(v, -128.0, 127.0)); };
    const double low = end(middle - reach), high = end(middle + reach);
    *this = {(low + high) / 2, (high - low) / 2};
  }
};

Expected expect_layer(const QuantizedConv& problem, Data data, const std::vector<Values>& given) {
  const QuantizedConv bare{.input = problem.input,
                           .weight = problem.weight,
                           .output = View::dense(DType::float64, problem.output.sizes),
                           .padding_values = problem.padding_values,
                           .window = problem.window,
                           .padding_mode = problem.padding_mode};
  Expected expected{.wanted = reference_of(bare, given), .counts_split = true};
  if (problem.output.dtype == DType::int32) return expected;
  const bool has_exact_sums = data != Data::random || problem.input.dtype == DType::int8;
  const Values terms = has_exact_sums ? Values{} : magnitudes_of(bare, given)[output_slot];
  const double of_terms = problem.input.dtype == DType::float32 ? 0x1p-15 : share_of_error;  // which may be split
  const bool bends = problem.activation > Activation::relu;
  const double of_step = data == Data::integers && !bends ? 0 : 0x1p-22;
  const Dims& sizes = problem.output.sizes;
  Values& results = expected.wanted[output_slot];
  for (std::size_t i = 0; i < results.size(); ++i) {
    const std::size_t filter = i / (sizes[2] * sizes[3]) % sizes[1];
    Interval v{results[i], has_exact_sums ? 0 : of_terms * terms[i]};
    const auto move = [&](double factor, double shift) {
      v = {v.middle * factor + shift, v.reach * factor + of_step * (std::abs(v.middle * factor) + std::abs(shift))};
    };
    const auto map = [&](Slot slot) { move(given[slot][filter], given[slot][sizes[1] + filter]); };
    if (problem.affine) map(affine_slot);
    if (problem.rounded_affine) v.round(), map(rounded_affine_slot);
    if (problem.residual) move(1, given[residual_slot][i]);
    const double value = activate(problem.activation, v.middle);
    constexpr double steepest = 1.5;
    v = {value, bends ? steepest * v.reach + share_of_error * (std::abs(v.middle) + std::abs(value)) : v.reach};
    if (problem.output_affine) map(output_affine_slot);
    if (problem.output.dtype == DType::int8) v.round();
    results[i] = v.middle;
    expected.magnitudes[output_slot].push_back(v.reach / share_of_error);
  }
  return expected;
}

void share_layer(const QuantizedConv& problem, SharedAxes& axes) {
  const Geometry geometry = geometry_of(problem);
  if (geometry.groups > 1 && geometry.inputs > 1) return;
  axes.channel = {{weight_slot, 0}, {output_slot, 1},         {residual_slot, 1},
                  {affine_slot, 1}, {rounded_affine_slot, 1}, {output_affine_slot, 1}};
  if (geometry.groups > 1) axes.channel.insert(axes.channel.end(), {{input_slot, 1}, {padding_slot, 0}});
}

}  // namespace
}  // namespace chanwise::dense_conv::quantized

namespace chanwise {

template <>
Checking<QuantizedConv> checking_of() {
  namespace own = dense_conv::quantized;
  return {.fill = own::fill_layer, .expect = own::expect_layer, .share = own::share_layer};
}

}  // namespace chanwise
