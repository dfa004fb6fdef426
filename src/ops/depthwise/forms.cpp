#include "ops/depthwise/forms.h"

#include <algorithm>
#include <utility>

#include "ops/depthwise/algorithms.h"
#include "ops/depthwise/epilogue.h"

namespace chanwise::depthwise {
namespace {

// Calls `change` on each schedule, unless the verdict is a refusal.
Verdict amended(Verdict verdict, auto change) {
  if (auto* schedules = std::get_if<std::vector<Schedule>>(&verdict)) std::ranges::for_each(*schedules, change);
  return verdict;
}

// Makes the schedule find its input and its output in these slots of the caller's.
void rewire(Schedule& schedule, Slot input, Slot output) {
  for (Launch& launch : schedule.launches) {
    for (Slot& slot : launch.pointers) slot = slot == input_slot ? input : slot == output_slot ? output : slot;
  }
  if (!schedule.on_host) return;
  schedule.on_host = [run = std::move(schedule.on_host), input, output](const Operands& given) {
    Operands operands = given;
    operands[input_slot] = given[input];
    operands[output_slot] = given[output];
    run(operands);
  };
}

void run_before(const Schedule& first, Schedule& schedule) {
  schedule.launches.insert(schedule.launches.begin(), first.launches.begin(), first.launches.end());
  schedule.workspace_bytes = std::max(schedule.workspace_bytes, first.workspace_bytes);
  schedule.estimate_us += first.estimate_us;
  if (!schedule.on_host) return;
  schedule.on_host = [before = first.on_host, after = std::move(schedule.on_host)](const Operands& operands) {
    before(operands);
    after(operands);
  };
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

Verdict plan_transposed(Planner plan, const Depthwise& problem, const Request& request) {
  Verdict verdict = amended(plan(adjoint_of(problem), request),
                            [](Schedule& schedule) { rewire(schedule, output_slot, input_slot); });
  if (problem.pass != Pass::grad_weight || !problem.bias) return verdict;

  Request one = request;
  one.schedules = 1;
  Verdict bias = plan(bias_gradient_of(problem), one);
  if (std::holds_alternative<Refusal>(bias)) return bias;
  Schedule& first = std::get<std::vector<Schedule>>(bias).front();
  rewire(first, output_slot, output_slot);
  return amended(std::move(verdict), [&](Schedule& schedule) { run_before(first, schedule); });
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
  return amended(plan(problem, request), [](Schedule& schedule) { rewire(schedule, output_slot, input_slot); });
}

}  // namespace

Verdict plan_restated(Planner plan, Forms forms, const Depthwise& problem, const Request& request) {
  if (is_fused(problem) && !forms.epilogue) return Refusal{Reason::form, "has no fused epilogue"};
  if (problem.transposed) {
    if (problem.input.sizes[1] != problem.output.sizes[1] && !forms.transposed_multiplier) {
      return Refusal{Reason::multiplier, "needs multiplier 1 when transposed"};
    }
    return plan_transposed(plan, problem, request);
  }
  if (problem.padding_mode == PaddingMode::zeros) return plan(problem, request);
  if (request.gpu == nullptr || problem.pass == Pass::grad_weight) {
    return forms.padding_modes ? plan(problem, request) : Refusal{Reason::form, "needs zero padding"};
  }
  if (forms.padding_modes && problem.pass == Pass::forward) return plan(problem, request);
  if (forms.padding_modes && is_periodic(problem)) return plan_periodic_gradient(plan, problem, request);
  return plan_with_border(plan, problem, request);
}

}  // namespace chanwise::depthwise
