// The description of a batch norm's steps, and their planner. docs/fused-wgrad.md explains its fields.
#include <array>
#include <cmath>

#include "chanwise/norm.h"
#include "core/fields.h"
#include "ops/norm/steps.h"
#include "ops/operator.h"

namespace chanwise {
namespace {

bool is_forward(const Norm& problem) { return !problem.gradients; }

constexpr auto roles = std::to_array<Role<Norm>>({
    {"input", field<&Norm::input>},
    {"moments", field<&Norm::moments>, {}, is_forward},
    {"scale", field<&Norm::scale>, {}, is_forward},
    {"bias", field<&Norm::parameters, &NormParameters::bias>, {}, always},
    {"mean", field<&Norm::parameters, &NormParameters::mean>},
    {"variance", field<&Norm::parameters, &NormParameters::variance>},
    {"gain", field<&Norm::parameters, &NormParameters::gain>},
    {"shift", field<&Norm::parameters, &NormParameters::shift>},
    {"grad_scale", field<&Norm::gradients, &NormGradients::scale>, {}, always},
    {"grad_bias", field<&Norm::gradients, &NormGradients::bias>},
    {"slope", field<&Norm::gradients, &NormGradients::slope>, {}, always},
    {"offset", field<&Norm::gradients, &NormGradients::offset>, {}, always},
    {"grad_input", field<&Norm::gradients, &NormGradients::input>, {}, always},
});

View usual_view(std::string_view name, const Dims& input, Format format) {
  if (name.ends_with("input")) return format.dense(input);
  return View::dense(format.dtype == DType::float64 ? format.dtype : DType::float32,
                     name == "moments" ? Dims{2, input[1]} : Dims{input[1]});
}

void options(Fields& fields, Norm& problem) {
  bool backward = problem.gradients.has_value();
  fields.choice("pass", backward, direction_names);
  fields.require("pass", backward || !problem.gradients, "takes no gradients");
  if (backward) made(problem.gradients);
  fields.real("epsilon", problem.epsilon, 0);
}

void shapes(Fields& fields, Norm& problem, Format format) {
  const Dims input = fields.sizes("input", problem.input.sizes);
  if (!problem.gradients) made(problem.parameters);
  for (const Role<Norm>& role : std::span(roles).first(roles.size() - 1)) {
    if (View* view = role.field(problem, false)) fields.view(role.name, *view, usual_view(role.name, input, format));
  }
  if (problem.gradients) fields.view("grad_input", problem.gradients->input, format.dense(input));
}

// A step numbers its operands from 0. This gives it those of the problem that are named.
Schedule on_operands(Schedule step, std::string_view names) {
  std::vector<Slot> slots;
  for (const std::string_view name : split(names, ' ')) {
    slots.push_back(static_cast<Slot>(std::ranges::find(roles, name, &Role<Norm>::name) - roles.begin()));
  }
  step.launches.front().pointers = slots;
  step.on_host = [slots, run = std::move(step.on_host)](const Operands& operands) {
    Operands own{};
    std::ranges::transform(slots, own.begin(), [&](Slot slot) { return operands[slot]; });
    run(own);
  };
  return step;
}

Verdict plan_steps(const Norm& problem, const Request& /*request*/) {
  const auto& [dtype, sizes, strides, alignment] = problem.input;
  const i64 pixels = sizes[2] * sizes[3];
  const norm::Channels channels{
      .count = sizes[1], .epsilon = problem.epsilon, .values = static_cast<double>(sizes[0] * pixels)};
  if (!problem.gradients) {
    return std::vector{on_operands(plan_affine(channels, dtype), "moments scale bias mean variance gain shift")};
  }
  const Schedule sums = on_operands(plan_gradients(channels, dtype), "moments scale grad_scale grad_bias slope offset");
  const std::optional<View>& gradient = problem.gradients->input;
  if (!gradient) return std::vector{sums};
  const norm::Matrix matrix = layout_like(problem.input) == Layout::channels_last
                                  ? norm::Matrix{.rows = sizes[0] * pixels, .columns = sizes[1]}
                                  : norm::Matrix{.rows = sizes[0], .columns = sizes[1] * pixels, .run = pixels};
  Schedule both = on_operands(plan_correction(matrix, dtype, std::min(alignment, gradient->alignment)),
                              "grad_input input slope offset");
  run_before(sums, both);
  return std::vector{both};
}

}  // namespace

void validate(const Norm& problem) {
  const View& input = problem.input;
  if (input.sizes.size() != 4 || element_count(input.sizes) == 0 || !is_floating(input.dtype)) {
    throw InvalidArgument("input must be batch x channels x height x width, not empty, of a floating-point dtype");
  }
  if (problem.parameters.has_value() == problem.gradients.has_value()) {
    throw InvalidArgument("a norm takes either the operands of its forward pass or those of its backward pass");
  }
  if (!std::isfinite(problem.epsilon)) throw InvalidArgument("epsilon must be finite");
  for (const Operand& operand : operands_of(problem)) {
    const View& view = *operand.view;
    if (!lie_alike(view, View::dense(view.dtype, view.sizes, layout_like(input)))) {
      throw InvalidArgument(std::string(operand.name) + " must be dense, in the input's layout");
    }
  }
}

Work work_of(const Norm& problem) {
  if (!problem.gradients || !problem.gradients->input)
    return {.bytes = 32 * static_cast<double>(problem.input.sizes[1])};
  const auto elements = static_cast<double>(element_count(problem.input.sizes));
  return {.bytes = 3 * elements * size_of(problem.input.dtype), .multiply_adds = elements};
}

std::span<const Algorithm<Norm>> algorithms_for(const Norm& /*problem*/) {
  static constexpr auto list = std::to_array<Algorithm<Norm>>({
      {"norm", Device::Kind::cpu, {}, plan_steps},
      {"norm", Device::Kind::cuda, {}, plan_steps},
      {"reference", Device::Kind::cpu, {}, plan_steps},  // as the CPU's steps are plain loops
  });
  return list;
}

template <>
Description<Norm> description_of() {
  return {.name = "norm",
          .roles = roles,
          .keys = "pass input epsilon grad_input dtype layout",
          .options = options,
          .shapes = shapes};
}

}  // namespace chanwise
