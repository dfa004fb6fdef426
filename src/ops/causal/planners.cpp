// The GPU schedules of the causal problems.
//
// Streaming and depthwise kernels know nothing of states: they take every sequence to start from zeros. The general
// kernels then compute the few steps at the ends of each sequence that states affect, and the states themselves.
#include "ops/causal/planners.h"

#include <algorithm>
#include <array>

#include "chanwise/depthwise.h"
#include "ops/shared/cost.h"
#include "ops/shared/partial_sums.h"
#include "ops/shared/steps.h"
#include "ops/shared/streaming/task.h"

namespace chanwise::causal {
namespace {

// The taps that the gradient of one output visits.
double visits_per_gradient(const Causal& problem) {
  return problem.activation == Activation::identity ? 1 : 1 + static_cast<double>(problem.weight.sizes[1]);
}

// Puts the launch first, ahead of the one that adds up the parts.
void add_weight_gradient(const Causal& problem, const WeightGradient& p, const Gpu& gpu, Schedule& schedule) {
  const i64 results = p.sums.filters * p.sums.results;
  schedule.launches.insert(schedule.launches.begin(),
                           launch_of(problem, {"ops/causal/general.cu", "causal_weight_gradient", {{"BACKWARD", true}}},
                                     32 * results * (p.sums.parts - p.first_part), p,
                                     {input_slot, weight_slot, output_slot, bias_slot, initial_states_slot,
                                      seq_idx_slot, cu_seqlens_slot, grad_weight_slot, grad_bias_slot, workspace_slot,
                                      convolution_gates.input_gate, convolution_gates.output_gate}));
  const auto terms = static_cast<double>(results) * static_cast<double>(p.convolution.terms() + 32);
  schedule.estimate_us += general_us(gpu, terms * (3 + visits_per_gradient(problem)));
}

std::optional<Refusal> depthwise_refusal_of(const Causal& problem, const Convolution& shape) {
  if (shape.taps <= streaming::most_taps && shape.dilation == 1) {
    return Refusal{Reason::window, "needs more than 16 taps, or a dilation"};
  }
  if (problem.weight.dtype != problem.input.dtype) return Refusal{Reason::dtype, "needs a weight of the input's dtype"};
  if (element_count(problem.input.sizes) == 0 || shape.history > 1 << 24) {
    return Refusal{Reason::size, "needs a non-empty input, and a filter that spans at most 2^24 steps"};
  }
  if (problem.seq_idx || problem.cu_seqlens || problem.input_gate || problem.output_gate || shape.residual.present ||
      problem.adds_input) {
    return Refusal{Reason::form, "takes no sequences, gates or residual"};
  }
  if (problem.gradients && (problem.activation != Activation::identity || problem.initial_states)) {
    return Refusal{Reason::form, "takes no activation or initial states in the backward pass"};
  }
  return std::nullopt;
}

// A pass of the convolution without its states, on these views, which `slots` has in the same order.
std::optional<Schedule> depthwise_pass(Pass pass, const Causal& problem, const View& input, const View& weight,
                                       const std::optional<View>& bias, std::array<Slot, 3> slots,
                                       const Request& request) {
  const Depthwise plain{
      .pass = pass,
      .input = input,
      .weight = rearranged(weight, {0, -1, 1}),
      .output = problem.output,
      .bias = bias,
      .window = {.dilation = {problem.dilation}, .pad_before = {history_of(weight.sizes[1], problem.dilation)}},
      .epilogue = {.activation = problem.activation}};
  return plan_step(
      plain,
      slots_of<Depthwise>({{"input", slots[0]}, {"weight", slots[1]}, {"bias", slots[2]}, {"output", output_slot}}),
      request);
}

}  // namespace

FilterSums sums_of(const CausalGradients& gradients) {
  const Filters filters = filters_of(gradients.weight, gradients.bias);
  const i64 taps = gradients.weight.sizes[1];
  return {.filters = gradients.weight.sizes[0],
          .taps = taps,
          .results = taps + (filters.has_bias ? 1 : 0),
          .columns = taps,
          .filter_stride = filters.channel,
          .tap_strides = {0, 0, filters.tap},
          .bias_stride = filters.bias};
}

// Index arithmetic bounds the general kernels, at about 60 instructions for each tap that a thread visits.
double general_us(const Gpu& gpu, double visits) { return issue_us(60 * visits, gpu); }

void add_steps(const Causal& problem, const Convolution& shape, const Gpu& gpu, Schedule& schedule) {
  const i64 count = (shape.positions() + shape.state_positions()) * shape.channels;
  if (count == 0) return;
  const bool backward = problem.gradients.has_value();
  schedule.launches.push_back(launch_of(
      problem, {"ops/causal/general.cu", "causal_steps", {{"BACKWARD", backward}}}, count, shape,
      {input_slot, weight_slot, output_slot, bias_slot, initial_states_slot, final_states_slot, seq_idx_slot,
       cu_seqlens_slot, grad_input_slot, grad_initial_states_slot, convolution_gates.input_gate,
       convolution_gates.output_gate, convolution_gates.residual, grad_input_gate_slot, grad_output_gate_slot}));
  const double visits = 4 + static_cast<double>(shape.taps) * (backward ? visits_per_gradient(problem) : 1);
  schedule.estimate_us += general_us(gpu, static_cast<double>(count) * visits);
}

Verdict plan_general(const Causal& problem, const Request& request) {
  const Gpu& gpu = *request.gpu;
  const Convolution shape = shape_of(problem);
  Schedule schedule;
  if (problem.gradients && shape.channels > 0) {
    FilterSums sums = sums_of(*problem.gradients);
    // Enough warps to fill the card, if that leaves each thread a few terms.
    const i64 wanted =
        std::min(ceil_div(i64{128} * gpu.multiprocessors, sums.filters * sums.results), shape.terms() / 256);
    sums.parts = static_cast<int>(std::clamp<i64>(wanted, 1, most_parts(sums, problem.weight.dtype, request)));
    add_up_parts(sums, problem.weight.dtype, schedule, grad_weight_slot, grad_bias_slot);
    add_weight_gradient(problem, {.convolution = shape, .sums = sums}, gpu, schedule);
  }
  add_steps(problem, shape, gpu, schedule);
  return std::vector{schedule};
}

Verdict plan_streaming(const Causal& problem, const Request& request) {
  Convolution ends = shape_of(problem);
  ends.ends_only = true;
  streaming::Task task{.input = problem.input,
                       .output = problem.output,
                       .weight_dtype = problem.weight.dtype,
                       .filters = ends.filters,
                       .taps = ends.taps,
                       .pad = ends.taps - 1,
                       .epilogue = {.activation = problem.activation},
                       .residual = ends.residual.present ? problem.residual : std::nullopt,
                       .dilation = problem.dilation,
                       .input_gate = problem.input_gate,
                       .output_gate = problem.output_gate,
                       .late_residual = ends.residual.present,
                       .adds_input = problem.adds_input,
                       .masked = problem.seq_idx || problem.cu_seqlens,
                       .slots = {.input = input_slot,
                                 .weight = weight_slot,
                                 .output = output_slot,
                                 .bias = bias_slot,
                                 .residual = convolution_gates.residual,
                                 .input_gate = convolution_gates.input_gate,
                                 .output_gate = convolution_gates.output_gate,
                                 .grad_input = grad_input_slot,
                                 .grad_weight = grad_weight_slot,
                                 .grad_bias = grad_bias_slot,
                                 .grad_input_gate = grad_input_gate_slot,
                                 .grad_output_gate = grad_output_gate_slot}};
  if (problem.gradients) {
    task.sums = sums_of(*problem.gradients);
    task.grad_input = problem.gradients->input;
    task.grad_input_gate = problem.gradients->input_gate;
    task.grad_output_gate = problem.gradients->output_gate;
    task.skips_head = !task.masked && ends.head() > 0;
    task.spare_parts = ends.terms() > 0 ? 1 : 0;
  }

  return streaming::plan(task, request, [&](Schedule& schedule, const streaming::WorkspaceMap& map) {
    const Gpu& gpu = *request.gpu;
    if (task.spare_parts > 0) add_weight_gradient(problem, {ends, map.sums, map.sums.parts - 1}, gpu, schedule);
    add_steps(problem, ends, gpu, schedule);
    if (!task.masked) return;
    const TapMasks masks{ends, streaming::mask_pitch(ends.steps), map.masks_offset};
    const i64 count = ends.images * masks.row_pitch;
    schedule.launches.insert(schedule.launches.begin(),
                             launch_of(problem, {"ops/causal/tap_masks.cu", "causal_tap_masks"}, count, masks,
                                       {seq_idx_slot, cu_seqlens_slot, workspace_slot}));
    schedule.estimate_us += general_us(gpu, static_cast<double>(count * ends.taps));
  });
}

Verdict plan_depthwise(const Causal& problem, const Request& request) {
  Convolution ends = shape_of(problem);
  ends.ends_only = true;
  if (const auto refusal = depthwise_refusal_of(problem, ends)) return *refusal;
  std::optional<Schedule> schedule;
  if (const auto& to = problem.gradients) {
    schedule = in_turn(std::array{depthwise_pass(Pass::grad_input, problem, to->input, problem.weight, {},
                                                 {grad_input_slot, weight_slot, unused_slot}, request),
                                  depthwise_pass(Pass::grad_weight, problem, problem.input, to->weight, to->bias,
                                                 {input_slot, grad_weight_slot, grad_bias_slot}, request)});
  } else {
    schedule = depthwise_pass(Pass::forward, problem, problem.input, problem.weight, problem.bias,
                              {input_slot, weight_slot, bias_slot}, request);
  }
  if (!schedule) return Refusal{Reason::size, "needs a problem that a depthwise kernel takes"};
  add_steps(problem, ends, *request.gpu, *schedule);
  return std::vector{*schedule};
}

Verdict plan_update(const CausalUpdate& problem, const Request& request) {
  const Update shape = shape_of(problem);
  const int unrolled_taps = shape.taps <= streaming::most_taps ? static_cast<int>(shape.taps) : 0;
  const Kernel kernel{
      "ops/causal/update.cu",
      "causal_update",
      {{"TAPS", unrolled_taps}, {"ONE_STEP", shape.steps == 1}, {"RING", problem.cache_seqlens && shape.slots > 0}}};
  const i64 count = shape.images * shape.channels;
  const double visits =
      static_cast<double>(shape.steps) * static_cast<double>(shape.taps) + static_cast<double>(shape.slots);
  return std::vector{Schedule{.launches = {launch_of(problem, kernel, count, shape,
                                                     {input_slot, weight_slot, output_slot, bias_slot, state_slot,
                                                      cache_seqlens_slot, state_indices_slot, update_gates.input_gate,
                                                      update_gates.output_gate, update_gates.residual})},
                              .estimate_us = general_us(*request.gpu, static_cast<double>(count) * visits),
                              .fast = true}};
}

}  // namespace chanwise::causal
