// How a depthwise block is checked. Its bounds are one number for each channel of a result, from the largest values in
// that channel. They allow for the tensors that a schedule may round between its steps.
#include "ops/checking.h"

#include <cmath>

#include "core/activation.h"
#include "ops/depthwise/block/problem.h"
#include "ops/depthwise/stage_parameters.h"

namespace chanwise::block {
namespace {

constexpr double steepest = 1.5;  // of any activation

bool is_trained(const std::optional<BlockNorm>& norm) { return norm && !norm->frozen; }

void fill_operand(const Block& problem, Filling& operand) {
  for (const Side& side : {before, after}) {
    if (operand.slot == side.running_mean) operand.draw();
    if (operand.slot == side.running_var) std::ranges::generate(operand.values, [&] { return operand.real(0.5, 2); });
  }
  // Through the batch's statistics, an infinity becomes itself or a NaN, by the order of the sums. And where a clamp
  // stops a gradient, its product with an input that is not finite may be left out.
  const bool is_stopped = is_backward(problem) && operand.slot == input_slot && problem.before &&
                          traits_of(problem.before->activation).is_clamp;
  if (is_stopped) operand.draw();
  // A gate multiplies an infinity by a sum whose rounding decides whether it is 0.
  if (!is_trained(problem.before) && !is_trained(problem.after) && !problem.gate_before && !problem.gate) return;
  std::ranges::replace_if(operand.values, [](double value) { return std::isinf(value); }, NAN);
}

// What the bounds need of one norm in one channel.
struct Reach {
  double scale = 1;
  double inverse_deviation = 0;
  double mean = 0;
  double argument = 0;  // the most that the terms of the activation's argument add up to
  double distance = 0;  // the most deviations that the input and the mean add up to
};

class Bounds {
 public:
  /// `problem` has all the optional results, and `values` what the reference leaves in its operands.
  Bounds(const Block& problem, const std::vector<Values>& values, Data data, Expected& expected)
      : problem_(problem), operands_(operands_of(problem)), values_(values), data_(data), expected_(expected) {
    const DType dtype = problem.convolution.input.dtype;
    rounding_ = dtype == DType::bfloat16 ? 0x1p11 : dtype == DType::float16 ? 0x1p8 : 1;
  }

  void add_channel(i64 channel) {
    channel_ = channel;
    is_forward(problem_) ? forward() : backward();
  }

 private:
  // The largest value of a tensor between two steps, and its bound.
  struct Size {
    double peak, error;
  };

  // The sum of the magnitudes of the channel's taps.
  [[nodiscard]] double filter() const {
    double sum = 0;
    for_each(weight_slot, [&](std::size_t i) { sum += std::abs(values_[weight_slot][i]); });
    return sum;
  }

  // The most that a gate before the convolution multiplies a half of its input by, or a gradient.
  [[nodiscard]] double gate_factor() const { return problem_.gate_before ? steepest * peak(input_slot) + 1 : 1; }

  // Of the convolution's output. Forward, it also bounds the statistics of the norm before.
  Size convolution() {
    const Reach first = reach_of(before, input_slot);
    double input = peak(input_slot), error = input;
    if (problem_.gate_before) {
      input *= gate_factor();
      error = (1 + rounding_) * input;
    }
    if (problem_.before) {
      input = steepest * first.argument + 1;
      error = through_norm(before, first, peak(input_slot), 0) + rounding_ * input;
    }
    const double bias = peak(is_forward(problem_) ? bias_slot : gate_bias_slot);
    return {filter() * input + bias, filter() * (error + input) + bias};
  }

  // Of a product of the two halves, each as it is or activated, or of one and the other's slope.
  Size gate() {
    const i64 own = channel_, half = problem_.convolution.output.sizes[1];
    Size product{1, 0};
    for (const i64 channel : {own % half, own % half + half}) {
      channel_ = channel;
      const Size one = convolution();
      const Size activated{steepest * one.peak + 1, steepest * (one.error + rounding_ * one.peak) + 1};
      product = {product.peak * activated.peak, product.error * activated.peak + product.peak * activated.error};
    }
    channel_ = own;
    return product;
  }

  void forward() {
    double error = problem_.gate ? gate().error : convolution().error;
    if (problem_.after) {
      allow(convolved_slot, error);
      const double convolved = peak(convolved_slot);
      error = through_norm(after, reach_of(after, convolved_slot), convolved, error + rounding_ * convolved);
      allow(mean_slot, error + rounding_ * peak(output_slot));
    }
    allow(output_slot, error);
  }

