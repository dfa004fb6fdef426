#include "ops/norm/vector/totals.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "core/element.h"
#include "ops/norm/definition.h"
#include "ops/shared/momentum.h"

namespace chanwise::norm {
namespace {

// An optional vector with a number for each channel.
struct PerChannel {
  const std::optional<View>& view;
  void* data;

  [[nodiscard]] double read(i64 channel, double absent = 0) const {
    return view ? read_element(view->dtype, data, channel * step_of(*view, 0)) : absent;
  }
  void write(i64 channel, double value) const {
    if (view) write_element(view->dtype, data, channel * step_of(*view, 0), value);
  }
};

// For each channel, the sum over the parts of `term(place in a field, channel)`.
std::vector<double> added_up(i64 field_size, i64 channels, const auto& term) {
  std::vector<double> totals(channels);
  for (i64 first = 0; first < field_size; first += channels) {
    for (i64 channel = 0; channel < channels; ++channel) totals[channel] += term(first + channel, channel);
  }
  return totals;
}

template <class Sum>
void write_moments(const Side& side, std::span<const double> parts, const Operands& operands) {
  const auto& [norm, first] = side;
  const i64 channels = norm.input.sizes[1], size = std::ssize(parts) / 3;
  const auto counts = added_up(size, channels, [&](i64 at, i64) { return parts[at]; });
  auto means = added_up(size, channels, [&](i64 at, i64) { return parts[at] * parts[size + at]; });
  for (i64 channel = 0; channel < channels; ++channel) means[channel] /= std::max(counts[channel], 1.0);
  const auto squares = added_up(size, channels, [&](i64 at, i64 channel) {
    const double distance = parts[size + at] - means[channel];
    return parts[2 * size + at] + parts[at] * distance * distance;
  });

  const PerChannel weights{norm.weight, operands[first + weight_slot]}, biases{norm.bias, operands[first + bias_slot]};
  const PerChannel running_mean{norm.running_mean, operands[first + running_mean_slot]};
  const PerChannel running_var{norm.running_var, operands[first + running_var_slot]};
  auto* const table = static_cast<Sum*>(operands[first + moments_slot]);
  const double momentum = momentum_of(norm.momentum, std::bit_cast<double>(operands[momentum_slot]));
  for (i64 channel = 0; channel < channels; ++channel) {
    const double count = counts[channel], mean = running_mean.read(channel), variance = running_var.read(channel);
    const double inverse =
        1 / std::sqrt((norm.frozen ? variance : squares[channel] / std::max(count, 1.0)) + norm.epsilon);
    const auto moments = ChannelMoments<Sum>::of(norm.frozen ? mean : means[channel], inverse, weights.read(channel, 1),
                                                 biases.read(channel));
    for (i64 row = 0; const Sum value : moments.rows) table[row++ * channels + channel] = value;
    if (count == 0) continue;
    running_mean.write(channel, moved_towards(mean, means[channel], momentum));
    running_var.write(channel, moved_towards(variance, squares[channel] / (count - 1), momentum));
  }
}

template <class Sum>
void write_correction(const Side& side, std::span<const double> parts, const Operands& operands) {
  const auto& [norm, first] = side;
  const i64 channels = norm.input.sizes[1], size = std::ssize(parts) / 2, elements = element_count(norm.input.sizes);
  const auto sums = added_up(size, channels, [&](i64 at, i64) { return parts[at]; });
  const auto centered = added_up(size, channels, [&](i64 at, i64) { return parts[size + at]; });

  const PerChannel of_weights{norm.grad_weight, operands[first + grad_weight_slot]};
  const PerChannel of_biases{norm.grad_bias, operands[first + grad_bias_slot]};
  const auto* const table = static_cast<const Sum*>(operands[first + moments_slot]);
  auto* const corrections = static_cast<Sum*>(operands[first + correction_slot]);
  for (i64 channel = 0; channel < channels; ++channel) {
    ChannelMoments<Sum> moments{};
    for (i64 row = 0; Sum& value : moments.rows) value = table[row++ * channels + channel];
    of_weights.write(channel, centered[channel] * moments.rows[inverse_row]);
    of_biases.write(channel, sums[channel]);
    if (norm.frozen) continue;
    const double per_value = 1 / static_cast<double>(std::max<i64>(elements / channels, 1));
    const auto correction = ChannelCorrection<Sum>::of(moments, sums[channel], centered[channel], per_value);
    for (i64 row = 0; const Sum value : correction.rows) corrections[row++ * channels + channel] = value;
  }
}

}  // namespace

std::vector<double> given_parts(const Norm& problem, const Operands& operands) {
  const View& view = *view_in(problem.parts);
  std::vector<double> parts(element_count(view.sizes));
  for (i64 at = 0; double& value : parts) value = read_element(view.dtype, operands[parts_slot], at++);
  return parts;
}

void finish_statistics(const Side& side, std::span<const double> parts, const Operands& operands) {
  (side.norm.input.dtype == DType::float64 ? write_moments<double> : write_moments<float>)(side, parts, operands);
}

void finish_sums(const Side& side, std::span<const double> parts, const Operands& operands) {
  (side.norm.input.dtype == DType::float64 ? write_correction<double> : write_correction<float>)(side, parts, operands);
}

}  // namespace chanwise::norm
