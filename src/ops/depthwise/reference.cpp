// The definition, in float64 on the CPU: what every other algorithm is tested against. The three passes are one walk
// over the (input, tap, output) triples that meet, and differ only in which of the three they add to.
#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "core/element.h"
#include "core/window.h"
#include "ops/depthwise/algorithms.h"
#include "ops/depthwise/epilogue.h"
#include "ops/depthwise/quantization.h"

namespace chanwise::depthwise {
namespace {

using Sizes = std::array<i64, 3>;

// One channel of one image of an operand, or one filter, as dense doubles.
class Plane {
 public:
  Plane(DType dtype, void* data, const Strides& strides, const Geometry& geometry, i64 Axis::* size, i64 origin = 0)
      : dtype_(dtype),
        data_(data),
        strides_(strides),
        sizes_{geometry.axes[0].*size, geometry.axes[1].*size, geometry.axes[2].*size},
        origin_(origin),
        values_(sizes_[0] * sizes_[1] * sizes_[2]) {}

  [[nodiscard]] i64 index_of(i64 depth, i64 row) const { return (depth * sizes_[1] + row) * sizes_[2]; }
  double& operator[](i64 index) { return values_[index]; }
  std::vector<double>& values() { return values_; }
  void fill(double value) { std::ranges::fill(values_, value); }

  void load(i64 image, i64 channel) {
    for_each(image, channel, [&](double& value, i64 offset) { value = read_element(dtype_, data_, offset); });
  }
  void store(i64 image, i64 channel) {
    for_each(image, channel, [&](double value, i64 offset) { write_element(dtype_, data_, offset, value); });
  }

 private:
  void for_each(i64 image, i64 channel, auto visit) {
    const i64 first = origin_ + image * strides_.image + channel * strides_.channel;
    const auto& step = strides_.spatial;
    auto value = values_.begin();
    for (i64 d = 0; d < sizes_[0]; ++d) {
      for (i64 h = 0; h < sizes_[1]; ++h) {
        for (i64 w = 0; w < sizes_[2]; ++w) visit(*value++, first + d * step[0] + h * step[1] + w * step[2]);
      }
    }
  }

  DType dtype_;
  void* data_;
  Strides strides_;
  Sizes sizes_;
  i64 origin_;
  std::vector<double> values_;
};

class Reference {
 public:
  Reference(const Depthwise& problem, const Geometry& geometry, const Operands& operands)
      : problem_(problem),
        geometry_(geometry),
        operands_(operands),
        dtype_(problem.weight.dtype),
        input_(problem.input.dtype, operands[input_slot], geometry.input, geometry, &Axis::input),
        weight_(dtype_, operands[weight_slot], geometry.weight, geometry, &Axis::taps, geometry.first_tap),
        output_(problem.output.dtype, operands[output_slot], geometry.output, geometry, &Axis::output) {
    if (!problem.regions) return;
    const DType labels = problem.regions->input.dtype;
    labels_ = {{labels, operands[input_labels_slot], geometry.input_labels, geometry, &Axis::input},
               {labels, operands[output_labels_slot], geometry.output_labels, geometry, &Axis::output}};
  }

  void forward() {
    for (i64 channel = 0; channel < problem_.output.sizes[1]; ++channel) {
      for (i64 image = 0; image < geometry_.images; ++image) {
        output_.fill(0);
        for (i64 filter = channel * geometry_.summands; filter < (channel + 1) * geometry_.summands; ++filter) {
          weight_.load(0, filter);
          input_.load(image, filter / geometry_.multiplier);
          for_each_product(image, [](double x, double w, double& y) { y += x * w; });
        }
        finish(output_, &Axis::output, image, channel);
      }
    }
  }

  void grad_input() {
    for (i64 channel = 0; channel < geometry_.channels; ++channel) {
      for (i64 image = 0; image < geometry_.images; ++image) {
        input_.fill(0);
        for (i64 filter = channel * geometry_.multiplier; filter < (channel + 1) * geometry_.multiplier; ++filter) {
          weight_.load(0, filter);
          output_.load(image, filter / geometry_.summands);
          for_each_product(image, [](double& dx, double w, double dy) { dx += w * dy; });
        }
        finish(input_, &Axis::input, image, channel);
      }
    }
  }

