#include "ops/depthwise/forms.h"

#include <algorithm>
#include <array>
#include <utility>

#include "ops/depthwise/algorithms.h"
#include "ops/depthwise/restate/restate.h"
#include "ops/shared/steps.h"

namespace chanwise::depthwise {
namespace {

// Calls `change` on each schedule, unless the verdict is a refusal.
Verdict amended(Verdict verdict, auto change) {
  if (auto* schedules = std::get_if<std::vector<Schedule>>(&verdict)) std::ranges::for_each(*schedules, change);
  return verdict;
}

Verdict rewired(Verdict verdict, const std::array<Slot, 3>& slots) {
  return amended(std::move(verdict), [&](Schedule& schedule) { rewire(schedule, slots); });
}

// Each schedule of `second`, after the best of `first`.
Verdict in_turn(Verdict first, Verdict second) {
  const auto* schedules = std::get_if<std::vector<Schedule>>(&first);
  if (schedules == nullptr) return first;
  return amended(std::move(second), [&](Schedule& schedule) { run_before(schedules->front(), schedule); });
}

// A one-tap weight gradient of the output's gradient with itself, wanted only for the bias gradient that comes with it.
// It spoils the first tap of each filter, so it must run before the real one.
Depthwise bias_gradient_of(const Depthwise& problem) {
  Depthwise sum{.pass = Pass::grad_weight,
                .input = problem.output,
                .weight = problem.weight,
                .output = problem.output,
                .bias = problem.bias};
  for (std::size_t axis = 2; axis < sum.weight.sizes.size(); ++axis) sum.weight.sizes[axis] = 1;
  return sum;
}

Verdict plan_pass(Planner plan, Forms forms, const Depthwise& problem, const Request& request) {
  Verdict verdict = plan_ordinary(plan, forms, problem, request);
  return forms.restates ? with_restatement(std::move(verdict), plan, forms, problem, request) : verdict;
}

Verdict plan_transposed(Planner plan, Forms forms, const Depthwise& problem, const Request& request) {
  Verdict verdict =
      rewired(plan_pass(plan, forms, adjoint_of(problem), request), {output_slot, weight_slot, input_slot});
  if (problem.pass != Pass::grad_weight || !problem.bias) return verdict;
  return in_turn(rewired(plan(bias_gradient_of(problem), request), {output_slot, weight_slot, output_slot}),
                 std::move(verdict));
}

// A padding mode changes only the results near the border. So the planner's kernels run with zero padding, and the
// general kernel then computes those results again, which keeps each of them rounded once.
Verdict plan_with_border(Planner plan, const Depthwise& problem, const Request& request) {
  Depthwise zero_padded = problem;
  zero_padded.padding_mode = PaddingMode::zeros;
  const Schedule border = schedule_border(problem, *request.gpu);
  return amended(plan(zero_padded, request), [&](Schedule& schedule) {
    schedule.launches.push_back(border.launches.front());
    schedule.fast = schedule.fast && border.estimate_us < schedule.estimate_us;
    schedule.estimate_us += border.estimate_us;
  });
}

// Whether one window starts at each input, on a ring. The input gradient is then such a convolution too.
bool is_periodic(const Depthwise& problem) {
  return problem.padding_mode == PaddingMode::circular && problem.input.sizes == problem.output.sizes &&
         std::ranges::all_of(problem.window.stride, [](std::int64_t stride) { return stride == 1; });
}

Verdict plan_periodic_gradient(Planner plan, Depthwise problem, const Request& request) {
  problem.pass = Pass::forward;
  problem.mode = problem.mode == Mode::correlation ? Mode::convolution : Mode::correlation;
  std::swap(problem.input, problem.output);
  std::swap(problem.window.pad_before, problem.window.pad_after);
  return rewired(plan(problem, request), {output_slot, weight_slot, input_slot});
}

Verdict plan_backward(Planner plan, Forms forms, const Depthwise& problem, const Request& request) {
  if (forms.backward && !problem.transposed && problem.padding_mode == PaddingMode::zeros) {
    if (Verdict joint = plan(problem, request); !std::holds_alternative<Refusal>(joint)) return joint;
  }
  const auto alone = [&](Pass pass) { return plan_restated(plan, forms, in_pass(problem, pass), request); };
  Verdict weight_gradient = alone(Pass::grad_weight);
  // A batch that is too large for the weight gradient must not cost the input gradient its kernel.
  if (request.batch_invariant && request.gpu != nullptr && std::holds_alternative<Refusal>(weight_gradient)) {
    weight_gradient = plan_restated(plan_general, all_forms, in_pass(problem, Pass::grad_weight), request);
  }
  Verdict both = in_turn(rewired(alone(Pass::grad_input), {input_gradient_slot, weight_slot, output_slot}),
                         rewired(std::move(weight_gradient), {input_slot, weight_gradient_slot, output_slot}));
  // A framework does better to choose for each pass by itself.
  return amended(std::move(both), [](Schedule& schedule) { schedule.fast = false; });
}

}  // namespace

Verdict plan_ordinary(Planner plan, Forms forms, const Depthwise& problem, const Request& request) {
  if (problem.input.sizes[1] > problem.output.sizes[1] && !forms.transposed_multiplier) {
    return Refusal{Reason::multiplier, "needs multiplier 1 when transposed"};
  }
  if (problem.padding_mode == PaddingMode::zeros) return plan(problem, request);
  if (request.gpu == nullptr || problem.pass == Pass::grad_weight) {
    return forms.padding_modes ? plan(problem, request) : Refusal{Reason::form, "needs zero padding"};
  }
  if (forms.padding_modes && problem.pass == Pass::forward) return plan(problem, request);
  if (forms.padding_modes && is_periodic(problem)) return plan_periodic_gradient(plan, problem, request);
  return plan_with_border(plan, problem, request);
}

Verdict plan_restated(Planner plan, Forms forms, const Depthwise& problem, const Request& request) {
  if (problem.pass == Pass::backward) return plan_backward(plan, forms, problem, request);
  if (problem.regions && !forms.regions) return Refusal{Reason::form, "takes no regions"};
  return (problem.transposed ? plan_transposed : plan_pass)(plan, forms, problem, request);
}

}  // namespace chanwise::depthwise
