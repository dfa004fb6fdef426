// One-dimensional problems, stated as tasks of the streaming kernels.
#include "ops/depthwise/algorithms.h"
#include "ops/depthwise/epilogue.h"
#include "ops/shared/streaming/task.h"

namespace chanwise::depthwise {

Verdict plan_streaming(const Depthwise& problem, const Request& request) {
  if (problem.input.sizes.size() != 3) return Refusal{Reason::rank, "needs one spatial axis"};
  const bool sums_weights = problem.pass == Pass::grad_weight;
  const Geometry geometry = sums_weights ? geometry_of(problem) : filtering_of(problem).geometry;
  const Axis& axis = geometry.axes[2];
  if (problem.input.sizes[1] != problem.output.sizes[1]) return Refusal{Reason::multiplier, "needs multiplier 1"};
  if (axis.stride != 1 || axis.spread != 1 || axis.dilation != 1 || axis.pad < 0) {
    return Refusal{Reason::window, "needs stride 1, dilation 1 and less padding than taps"};
  }

  streaming::Task task{.input = problem.input,
                       .output = problem.output,
                       .weight_dtype = problem.weight.dtype,
                       .filters = {.channel = geometry.weight.channel,
                                   .tap = geometry.weight.spatial[2],
                                   .first_tap = geometry.first_tap,
                                   .bias = geometry.bias_stride,
                                   .has_bias = problem.bias && !has_full_bias(problem)},
                       .taps = axis.taps,
                       .pad = axis.pad,
                       .epilogue = problem.epilogue,
                       .full_bias = has_full_bias(problem) ? problem.bias : std::nullopt,
                       .residual = problem.residual,
                       .slots = {.input = input_slot,
                                 .weight = weight_slot,
                                 .output = output_slot,
                                 .bias = bias_slot,
                                 .residual = residual_slot,
                                 .grad_weight = weight_slot,
                                 .grad_bias = bias_slot}};
  if (sums_weights) task.sums = static_cast<const FilterSums&>(partial_sums_of(problem, geometry));
  if (problem.pass == Pass::grad_input) {
    std::swap(task.input, task.output);
    std::swap(task.slots.input, task.slots.output);
  }
  return streaming::plan(task, request);
}

}  // namespace chanwise::depthwise
