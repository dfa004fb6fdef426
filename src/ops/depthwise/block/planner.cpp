// A block's schedules. The work of its norms and its gate is a few stages, each of which the convolution's kernel
// either does on the way or leaves to a pass of another operator beside it. Every combination is planned, and the
// estimate decides.
#include <algorithm>
#include <iterator>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "chanwise/gate.h"
#include "ops/depthwise/block/problem.h"
#include "ops/depthwise/stages.h"
#include "ops/shared/momentum.h"
#include "ops/shared/steps.h"

namespace chanwise::block {
namespace {

using depthwise::StagedSchedule;
using depthwise::Stages;
using Steps = std::vector<std::optional<Schedule>>;

// What passes between the steps.
constexpr Slot activated_slot = roles.size();         // the convolution's input
constexpr Slot gradient_slot = activated_slot + 1;    // of the convolution's output
constexpr Slot correction_slot = activated_slot + 2;  // of one norm, and then of the other
constexpr Slot sums_slot = activated_slot + 3;
constexpr Slot ungated_slot = activated_slot + 4;  // the gradient of the convolution's input, after a gate
static_assert(ungated_slot < momentum_slot);

struct Image {
  View view;
  Slot slot;
};

std::size_t bytes_in(const View& dense) { return element_count(dense.sizes) * size_of(dense.dtype); }

// The view with which one kernel finds the elements of both, if there is one.
std::optional<View> common_view(View view, const View& other) {
  view.alignment = std::min(view.alignment, other.alignment);
  return lie_alike(view, other) ? std::optional(view) : std::nullopt;
}

bool needs_sums(const std::optional<BlockNorm>& norm) { return norm && (!norm->frozen || norm->weight || norm->bias); }

// The output, where nothing keeps it. A gate's input is larger than that, and is scratch.
Image convolved_of(const Block& problem) {
  if (problem.gate) return {convolution_of(problem).output, convolved_slot};
  return problem.convolved ? Image{*problem.convolved, convolved_slot} : Image{problem.convolution.output, output_slot};
}

std::string label_of(const Stages& stages) {
  return std::string(stages.norm_gradient ? "norm_gradient " : "") + (stages.prologue ? "prologue " : "") +
         (stages.gate_before ? "gate_before " : "") + (stages.sums ? "sums " : "") +
         (stages.normalizes ? "normalizes " : "") + (stages.gate ? "gate " : "");
}

class Planner {
 public:
  /// With an `algorithm`, every step is of that one.
  Planner(const Block& problem, const Request& request, std::string_view algorithm = {})
      : problem_(problem),
        request_(request),
        algorithm_(algorithm),
        input_{problem.convolution.input, input_slot},
        output_{problem.convolution.output, output_slot},
        convolved_(convolved_of(problem)),
        weight_gradient_(problem.grad_weight.value_or(problem.convolution.weight)) {}

  /// Adds the schedules whose kernels have these stages, unless one of them does not apply.
  void offer(Stages stages) {
    if (problem_.before) stages.before = problem_.before->activation;
    if (problem_.after) stages.after = problem_.after->activation;
    if (stages.gate) stages.gate_bias = problem_.gate_bias;
    if (stages.prologue && !problem_.before) return;
    is_forward(problem_) ? offer_forward(stages) : offer_backward(stages);
  }

  [[nodiscard]] Verdict verdict(Refusal otherwise) && {
    if (schedules_.empty()) return otherwise;
    std::erase_if(schedules_, [&](const Schedule& one) { return one.workspace_bytes > request_.workspace_limit; });
    if (schedules_.empty()) return Refusal{Reason::workspace, "needs more workspace"};
    return best_of(std::move(schedules_), request_);
  }

 private:
  void offer_forward(const Stages& stages) {
    const std::optional<BlockNorm>& norm = problem_.after;
    if (stages.sums && !(norm && !norm->frozen)) return;
    if (stages.normalizes && !(norm && norm->frozen && !problem_.convolved && !problem_.mean)) return;
    Steps first;
    if (problem_.before) first.push_back(norm_step(before, NormPass::statistics, input_));
    const Image source = source_for(stages, first);
    if (norm && norm->frozen) first.push_back(norm_step(after, NormPass::statistics, convolved_));
    const Image result = stages.gate ? output_ : convolved_;
    for (const auto& [schedule, parts] : convolutions(Pass::forward, stages, source, result)) {
      Steps steps = first;
      steps.emplace_back(schedule);
      if (norm && !norm->frozen) steps.push_back(norm_step(after, NormPass::statistics, convolved_, {}, parts));
      if (norm && !stages.normalizes) steps.push_back(norm_step(after, NormPass::apply, convolved_, output_));
      if (problem_.gate && !stages.gate) steps.push_back(gate_step(*problem_.gate, convolved_, output_));
      keep(steps, stages, schedule.label, parts, source, result);
    }
  }

