// The definition, in float64.
#include <algorithm>
#include <cmath>
#include <vector>

#include "core/element.h"
#include "ops/dense_conv/quantized/problem.h"
#include "ops/shared/epilogue.h"

namespace chanwise::dense_conv::quantized {
namespace {

// In row-major order.
std::vector<double> values_of(const std::optional<View>& view, const void* data) {
  std::vector<double> values;
  if (!view) return values;
  for (const i64 offset : offsets_of(*view)) values.push_back(read_element(view->dtype, data, offset));
  return values;
}

// -1 in the padding that holds a constant.
i64 source_at(const Axis& axis, i64 output, i64 tap) {
  const i64 at = source_of(axis.outside, output * axis.stride - axis.pad + tap * axis.dilation, axis.input);
  return at < axis.input ? std::max<i64>(at, -1) : -1;
}

double to_int8(double v) { return std::isnan(v) ? 0 : std::nearbyint(std::clamp(v, -128.0, 127.0)); }

void run_reference(const QuantizedConv& problem, const Operands& operands) {
  const Geometry g = geometry_of(problem);
  const auto& [down, across] = g.axes;
  const i64 filters = g.groups * g.outputs;
  const auto x = values_of(problem.input, operands[input_slot]), w = values_of(problem.weight, operands[weight_slot]);
  const auto residual = values_of(problem.residual, operands[residual_slot]);
  const auto padding = values_of(problem.padding_values, operands[padding_slot]);
  const auto affine = values_of(problem.affine, operands[affine_slot]);
  const auto rounded_affine = values_of(problem.rounded_affine, operands[rounded_affine_slot]);
  const auto output_affine = values_of(problem.output_affine, operands[output_affine_slot]);
  for (i64 index = 0; const i64 offset : offsets_of(problem.output)) {
    i64 n = index;
    const i64 column = take_from(n, across.output), row = take_from(n, down.output), f = take_from(n, filters);
    double v = 0;
    for (i64 tap = 0; tap < g.taps(); ++tap) {
      const i64 h = source_at(down, row, tap / across.taps), k = source_at(across, column, tap % across.taps);
      for (i64 c = 0; c < g.inputs; ++c) {
        const i64 channel = f / g.outputs * g.inputs + c, plane = n * g.groups * g.inputs + channel;
        const double outside = padding.empty() ? 0 : padding[channel];
        const double value = h < 0 || k < 0 ? outside : x[(plane * down.input + h) * across.input + k];
        v += value * w[(f * g.inputs + c) * g.taps() + tap];
      }
    }
    const auto through = [&](const std::vector<double>& map, double value) {
      return map.empty() ? value : value * map[f] + map[filters + f];
    };
    v = through(affine, v);
    if (problem.rounded_affine) v = through(rounded_affine, to_int8(v));
    v = through(output_affine, activate(problem.activation, problem.residual ? v + residual[index] : v));
    write_element(problem.output.dtype, operands[output_slot], offset,
                  problem.output.dtype == DType::int8 ? to_int8(v) : v);
    ++index;
  }
}

}  // namespace

Verdict plan_reference(const QuantizedConv& problem, const Request& /*request*/) {
  constexpr double terms_per_us = 300;
  return std::vector{Schedule{.on_host = [problem](const Operands& operands) { run_reference(problem, operands); },
                              .estimate_us = work_of(problem).multiply_adds / terms_per_us}};
}

}  // namespace chanwise::dense_conv::quantized