  // Bounds a norm's statistics, and returns the bound of its result.
  double through_norm(const Side& side, const Reach& reach, double input, double error) {
    error += input;
    const double growth = is_trained(problem_.*side.norm) ? 2 * (1 + reach.distance) : 1;
    const double result = growth * reach.scale * error + reach.argument + 1;
    const double inverse = reach.inverse_deviation;
    if (is_backward(problem_)) return steepest * result;
    allow(side.moments, error + reach.mean + result + (inverse + reach.scale) * (1 + 2 * inverse * error));
    allow(side.running_mean, error + 4 * peak(side.running_mean) + 1);
    allow(side.running_var, 8 * input * error + 4 * peak(side.running_var) + 1);
    return steepest * result;
  }

  void backward() {
    const double outputs = count(output_slot),
                 pixels = outputs / static_cast<double>(problem_.convolution.output.sizes[0]);
    const double given = peak(output_slot) + (problem_.mean ? peak(mean_slot) / pixels : 0);
    Size gradient{given, given};
    if (problem_.after) {
      gradient = back_through(after, convolved_slot, gradient);
      if (!stays_whole(problem_.after) || problem_.mean) gradient.error += rounding_ * gradient.peak;
    }
    if (problem_.gate) {
      const Size factor = gate();
      gradient = {given * factor.peak, given * (factor.error + rounding_ * factor.peak)};
    }
    const double input =
        problem_.before ? steepest * reach_of(before, input_slot).argument + 1 : peak(input_slot) * gate_factor();
    const double input_error = input * (stays_whole(problem_.before) && !problem_.gate_before ? 1 : 1 + rounding_);
    allow(bias_slot, outputs * gradient.error);
    allow(grad_weight_slot, outputs * (input * gradient.error + input_error * gradient.peak));
    gradient = {filter() * gradient.peak, filter() * gradient.error};
    if (problem_.before) {
      const bool is_whole =
          stays_whole(problem_.after) && !problem_.mean && !problem_.gate && gradient.peak <= 256 * steepest;
      gradient = back_through(before, input_slot,
                              {gradient.peak, gradient.error + (is_whole ? 0 : rounding_ * gradient.peak)});
    }
    if (problem_.gate_before) gradient.error = gate_factor() * (gradient.error + (1 + rounding_) * gradient.peak);
    allow(grad_input_slot, gradient.error);

    // A gradient that is not finite times zero padding may be nothing or NaN.
    bool is_spoilt = false;
    for (const Slot slot : {output_slot, convolved_slot, mean_slot})
      for_each(slot, [&](std::size_t i) { is_spoilt = is_spoilt || !std::isfinite(values_[slot][i]); });
    if (problem_.gate) is_spoilt = is_spoilt || data_ == Data::non_finite;
    // A curve's slope is zero in the images' type long before it is in float64, and zero times infinity is NaN.
    const bool underflows = problem_.after && !is_linear(problem_.after->activation);
    expected_.may_be_nan[grad_weight_slot].resize(values_[grad_weight_slot].size());
    for_each(grad_weight_slot, [&](std::size_t i) {
      expected_.may_be_nan[grad_weight_slot][i] = is_spoilt || (underflows && std::isinf(values_[grad_weight_slot][i]));
    });
  }

  // Bounds the gradients of a norm's parameters, and returns that of its input.
  Size back_through(const Side& side, Slot input, Size gradient) {
    const Reach reach = reach_of(side, input);
    const double values = count(input), error = steepest * (gradient.error + gradient.peak * reach.argument);
    allow(side.bias, values * error);
    allow(side.weight, values * error * reach.distance);
    if (!is_trained(problem_.*side.norm)) return {reach.scale * steepest * gradient.peak, reach.scale * error};
    const double correction = (peak(side.bias) + reach.distance * peak(side.weight)) / values;
    return {reach.scale * (steepest * gradient.peak + correction),
            reach.scale * error * (2 + reach.distance * reach.distance)};
  }

  // Whether what passes through a norm is still small integers, which no type rounds.
  [[nodiscard]] bool stays_whole(const std::optional<BlockNorm>& norm) const {
    if (!norm) return data_ != Data::random;
    return data_ != Data::random && is_linear(norm->activation) && (norm->frozen || &norm == &problem_.before);
  }

