// The definition, in float64 on the CPU: what every other algorithm is tested against. The three passes are one walk
// over the (input, tap, output) triples that meet, and differ only in which of the three they add to.
#include <array>
#include <vector>

#include "core/float16.h"
#include "core/window.h"
#include "ops/depthwise/algorithms.h"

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

  double* row(i64 depth, i64 height) { return values_.data() + (depth * sizes_[1] + height) * sizes_[2]; }
  [[nodiscard]] const std::vector<double>& values() const { return values_; }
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
  Reference(const Geometry& geometry, DType dtype, const Operands& operands, bool has_bias)
      : geometry_(geometry),
        dtype_(dtype),
        bias_(has_bias ? operands[bias_slot] : nullptr),
        input_(dtype, operands[input_slot], geometry.input, geometry, &Axis::input),
        weight_(dtype, operands[weight_slot], geometry.weight, geometry, &Axis::taps, geometry.first_tap),
        output_(dtype, operands[output_slot], geometry.output, geometry, &Axis::output) {}

  void forward() {
    for (i64 filter = 0; filter < geometry_.channels * geometry_.multiplier; ++filter) {
      weight_.load(0, filter);
      for (i64 image = 0; image < geometry_.images; ++image) {
        input_.load(image, filter / geometry_.multiplier);
        output_.fill(bias_ != nullptr ? read_element(dtype_, bias_, filter * geometry_.bias_stride) : 0);
        for_each_product([](double x, double w, double& y) { y += x * w; });
        output_.store(image, filter);
      }
    }
  }

  void grad_input() {
    for (i64 channel = 0; channel < geometry_.channels; ++channel) {
      for (i64 image = 0; image < geometry_.images; ++image) {
        input_.fill(0);
        for (i64 filter = channel * geometry_.multiplier; filter < (channel + 1) * geometry_.multiplier; ++filter) {
          weight_.load(0, filter);
          output_.load(image, filter);
          for_each_product([](double& dx, double w, double dy) { dx += w * dy; });
        }
        input_.store(image, channel);
      }
    }
  }

  void grad_weight() {
    for (i64 filter = 0; filter < geometry_.channels * geometry_.multiplier; ++filter) {
      weight_.fill(0);
      double bias_gradient = 0;
      for (i64 image = 0; image < geometry_.images; ++image) {
        input_.load(image, filter / geometry_.multiplier);
        output_.load(image, filter);
        for_each_product([](double x, double& dw, double dy) { dw += x * dy; });
        for (const double dy : output_.values()) bias_gradient += dy;
      }
      weight_.store(0, filter);
      if (bias_ != nullptr) write_element(dtype_, bias_, filter * geometry_.bias_stride, bias_gradient);
    }
  }

 private:
  static i64 input_at(const Axis& axis, i64 output, i64 tap) {
    return output * axis.stride - axis.pad + tap * axis.dilation;
  }

  void for_each_product(auto visit) {
    const auto& [depth, height, width] = geometry_.axes;
    for (i64 kd = 0; kd < depth.taps; ++kd) {
      for (i64 kh = 0; kh < height.taps; ++kh) {
        const Range depths = outputs_inside(depth, kd);
        const Range heights = outputs_inside(height, kh);
        for (i64 kw = 0; kw < width.taps; ++kw) {
          const Range widths = outputs_inside(width, kw);
          double tap = weight_.row(kd, kh)[kw];
          for (i64 d = depths.begin; d < depths.end; ++d) {
            for (i64 h = heights.begin; h < heights.end; ++h) {
              double* inputs = input_.row(input_at(depth, d, kd), input_at(height, h, kh));
              double* outputs = output_.row(d, h);
              for (i64 w = widths.begin; w < widths.end; ++w) visit(inputs[input_at(width, w, kw)], tap, outputs[w]);
            }
          }
          weight_.row(kd, kh)[kw] = tap;
        }
      }
    }
  }

  const Geometry& geometry_;
  DType dtype_;
  void* bias_;
  Plane input_;
  Plane weight_;
  Plane output_;
};

}  // namespace

Verdict plan_reference(const Depthwise& problem, const Request& /*request*/) {
  const auto run = [problem, geometry = geometry_of(problem)](const Operands& operands) {
    Reference reference(geometry, problem.input.dtype, operands, problem.bias.has_value());
    if (problem.pass == Pass::forward) reference.forward();
    if (problem.pass == Pass::grad_input) reference.grad_input();
    if (problem.pass == Pass::grad_weight) reference.grad_weight();
  };
  constexpr double multiply_adds_per_us = 1000;  // one scalar core, roughly
  return std::vector{Schedule{.on_host = run, .estimate_us = work_of(problem).multiply_adds / multiply_adds_per_us}};
}

}  // namespace chanwise::depthwise