  void offer_backward(Stages stages) {
    // The gradient of the convolution's input lies in the block's, until the norm before turns it into that.
    const Image whole{problem_.grad_input.value_or(input_.view), grad_input_slot};
    const bool ungates = problem_.gate_before && !stages.gate_before;
    const Image result = ungates ? Image{convolution_of(problem_).input, ungated_slot} : whole;
    const std::optional<View> beside_input = common_view(result.view, input_.view);
    stages.sums = stages.prologue && needs_sums(problem_.before) && beside_input;
    Steps first;
    Image gradient = output_;
    if (needs_sums(problem_.after)) first.push_back(norm_step(after, NormPass::sums, convolved_, output_));
    if (stages.norm_gradient) {
      const std::optional<View> beside_saved = common_view(output_.view, convolved_.view);
      if (!problem_.after || !beside_saved) return;
      gradient.view = *beside_saved;
      stages.corrected = !problem_.after->frozen;
      stages.mean_gradient = problem_.mean;
    } else if (problem_.after) {
      gradient = scratch_like(output_, gradient_slot);
      first.push_back(norm_step(after, NormPass::grad_input, convolved_, output_, 0, gradient));
    }
    const Image source = source_for(stages, first);
    if (problem_.gate && !stages.gate) {
      const auto again = convolutions(
          Pass::forward, {.prologue = stages.prologue, .gate_before = stages.gate_before, .before = stages.before},
          source, convolved_);
      if (again.empty()) return;
      gradient = scratch_like(convolved_, gradient_slot);
      first.insert(first.end(), {again.front().schedule, gate_step(*problem_.gate, convolved_, output_, gradient)});
    }

    const auto finish = [&](const StagedSchedule& main, const Schedule* second) {
      Steps steps = first;
      if (second != nullptr) steps.emplace_back(*second);
      steps.emplace_back(main.schedule);
      if (needs_sums(problem_.before)) steps.push_back(norm_step(before, NormPass::sums, input_, result, main.parts));
      if (problem_.before) steps.push_back(norm_step(before, NormPass::grad_input, input_, result, 0, result));
      if (ungates) steps.push_back(gate_step(*problem_.gate_before, input_, result, whole));
      keep(steps, stages, main.schedule.label + (second != nullptr ? " + " + second->label : ""), main.parts, source,
           gradient);
    };
    const std::optional<View> both = common_view(source.view, result.view);
    if (both && lie_alike(problem_.convolution.weight, weight_gradient_)) {
      for (const StagedSchedule& joint : convolutions(Pass::backward, stages, {*both, source.slot}, gradient))
        finish(joint, nullptr);
    }

    Stages of_input = stages, of_weight = stages;
    of_input.prologue = of_input.norm_gradient = of_weight.sums = false;
    const Image read = gradient;
    if (stages.norm_gradient) gradient = scratch_like(output_, gradient_slot);
    if (!lie_alike(gradient.view, read.view)) return;
    const auto inputs =
        convolutions(Pass::grad_input, of_input, {stages.sums ? *beside_input : result.view, result.slot}, gradient);
    const auto weights = convolutions(Pass::grad_weight, of_weight, source, read);
    if (inputs.empty() || weights.empty()) return;
    for (const StagedSchedule& input : inputs) finish(input, &weights.front().schedule);
    for (const StagedSchedule& weight : std::span(weights).subspan(1)) finish(inputs.front(), &weight.schedule);
  }

  [[nodiscard]] Image scratch_like(const Image& image, Slot slot) const {
    return {View::dense(image.view.dtype, image.view.sizes, layout_like(input_.view)), slot};
  }

