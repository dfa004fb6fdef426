// The definition, in float64 on the CPU: what every other algorithm is tested against.
#include <cmath>
#include <vector>

#include "core/element.h"
#include "ops/layer_norm/problem.h"

namespace chanwise::layer_norm {
namespace {

using Channels = std::vector<double>;

double mean_of(const Channels& a, const Channels& b) {
  long double sum = 0;
  for (std::size_t channel = 0; channel < a.size(); ++channel) sum += a[channel] * b[channel];
  return static_cast<double>(sum / static_cast<long double>(a.size()));
}

// The channels of an operand, at one pixel or for all.
class Pixels {
 public:
  Pixels(const std::optional<View>& view, void* data, i64 channels) : data_(data), channels_(channels) {
    if (!view) return;
    const std::size_t axis = view->sizes.size() > 1 ? 1 : 0;
    dtype_ = view->dtype;
    step_ = step_of(*view, axis);
    View pixels = *view;
    pixels.sizes[axis] = 1;
    offsets_ = offsets_of(pixels);
  }

  [[nodiscard]] std::size_t count() const { return offsets_.size(); }

  [[nodiscard]] Channels read(std::size_t pixel, double if_absent = 0) const {
    Channels values(channels_, if_absent);
    for (i64 channel = 0; channel < channels_ && count() > 0; ++channel) {
      values[channel] = read_element(dtype_, data_, offsets_[pixel] + channel * step_);
    }
    return values;
  }

  void write(std::size_t pixel, const Channels& values) const {
    for (i64 channel = 0; channel < channels_ && count() > 0; ++channel) {
      write_element(dtype_, data_, offsets_[pixel] + channel * step_, values[channel]);
    }
  }

 private:
  void* data_;
  i64 channels_;
  DType dtype_ = DType::float64;
  i64 step_ = 0;
  std::vector<std::int64_t> offsets_;
};

void compute(const LayerNorm& problem, const Operands& operands) {
  const i64 channels = problem.input.sizes[1];
  const auto pixels_of = [&](const std::optional<View>& view, Slot slot) {
    return Pixels(view, operands[slot], channels);
  };
  const Pixels input = pixels_of(problem.input, input_slot), output = pixels_of(problem.output, output_slot);
  const Pixels input_gradient = pixels_of(problem.input_gradient, input_gradient_slot);
  const Channels ones(channels, 1), weight = pixels_of(problem.weight, weight_slot).read(0, 1),
                                    bias = pixels_of(problem.bias, bias_slot).read(0);
  Channels weight_gradient(channels), bias_gradient(channels), result(channels);
  for (std::size_t pixel = 0; pixel < input.count(); ++pixel) {
    Channels x = input.read(pixel);
    for (int time = 0; time < 2; ++time) {  // The second time removes the first mean's rounding error.
      const double mean = mean_of(x, ones);
      for (double& value : x) value -= mean;
    }
    const double scale = 1 / std::sqrt(mean_of(x, x) + problem.epsilon);
    for (double& value : x) value *= scale;
    if (is_forward(problem)) {
      for (i64 c = 0; c < channels; ++c) result[c] = x[c] * weight[c] + bias[c];
      output.write(pixel, result);
      continue;
    }
    Channels change = output.read(pixel);
    for (i64 c = 0; c < channels; ++c) {
      weight_gradient[c] += change[c] * x[c];
      bias_gradient[c] += change[c];
      change[c] *= weight[c];
    }
    const double through_mean = mean_of(change, ones), through_variance = mean_of(change, x);
    for (i64 c = 0; c < channels; ++c) result[c] = scale * (change[c] - through_mean - x[c] * through_variance);
    input_gradient.write(pixel, result);
  }
  pixels_of(problem.weight_gradient, weight_gradient_slot).write(0, weight_gradient);
  pixels_of(problem.bias_gradient, bias_gradient_slot).write(0, bias_gradient);
}

}  // namespace

Verdict plan_reference(const LayerNorm& problem, const Request& /*request*/) {
  constexpr double multiply_adds_per_us = 50;
  return std::vector{Schedule{.on_host = [problem](const Operands& operands) { compute(problem, operands); },
                              .estimate_us = work_of(problem).multiply_adds / multiply_adds_per_us}};
}

}  // namespace chanwise::layer_norm