  void grad_weight() {
    for (i64 filter = 0; filter < geometry_.channels * geometry_.multiplier; ++filter) {
      weight_.fill(0);
      double bias_gradient = 0;
      for (i64 image = 0; image < geometry_.images; ++image) {
        input_.load(image, filter / geometry_.multiplier);
        output_.load(image, filter / geometry_.summands);
        for_each_product(image, [](double x, double& dw, double dy) { dw += x * dy; });
        for (const double dy : output_.values()) bias_gradient += dy;
      }
      weight_.store(0, filter);
      if (problem_.bias) write_element(dtype_, operands_[bias_slot], filter * geometry_.bias_stride, bias_gradient);
    }
  }

 private:
  // Applies the epilogue to a plane of sums, and stores it.
  void finish(Plane& sums, i64 Axis::* size, i64 image, i64 channel) const {
    const Epilogue& epilogue = problem_.epilogue;
    std::vector<double>& values = sums.values();
    const auto add = [&](Slot slot, const Strides& strides, double scale) {
      Plane terms((slot == bias_slot ? problem_.bias : problem_.residual)->dtype, operands_[slot], strides, geometry_,
                  size);
      terms.load(image, channel);
      for (std::size_t i = 0; i < values.size(); ++i) values[i] += scale * terms.values()[i];
    };
    const Quantization& scales = problem_.quantization;  // all 1 unless it is int8
    double unit = scales.input_scale * scales.weight_scale;
    if (scales.weight_scales)
      unit *= read_element(DType::float32, operands_[weight_scales_slot], channel * geometry_.scale_stride);
    for (double& v : values) v *= epilogue.alpha;
    if (problem_.bias) {
      add(bias_slot, has_full_bias(problem_) ? geometry_.full_bias : Strides{.channel = geometry_.bias_stride},
          epilogue.beta);
    }
    for (double& v : values) v *= unit;
    if (problem_.residual) add(residual_slot, geometry_.residual, epilogue.gamma * scales.residual_scale);
    for (double& v : values) {
      v = (epilogue.derivative ? derivative_of : activate)(epilogue.activation, v);
      if (is_quantized(problem_)) v = std::nearbyint(v / scales.output_scale);
    }
    sums.store(image, channel);
  }

  static i64 input_at(const Axis& axis, i64 output, i64 tap) {
    return source_of(axis.outside, output * axis.stride - axis.pad + tap * axis.dilation, axis.input);
  }

  void for_each_product(i64 image, auto visit) {
    for (Plane& labels : labels_) labels.load(image, 0);
    const auto& [depth, height, width] = geometry_.axes;
    for (i64 kd = 0; kd < depth.taps; ++kd) {
      for (i64 kh = 0; kh < height.taps; ++kh) {
        const Range depths = outputs_reading(depth, kd);
        const Range heights = outputs_reading(height, kh);
        for (i64 kw = 0; kw < width.taps; ++kw) {
          const Range widths = outputs_reading(width, kw);
          double tap = weight_[weight_.index_of(kd, kh) + kw];
          for (i64 d = depths.begin; d < depths.end; ++d) {
            for (i64 h = heights.begin; h < heights.end; ++h) {
              const i64 source = input_.index_of(input_at(depth, d, kd), input_at(height, h, kh));
              const i64 target = output_.index_of(d, h);
              for (i64 w = widths.begin; w < widths.end; ++w) {
                const i64 from = source + input_at(width, w, kw);
                if (labels_.empty() || labels_[0][from] == labels_[1][target + w])
                  visit(input_[from], tap, output_[target + w]);
              }
            }
          }
          weight_[weight_.index_of(kd, kh) + kw] = tap;
        }
      }
    }
  }

  const Depthwise& problem_;
  const Geometry& geometry_;
  const Operands& operands_;
  DType dtype_;
  Plane input_;
  Plane weight_;
  Plane output_;
  std::vector<Plane> labels_;  // of the input and the output, if there are regions
};

}  // namespace

Verdict plan_reference(const Depthwise& problem, const Request& /*request*/) {
  const auto run = [problem, geometry = geometry_of(problem)](const Operands& operands) {
    check_weight_scales(problem, operands);
    Reference reference(problem, geometry, operands);
    if (problem.pass == Pass::forward) reference.forward();
    if (problem.pass == Pass::grad_input) reference.grad_input();
    if (problem.pass == Pass::grad_weight) reference.grad_weight();
  };
  constexpr double multiply_adds_per_us = 1000;  // one scalar core, roughly
  return std::vector{Schedule{.on_host = run, .estimate_us = work_of(problem).multiply_adds / multiply_adds_per_us}};
}

}  // namespace chanwise::depthwise
