// How a batch norm is checked: each result's magnitude carries those of the numbers that it is made from.
#include "ops/checking.h"

#include <cmath>

#include "ops/norm/definition.h"
#include "ops/norm/problem.h"

namespace chanwise::norm {
namespace {

void fill_parts(const Norm& problem, Filling& operand) {
  Values& values = operand.values;
  const std::size_t size = values.size() / 3;
  for (std::size_t at = 0; at < size; ++at) {
    const bool is_first = at < static_cast<std::size_t>(shape_of(problem).channels);
    values[at] = operand.integer(is_first ? 2 : 0, 9);
    values[2 * size + at] = std::abs(values[2 * size + at]);
    if (values[at] == 0) values[size + at] = values[2 * size + at] = 0;
  }
}

void fill_operand(const Norm& problem, Filling& operand) {
  const Slot slot = operand.slot % branch_slots;
  if (slot == running_mean_slot) operand.draw();
  if (slot == running_var_slot) std::ranges::generate(operand.values, [&] { return operand.real(0.5, 2); });
  if (slot == parts_slot && is_forward(problem)) fill_parts(problem, operand);
  // A slope far out in a tail is 0 in one type and not in another, which decides between NaN and infinity.
  if (slot == moments_slot && !has_statistics(problem) && operand.data == Data::non_finite) {
    for (double& value : operand.values) value /= 8;
  }
}

class Bounds {
 public:
  Bounds(const Norm& problem, const std::vector<Values>& given, Expected& expected)
      : problem_(problem), given_(given), wanted_(expected.wanted), magnitudes_(expected.magnitudes) {
    for (std::size_t slot = 0; slot < wanted_.size(); ++slot) magnitudes_[slot].resize(wanted_[slot].size());
  }

  void of_channel(i64 channel) {
    channel_ = channel;
    for (const Side& side : sides_) {
      if (has_statistics(problem_)) of_statistics(side);
      if (has_sums(problem_)) of_sums(side);
      if (has_grad_input(problem_)) of_gradient(side);
    }
    for (i64 at = 0; at < shape_.values(); ++at) {
      if (problem_.grad_residual) add(grad_residual_slot, at, gradient(at));
      if (!has_apply(problem_)) continue;
      // No activation is steeper than 1.5.
      const double output = 1.5 * argument(at) + size(output_slot, at);
      add(output_slot, at, output);
      add(mean_slot, at / shape_.pixels, (output + rounding_ * size(output_slot, at)) / pixels_);
    }
  }

 private:
  // `at` counts the channel's elements in the operand.
  [[nodiscard]] i64 index(Slot slot, i64 at) const {
    if (!roles[slot].axes.batch || slot == mean_slot) return at * shape_.channels + channel_;
    return (at / shape_.pixels * shape_.channels + channel_) * shape_.pixels + at % shape_.pixels;
  }
  // A term that is not finite spoils a result altogether, or not at all.
  [[nodiscard]] double get(const std::vector<Values>& values, Slot slot, i64 at = 0) const {
    const double value = values[slot].empty() ? 0 : values[slot][index(slot, at)];
    return std::isfinite(value) ? value : 0;
  }
  [[nodiscard]] double size(Slot slot, i64 at = 0) const { return std::abs(get(wanted_, slot, at)); }
  [[nodiscard]] double error(Slot slot, i64 at = 0) const { return get(magnitudes_, slot, at); }
  void add(Slot slot, i64 at, double magnitude) {
    if (!magnitudes_[slot].empty()) magnitudes_[slot][index(slot, at)] += magnitude;
  }

  void of_statistics(const Side& side) {
    const auto& [norm, first] = side;
    const Slot moments = first + moments_slot;
    const double inverse = size(moments, inverse_row), scale = size(moments, scale_row);
    const double deviation = inverse > 0 ? 1 / inverse : 0, mean = size(moments, mean_row) + deviation;
    // Merging parts multiplies the errors of their means by their distances, but never squares the mean.
    const double relative = norm.frozen ? 1 : 1 + mean * inverse;
    add(moments, mean_row, mean);
    add(moments, inverse_row, inverse * relative);
    add(moments, scale_row, scale * relative);
    add(moments, shift_row, size(first + bias_slot) + mean * scale * (1 + relative));
    add(first + running_mean_slot, 0, std::abs(get(given_, first + running_mean_slot)) + mean);
    add(first + running_var_slot, 0, get(given_, first + running_var_slot) + 2 * deviation * deviation * relative);
  }

