// All passes from one list of the definition's terms, in float64.
#include <cmath>
#include <vector>

#include "core/element.h"
#include "core/window.h"
#include "ops/dense_conv/algorithms.h"

namespace chanwise::dense_conv {
namespace {

// An operand's elements in row-major order.
class Elements {
 public:
  Elements(const View& view, void* data) : view_(view), data_(data), values_(element_count(view.sizes)) {}

  void read() {
    for (i64 index = 0; index < std::ssize(values_); ++index) values_[index] = stored(index);
  }
  void write(double alpha, double beta) const {
    for (i64 index = 0; index < std::ssize(values_); ++index) {
      write_element(view_.dtype, data_, offset_of(index),
                    alpha * values_[index] + (beta != 0 ? beta * stored(index) : 0));
    }
  }

  void rectify(const Affine& affine, const Operands& operands) {
    const i64 pixels = view_.sizes[3] * view_.sizes[4];
    for (i64 index = 0; index < std::ssize(values_); ++index) {
      const i64 channel = index / pixels % view_.sizes[channel_axis];
      const auto factor = [&](const View& view, Slot slot) {
        return read_element(view.dtype, operands[slot], channel * step_of(view, 0));
      };
      const double value = std::fma(factor(affine.scale, scale_slot), values_[index], factor(affine.bias, bias_slot));
      double rounded = 0;
      write_element(view_.dtype, &rounded, 0, value < 0 ? 0 : value);
      values_[index] = read_element(view_.dtype, &rounded, 0);
    }
  }

  double& operator[](const Dims& coordinates) {
    i64 index = 0;
    for (std::size_t axis = 0; axis < coordinates.size(); ++axis) index = index * view_.sizes[axis] + coordinates[axis];
    return values_[index];
  }

 private:
  [[nodiscard]] i64 offset_of(i64 index) const {
    i64 offset = 0;
    for (std::size_t axis = view_.sizes.size(); axis-- > 0;)
      offset += take_from(index, view_.sizes[axis]) * step_of(view_, axis);
    return offset;
  }
  [[nodiscard]] double stored(i64 index) const { return read_element(view_.dtype, data_, offset_of(index)); }

  const View& view_;
  void* data_;
  std::vector<double> values_;
};

// An output and a tap that meet the input, along one axis.
struct Meeting {
  i64 output, tile, tap, input;
};

std::vector<Meeting> meetings_of(const DenseConv& problem, std::size_t index) {
  const i64 taps = problem.weight.sizes[4 + index];
  const Axis axis = axis_of(problem.window, index, problem.input.sizes[3 + index], taps);
  std::vector<Meeting> meetings;
  for (i64 tap = 0; tap < taps; ++tap) {
    const auto [begin, end] = outputs_inside(axis, tap);
    for (i64 output = begin; output < end; ++output) {
      meetings.push_back({.output = output,
                          .tile = output / (axis.output / problem.weight.sizes[1 + index]),
                          .tap = problem.mode == Mode::convolution ? taps - 1 - tap : tap,
                          .input = output * axis.stride - axis.pad + tap * axis.dilation});
    }
  }
  return meetings;
}

void run(const DenseConv& problem, const Operands& operands) {
  Elements x(problem.input, operands[input_slot]);
  Elements w(problem.weight, operands[weight_slot]);
  Elements y(problem.output, operands[output_slot]);
  Elements& result = problem.pass == Pass::forward ? y : problem.pass == Pass::grad_input ? x : w;
  for (Elements* values : {&x, &w, &y}) {
    if (values != &result) values->read();
  }
  if (problem.affine) x.rectify(*problem.affine, operands);

  const Dims& sizes = problem.output.sizes;
  const i64 inputs = problem.input.sizes[channel_axis];
  const i64 planes = sizes[channel_axis] == 0 ? 0 : sizes[0] * sizes[1] * inputs;
  const std::vector<Meeting> rows = meetings_of(problem, 0);
  const std::vector<Meeting> columns = meetings_of(problem, 1);
  for (i64 plane = 0; plane < planes; ++plane) {
    i64 n = plane;
    const i64 c = take_from(n, inputs);
    const i64 g = take_from(n, sizes[1]);
    for (const Meeting& row : rows) {
      for (const Meeting& column : columns) {
        double& input = x[{n, g, c, row.input, column.input}];
        double* weight = &w[{g, row.tile, column.tile, c, row.tap, column.tap, 0}];
        double* output = &y[{n, g, 0, row.output, column.output}];
        for (i64 o = 0; o < sizes[channel_axis]; ++o) {
          double& own = output[o * sizes[3] * sizes[4]];
          if (&result == &y) own += input * weight[o];
          if (&result == &x) input += own * weight[o];
          if (&result == &w) weight[o] += own * input;
        }
      }
    }
  }
  result.write(problem.alpha, problem.beta);
}

}  // namespace

Verdict plan_reference(const DenseConv& problem, const Request& /*request*/) {
  constexpr double terms_per_us = 300;
  return std::vector{Schedule{.on_host = [problem](const Operands& operands) { run(problem, operands); },
                              .estimate_us = problem.work().multiply_adds / terms_per_us}};
}

}  // namespace chanwise::dense_conv