  // In pieces, at least.
  static bool is_linear(Activation activation) {
    return activation == Activation::identity || traits_of(activation).is_clamp;
  }

  [[nodiscard]] Reach reach_of(const Side& side, Slot input) const {
    if (!(problem_.*side.norm)) return {};
    const auto at = [&](int row) {
      const double value = values_[side.moments][row * filters() + channel_];
      return std::isfinite(value) ? std::abs(value) : 0;
    };
    const double scale = at(depthwise::scale_row), inverse = at(depthwise::mean_row + 1),
                 mean = at(depthwise::mean_row);
    return {.scale = scale,
            .inverse_deviation = inverse,
            .mean = mean,
            .argument = peak(input) * scale + at(depthwise::shift_row),
            .distance = (peak(input) + mean) * inverse};
  }

  // Calls `use` with the index of each of the channel's elements. Both halves of a gate share its result.
  void for_each(Slot slot, const auto& use) const {
    if (operands_[slot].view == &absent_view()) return;
    const Dims& sizes = operands_[slot].view->sizes;
    const std::size_t axis = roles[slot].axes.channel && !roles[slot].axes.batch ? 0 : 1;
    const i64 run = element_count(sizes_from(sizes, axis + 1));
    for (i64 outer = 0; outer < (axis == 0 ? 1 : sizes[0]); ++outer) {
      for (i64 channel = channel_ % sizes[axis]; channel < sizes[axis]; channel += filters()) {
        for (i64 i = 0; i < run; ++i) use((outer * sizes[axis] + channel) * run + i);
      }
    }
  }

  [[nodiscard]] i64 filters() const { return problem_.convolution.weight.sizes[0]; }

  [[nodiscard]] double count(Slot image) const {
    return static_cast<double>(element_count(operands_[image].view->sizes)) /
           static_cast<double>(operands_[image].view->sizes[1]);
  }

  [[nodiscard]] double peak(Slot slot) const {
    double most = 0;
    for_each(slot, [&](std::size_t i) {
      if (std::isfinite(values_[slot][i])) most = std::max(most, std::abs(values_[slot][i]));
    });
    return most;
  }

  void allow(Slot slot, double magnitude) {
    if (expected_.wanted[slot].empty()) return;
    expected_.magnitudes[slot].resize(expected_.wanted[slot].size());
    for_each(slot, [&](std::size_t i) { expected_.magnitudes[slot][i] = magnitude; });
  }

  const Block& problem_;
  std::vector<Operand> operands_;
  const std::vector<Values>& values_;
  Data data_;
  Expected& expected_;
  double rounding_;  // to the images' type, as a magnitude
  i64 channel_ = 0;
};

Expected expect_results(const Block& problem, Data data, const std::vector<Values>& given) {
  const i64 channel_count = problem.convolution.weight.sizes[0];
  Block whole = problem;
  if (whole.after && !whole.convolved) whole.convolved = whole.convolution.output;
  for (const Side& side : {before, after}) {
    auto& norm = whole.*side.norm;
    if (norm && is_backward(whole)) norm->weight = norm->bias = View::dense(norm->moments.dtype, {channel_count});
  }
  std::vector<Values> values = given;
  for (std::size_t slot = 0; const Operand& operand : operands_of(whole))
    values[slot++].resize(element_count(operand.view->sizes));
  values = reference_of(whole, std::move(values));

  Expected expected{values};
  for (std::size_t slot = 0; slot < given.size(); ++slot) expected.wanted[slot].resize(given[slot].size());
  Bounds bounds(whole, values, data, expected);
  for (i64 channel = 0; channel < channel_count; ++channel) bounds.add_channel(channel);
  return expected;
}

void share_channels(const Block& problem, SharedAxes& axes) {
  for (const Side& side : {before, after}) {
    if (problem.*side.norm) axes.channel.push_back({side.moments, 1});
  }
  for (OperandAxis& axis : axes.channel) axis.repeats = true;  // in the halves of a gate
}

}  // namespace
}  // namespace chanwise::block

namespace chanwise {

template <>
Checking<DepthwiseBlock> checking_of() {
  return {.fill = block::fill_operand, .expect = block::expect_results, .share = block::share_channels};
}

}  // namespace chanwise