  // What the convolution reads. Without a stage on its loads, that takes one more step.
  Image source_for(const Stages& stages, Steps& steps) const {
    if (problem_.gate_before && !stages.gate_before) {
      const Image gated{convolution_of(problem_).input, activated_slot};
      steps.push_back(gate_step(*problem_.gate_before, input_, gated));
      return gated;
    }
    if (!problem_.before || stages.prologue) return input_;
    const Image activated = scratch_like(input_, activated_slot);
    steps.push_back(norm_step(before, NormPass::apply, input_, activated));
    return activated;
  }

  // Backward, `output` holds the gradient. With `parts`, the step only adds up what the convolution has summed.
  [[nodiscard]] std::optional<Schedule> norm_step(const Side& side, NormPass pass, const Image& input,
                                                  const std::optional<Image>& output = {}, int parts = 0,
                                                  const std::optional<Image>& result = {}) const {
    Norm step = step_of((problem_.*side.norm).value_or(BlockNorm{}), pass, input.view);
    if (parts > 0) {
      step.parts = sums_in(parts);
    } else if (output) {
      step.output = output->view;
      if (side.norm == after.norm) step.mean = problem_.mean;
    }
    if (result) step.main.grad_input = result->view;
    const std::vector<Slot> slots = slots_of<Norm>({{"input", input.slot},
                                                    {"output", output ? output->slot : unused_slot},
                                                    {"grad_input", result ? result->slot : unused_slot},
                                                    {"moments", side.moments},
                                                    {"weight", side.weight},
                                                    {"bias", side.bias},
                                                    {"grad_weight", side.weight},
                                                    {"grad_bias", side.bias},
                                                    {"running_mean", side.running_mean},
                                                    {"running_var", side.running_var},
                                                    {"mean", mean_slot},
                                                    {"correction", correction_slot},
                                                    {"parts", sums_slot}});
    return plan_step(step, present_only(step, slots), request_, algorithm_);
  }

  // With `gradient`, which it writes, it is the backward pass.
  [[nodiscard]] std::optional<Schedule> gate_step(const BlockGate& gate, const Image& input, const Image& output,
                                                  const std::optional<Image>& gradient = {}) const {
    Glu step{.input = input.view, .output = output.view, .activation = gate.activation, .gate_first = gate.gate_first};
    if (gradient) step.input_gradient = gradient->view;
    const std::vector<Slot> slots = slots_of<Glu>(
        {{"input", input.slot}, {"output", output.slot}, {"grad_input", gradient ? gradient->slot : unused_slot}});
    return plan_step(step, slots, request_, algorithm_);
  }

  // A kernel may tell by a null pointer that an operand is absent.
  template <class Kind>
  static std::vector<Slot> present_only(const Kind& step, std::vector<Slot> slots) {
    for (std::size_t slot = 0; const Operand& operand : operands_of(step)) {
      if (operand.view == &absent_view()) slots[slot] = unused_slot;
      ++slot;
    }
    return slots;
  }