  [[nodiscard]] double argument(i64 at) const {
    double magnitude = size(residual_slot, at);
    for (const auto& [norm, first] : sides_) {
      const Slot moments = first + moments_slot;
      // The shift makes up for the scale's error at the mean.
      const double distance = std::abs(get(wanted_, first + input_slot, at) - get(wanted_, moments, mean_row));
      magnitude += (size(first + input_slot, at) + error(moments, mean_row)) * size(moments, scale_row) +
                   size(moments, shift_row) + distance * error(moments, scale_row);
    }
    return magnitude;
  }

  [[nodiscard]] double gradient(i64 at) const {
    const double change = size(output_slot, at) + size(mean_slot, at / shape_.pixels) / pixels_;
    return problem_.activation <= Activation::relu ? change : change * (1 + argument(at));
  }

  void of_sums(const Side& side) {
    const Slot first = side.first, moments = first + moments_slot;
    const i64 terms = problem_.parts ? problem_.parts->sizes[1] : shape_.values();
    double sum = 0, centered = 0;
    for (i64 at = 0; at < terms; ++at) {
      const double term = problem_.parts ? size(parts_slot, at) : gradient(at);
      sum += term;
      centered += problem_.parts
                      ? size(parts_slot, terms + at)
                      : term * std::abs(get(wanted_, first + input_slot, at) - get(wanted_, moments, mean_row));
    }
    const double inverse = size(moments, inverse_row);
    const double share = size(moments, scale_row) / static_cast<double>(std::max<i64>(shape_.values(), 1));
    add(first + grad_bias_slot, 0, sum);
    add(first + grad_weight_slot, 0, centered * inverse);
    add(first + correction_slot, slope_row, share * inverse * inverse * centered);
    add(first + correction_slot, offset_row, share * (sum + inverse * inverse * centered * size(moments, mean_row)));
  }

  void of_gradient(const Side& side) {
    const Slot first = side.first, correction = first + correction_slot;
    for (i64 at = 0; at < shape_.values(); ++at) {
      // It may be read back from the residual's gradient.
      const double term = gradient(at) + rounding_ * size(grad_residual_slot, at);
      add(first + grad_input_slot, at,
          term * size(first + moments_slot, scale_row) +
              size(first + input_slot, at) * (size(correction, slope_row) + error(correction, slope_row)) +
              size(correction, offset_row) + error(correction, offset_row));
    }
  }

  const Norm& problem_;
  const std::vector<Values>& given_;
  const std::vector<Values>& wanted_;
  std::vector<Values>& magnitudes_;
  std::vector<Side> sides_ = sides_of(problem_);
  Shape shape_ = shape_of(problem_);
  double pixels_ = static_cast<double>(shape_.pixels);
  // Half a last place of an image, as a magnitude.
  double rounding_ = problem_.main.input.dtype == DType::bfloat16  ? 0x1p11
                     : problem_.main.input.dtype == DType::float16 ? 0x1p8
                                                                   : 1;
  i64 channel_ = 0;
};

Expected expect_norm(const Norm& problem, Data /*data*/, const std::vector<Values>& given) {
  Expected expected{reference_of(problem, given)};
  Bounds bounds(problem, given, expected);
  for (i64 channel = 0; channel < problem.main.input.sizes[1]; ++channel) bounds.of_channel(channel);
  // An infinite mean may have met its like.
  for (const Slot slot : {moments_slot, running_mean_slot}) {
    for (const Slot own : {slot, branch_slots + slot}) {
      for (const double value : expected.wanted[own]) expected.may_be_nan[own].push_back(std::isinf(value));
    }
  }
  return expected;
}

void share_norm(const Norm& /*problem*/, SharedAxes& axes) {
  for (const Slot first : {0, branch_slots}) {
    axes.channel.insert(axes.channel.end(), {{first + moments_slot, 1}, {first + correction_slot, 1}});
  }
  axes.channel.push_back({parts_slot, 2});
}

}  // namespace
}  // namespace chanwise::norm

namespace chanwise {

template <>
Checking<Norm> checking_of() {
  return {.fill = norm::fill_operand, .expect = norm::expect_norm, .share = norm::share_norm};
}

}  // namespace chanwise
