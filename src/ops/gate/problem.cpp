#include "ops/gate/problem.h"

#include <algorithm>
#include <numeric>

#include "core/activation.h"

namespace chanwise {
namespace {

using namespace gate;

template <const Target& Vectors>
Verdict plan_on(const Task& task, const Request& /*request*/) {
  return plan_vector(Vectors, task);
}

template <class Kind, Verdict (*Plan)(const Task&, const Request&)>
Verdict as_task(const Kind& problem, const Request& request) {
  return Plan(task_of(problem), request);
}

template <class Kind>
constexpr auto list = std::to_array<Algorithm<Kind>>({
#ifdef __x86_64__
    {"gate_avx512", Device::Kind::cpu, {.batch_invariant = true}, as_task<Kind, plan_on<avx512>>},
    {"gate_avx2", Device::Kind::cpu, {.batch_invariant = true}, as_task<Kind, plan_on<avx2>>},
#endif
    {"gate_baseline", Device::Kind::cpu, {.batch_invariant = true}, as_task<Kind, plan_on<baseline>>},
    {"reference", Device::Kind::cpu, {.batch_invariant = true}, as_task<Kind, plan_reference>},
    {"gate", Device::Kind::cuda, {.batch_invariant = true}, as_task<Kind, plan_streaming>},
});

Work work_of(const Task& task) {
  const auto& [rows, columns] = task.arrangement.matrix;
  return {.bytes = task.arrangement.bytes(),
          .multiply_adds = (task.is_backward() ? 2 : 1) * static_cast<double>(rows.count * columns.count)};
}

Task task_from(matrix::Tensors tensors, Activation activation) {
  const Dims sizes = tensors[input_slot].view.sizes, gate_sizes = tensors[gate_slot].view.sizes;
  std::bitset<matrix::most_axes> shared;
  for (std::size_t axis = 0; axis < sizes.size(); ++axis) shared[axis] = gate_sizes[axis] != sizes[axis];
  for (const int slot : {gate_slot, gate_gradient_slot}) {
    if (auto& tensor = tensors[slot]; tensor && shared.any()) {
      tensor.view = broadcast_to(tensor.view, sizes);
      tensor.per_column = true;
    }
  }
  return {
      .arrangement = matrix::arrange(tensors, tensors[input_gradient_slot] ? input_gradient_slot : output_slot, shared),
      .activation = activation,
      .gate_sizes = gate_sizes};
}

matrix::Tensor half_of(View view, Slot slot, bool second) {
  const std::ptrdiff_t shift = second ? view.sizes[1] / 2 * step_of(view, 1) * size_of(view.dtype) : 0;
  view.sizes[1] /= 2;
  view.alignment = static_cast<int>(std::gcd(view.alignment, shift));
  return {.view = view, .slot = slot, .shift = shift};
}

}  // namespace

void validate(const Gate& problem) {
  validate(problem.activation);
  const Dims &input = problem.input.sizes, &gate = problem.gate.sizes;
  const auto fits = [](std::int64_t own, std::int64_t whole) { return own == whole || own == 1; };
  if (input.empty()) throw InvalidArgument("input must have at least one axis");
  if (!std::ranges::equal(gate, input, fits)) {
    throw InvalidArgument("gate (" + join(gate) + ") must have the size of input (" + join(input) +
                          ") or 1 on each axis");
  }
  if (problem.input_gradient.has_value() != problem.gate_gradient.has_value()) {
    throw InvalidArgument("the backward pass writes both grad_input and grad_gate");
  }
  if (problem.input_gradient && problem.residual) throw InvalidArgument("the backward pass takes no residual");
  matrix::check_dtypes(operands_of(problem));
}

void validate(const Glu& problem) {
  validate(problem.activation);
  const Dims& input = problem.input.sizes;
  if (input.size() < 2 || input[1] % 2 != 0) {
    throw InvalidArgument("input (" + join(input) + ") must have a batch axis and an even number of channels");
  }
  matrix::check_dtypes(operands_of(problem));
}

Work work_of(const Gate& problem) { return work_of(task_of(problem)); }
Work work_of(const Glu& problem) { return work_of(task_of(problem)); }

std::span<const Algorithm<Gate>> algorithms_for(const Gate& /*problem*/) { return list<Gate>; }
std::span<const Algorithm<Glu>> algorithms_for(const Glu& /*problem*/) { return list<Glu>; }

Task gate::task_of(const Gate& problem) {
  matrix::Tensors tensors;
  for (Slot slot = 0; const Operand& operand : operands_of(problem)) {
    if (operand.view != &absent_view()) tensors[slot] = {.view = *operand.view, .slot = slot};
    ++slot;
  }
  return task_from(tensors, problem.activation);
}

Task gate::task_of(const Glu& problem) {
  matrix::Tensors tensors;
  tensors[input_slot] = half_of(problem.input, slot_of(glu_roles, "input"), problem.gate_first);
  tensors[gate_slot] = half_of(problem.input, slot_of(glu_roles, "input"), !problem.gate_first);
  tensors[output_slot] = {.view = problem.output, .slot = slot_of(glu_roles, "output")};
  if (const auto& gradient = problem.input_gradient) {
    tensors[input_gradient_slot] = half_of(*gradient, slot_of(glu_roles, "grad_input"), problem.gate_first);
    tensors[gate_gradient_slot] = half_of(*gradient, slot_of(glu_roles, "grad_input"), !problem.gate_first);
  }
  return task_from(tensors, problem.activation);
}

}  // namespace chanwise