  [[nodiscard]] std::vector<StagedSchedule> convolutions(Pass pass, const Stages& stages, const Image& input,
                                                         const Image& output) const {
    Depthwise step = depthwise::in_pass(problem_.convolution, pass);
    step.input = input.view;
    step.output = output.view;
    if (stages.gate_before) step.input.sizes[1] /= 2;
    const bool is_again = pass == Pass::forward && is_backward(problem_);
    if (is_again) {
      step.pass = pass;
      step.bias = problem_.gate_bias;
    }
    if (pass == Pass::grad_weight) step.weight = weight_gradient_;
    if (pass == Pass::backward) step.weight.alignment = std::min(step.weight.alignment, weight_gradient_.alignment);
    std::vector<Slot> slots = slots_of<Depthwise>(
        {{"input", input.slot},
         {"weight", pass == Pass::grad_weight ? grad_weight_slot : weight_slot},
         {"output", output.slot},
         {"bias", !step.bias ? unused_slot
                  : is_again ? gate_bias_slot
                             : bias_slot},
         {"grad_input", problem_.gate_before && !stages.gate_before ? ungated_slot : grad_input_slot},
         {"grad_weight", grad_weight_slot}});
    Request request = request_;
    request.batch_invariant &= pass != Pass::grad_weight;
    if (!stages.any()) {
      if (pass == Pass::backward && (request.gpu == nullptr || request.batch_invariant ||
                                     !(depthwise::can_join_gradients(step) || depthwise::can_pair_gradients(step))))
        return {};
      const std::optional<Schedule> best = plan_step(step, slots, request, algorithm_);
      return best ? std::vector<StagedSchedule>{{*best}} : std::vector<StagedSchedule>{};
    }
    slots.resize(depthwise::parts_slot + 1);
    slots[depthwise::saved_output_slot] = convolved_slot;
    slots[depthwise::mean_gradient_slot] = mean_slot;
    slots[depthwise::moments_before_slot] = before.moments;
    slots[depthwise::moments_after_slot] = after.moments;
    slots[depthwise::correction_slot] = correction_slot;
    slots[depthwise::saved_input_slot] = input_slot;
    slots[depthwise::kept_gradient_slot] = gradient_slot;
    slots[depthwise::gate_bias_slot] = gate_bias_slot;
    slots[depthwise::parts_slot] = sums_slot;
    std::vector<StagedSchedule> schedules;
    for (const auto plan :
         {depthwise::plan_direct_stages, depthwise::plan_banded_stages, depthwise::plan_overlap_stages})
      std::ranges::move(plan(step, stages, request), std::back_inserter(schedules));
    std::ranges::stable_sort(schedules, {}, [](const StagedSchedule& staged) { return staged.schedule.estimate_us; });
    for (StagedSchedule& staged : schedules) rewire(staged.schedule, slots);
    return schedules;
  }

  [[nodiscard]] View sums_in(int parts) const {
    const DType dtype = input_.view.dtype == DType::float64 ? DType::float64 : DType::float32;
    return View::dense(dtype, {is_forward(problem_) ? 3 : 2, parts, problem_.convolution.weight.sizes[0]});
  }

  // `input` and `output` are the convolution's.
  void keep(const Steps& steps, const Stages& stages, const std::string& label, int parts, const Image& input,
            const Image& output) {
    std::optional<Schedule> schedule = in_turn(steps);
    if (!schedule) return;
    schedule->label = label_of(stages) + label;
    schedule->fast = true;
    if (input.slot == activated_slot) add_scratch(*schedule, activated_slot, bytes_in(input.view));
    if (output.slot == gradient_slot) add_scratch(*schedule, gradient_slot, bytes_in(output.view));
    if (problem_.gate && !stages.gate) add_scratch(*schedule, convolved_slot, bytes_in(convolved_.view));
    if (is_backward(problem_) && problem_.gate_before && !stages.gate_before)
      add_scratch(*schedule, ungated_slot, bytes_in(input.view));
    if (is_backward(problem_)) add_scratch(*schedule, correction_slot, bytes_in(sums_in(1)));
    add_scratch(*schedule, sums_slot, bytes_in(sums_in(parts)));
    schedules_.push_back(std::move(*schedule));
  }

  const Block& problem_;
  const Request& request_;
  std::string_view algorithm_;
  Image input_;
  Image output_;
  Image convolved_;
  View weight_gradient_;
  std::vector<Schedule> schedules_;
};

Verdict plan_without_stages(Planner planner) {
  planner.offer({});
  return std::move(planner).verdict({Reason::workspace, "has a step that no algorithm takes"});
}

}  // namespace

Verdict plan_fused(const Block& problem, const Request& request) {
  Planner planner(problem, request);
  if (problem.gate) planner.offer({.gate = problem.gate});
  const Stages opening{.prologue = !problem.gate_before, .gate_before = problem.gate_before};
  planner.offer(opening);
  const auto offer_with = [&](Stages stages, bool Stages::* ending) {
    stages.*ending = true;
    planner.offer(stages);
  };
  for (const Stages& stages : {opening, Stages{}}) {
    if (is_forward(problem)) {
      offer_with(stages, &Stages::sums);
      offer_with(stages, &Stages::normalizes);
    } else {
      offer_with(stages, &Stages::norm_gradient);
    }
  }
  return std::move(planner).verdict({Reason::window, "needs a norm or a gate, and a filter that fits in registers"});
}

Verdict plan_separate(const Block& problem, const Request& request) { return plan_without_stages({problem, request}); }

Verdict plan_reference(const Block& problem, const Request& request) {
  return plan_without_stages({problem, request, "reference"});
}

}  // namespace chanwise::block
