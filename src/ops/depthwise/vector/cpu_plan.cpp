#include "ops/depthwise/vector/cpu_plan.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "core/window.h"
#include "device/arithmetic.h"
#include "ops/depthwise/epilogue.h"
#include "ops/depthwise/quantization.h"

namespace chanwise::depthwise::vector {
namespace {

// The most taps of the filter that one output meets on an axis. Gaps in the signal take up the others.
i64 taps_met(const CpuPlan& plan, int index) {
  const Axis& axis = plan.axes[index];
  return ceil_div(plan.filter(index), axis.spread / std::gcd(axis.spread, axis.dilation));
}

void choose_access(CpuPlan& plan) {
  const Kernels& kernels = *plan.kernels;
  const auto is_adjacent = [&](const Role& role) {
    return plan.units >= kernels.lanes && role.strides.channel == 1 && role.sharers == plan.summands;
  };
  for (Role* role : {&plan.signal, &plan.tiled}) role->adjacent = is_adjacent(*role);
  for (Role* role : {&plan.biases, &plan.residuals}) role->adjacent = is_adjacent(*role) && plan.channels_last();
  if (plan.signal.dtype != kernels.dtype || plan.labels) return;
  // A copy pays for itself if it is read many times, or if the pixels of a block would evict each other from the cache.
  constexpr i64 most_taps = 49;
  const bool written_once = !plan.fused && plan.summands == 1 && plan.folded == Outside::zeros;
  const bool plain = plan.signal.adjacent && plan.axes[2].outside == Outside::zeros;
  const bool evicts = plan.signal.strides.spatial[2] * size_of(plan.signal.dtype) % 2048 == 0;
  plan.signal.in_place = plain && ((plan.small && written_once && plan.tiled.adjacent) ||
                                   (plan.filter(0) * plan.filter(1) * plan.filter(2) <= most_taps && !evicts));
  plan.tiled.in_place = plan.tiled.adjacent && (plan.weight_gradient ? plan.signal.in_place : written_once);
}

}  // namespace

std::array<Fold, 3> folds_of(Outside outside, i64 size, i64 begin, i64 end) {
  const i64 beyond = outside == Outside::reflect ? -1 : outside == Outside::replicate ? 0 : 1;
  const auto fold = [&](i64 first, i64 last, i64 direction) {
    return Fold{first, last - first, source_of(outside, first, size), direction};
  };
  const i64 low = std::clamp<i64>(0, begin, end);
  const i64 high = std::clamp(size, begin, end);
  return {fold(begin, low, beyond), fold(low, high, 1), fold(high, end, beyond)};
}

Axis exchanged(Axis axis) {
  std::swap(axis.output, axis.taps);
  std::swap(axis.stride, axis.dilation);
  return axis;
}

CpuPlan cpu_plan_of(const Depthwise& problem, const Kernels& kernels) {
  // The weight is packed in the order of its memory, which is fastest, and mirrored by how the copy is read.
  Depthwise unmirrored = problem;
  unmirrored.mode = Mode::correlation;
  const Geometry stated = geometry_of(unmirrored);
  const bool input_gradient = problem.pass == Pass::grad_input;
  const bool weight_gradient = problem.pass == Pass::grad_weight;
  const Geometry geometry = input_gradient ? filtering_of(problem).geometry : stated;
  const i64 summands = weight_gradient ? 1 : geometry.summands;

  const DType dtype = problem.weight.dtype;
  const DType label = problem.regions && problem.regions->input.dtype == DType::uint8 ? DType::uint8 : DType::uint32;
  const auto [alpha, beta, gamma, step] = stated.scales;

  CpuPlan plan{
      .kernels = &kernels,
      .weight_gradient = weight_gradient,
      .mirrored = (problem.mode == Mode::convolution) != input_gradient,
      .bias = problem.bias.has_value(),
      .full_bias = has_full_bias(problem),
      .residual = problem.residual.has_value(),
      .fused = is_fused(problem),
      .quantized = is_quantized(problem),
      .has_weight_scales = stated.has_weight_scales,
      .epilogue = {problem.epilogue.activation, alpha, beta, gamma, problem.epilogue.derivative},
      .step = step,
      .scale_stride = stated.scale_stride,
      .images = geometry.images,
      .units = problem.weight.sizes[0] / summands,
      .summands = summands,
      .signal = {input_gradient ? output_slot : input_slot, dtype, geometry.input, geometry.multiplier},
      .tiled = {input_gradient ? input_slot : output_slot, result_type(problem), geometry.output, geometry.summands},
      .weight = {weight_slot, dtype, stated.weight},
      .biases = {bias_slot, problem.bias ? problem.bias->dtype : dtype,
                 has_full_bias(problem) ? stated.full_bias : Strides{.channel = stated.bias_stride}, summands},
      .residuals = {residual_slot, dtype, stated.residual, summands},
      .labels = problem.regions.has_value(),
      .signal_labels = {input_gradient ? output_labels_slot : input_labels_slot, label, geometry.input_labels},
      .tiled_labels = {input_gradient ? input_labels_slot : output_labels_slot, label, geometry.output_labels}};
  for (int index = 0; index < 3; ++index) {
    plan.axes[index] = weight_gradient ? exchanged(geometry.axes[index]) : geometry.axes[index];
    if (const Axis& forward = stated.axes[index]; input_gradient && forward.outside != Outside::zeros) {
      plan.folded = forward.outside;
      plan.before[index] = forward.pad;
      plan.after[index] = overhang_of(forward);
    }
  }
  // The sliding kernels add a volume's layers in memory, so there the gaps do not make up for a deeper filter.
  plan.small = !plan.labels && std::max({plan.filter(0), taps_met(plan, 1), taps_met(plan, 2)}) <= 3;
  choose_access(plan);
  return plan;
}

}  // namespace chanwise::depthwise::vector
