// What the plan layer and the planners need to know about the gates. Both problems become one task.
#pragma once

#include <array>
#include <span>

#include "chanwise/gate.h"
#include "ops/gate/gate_parameters.h"
#include "ops/gate/vector/kernels.h"
#include "ops/operator.h"
#include "ops/shared/matrix/matrix.h"

namespace chanwise {

void validate(const Gate& problem);
void validate(const Glu& problem);

// These take a valid problem.
Work work_of(const Gate& problem);
Work work_of(const Glu& problem);
std::span<const Algorithm<Gate>> algorithms_for(const Gate& problem);
std::span<const Algorithm<Glu>> algorithms_for(const Glu& problem);

namespace gate {

bool is_forward(const auto& problem) { return !problem.input_gradient; }

inline constexpr auto roles = std::to_array<Role<Gate>>({
    {"input", field<&Gate::input>, {.batch = true, .channel = true}},
    {"gate", field<&Gate::gate>, {.batch = true, .channel = true}},
    {"residual", field<&Gate::residual>, {.batch = true, .channel = true}},
    {"output", field<&Gate::output>, {.batch = true, .channel = true}, is_forward},
    {"grad_input", field<&Gate::input_gradient>, {.batch = true, .channel = true}, always},
    {"grad_gate", field<&Gate::gate_gradient>, {.batch = true, .channel = true}, always},
});
static_assert(input_slot == slot_of(roles, "input") && gate_slot == slot_of(roles, "gate") &&
              residual_slot == slot_of(roles, "residual") && output_slot == slot_of(roles, "output") &&
              input_gradient_slot == slot_of(roles, "grad_input") && gate_gradient_slot == slot_of(roles, "grad_gate"));

inline constexpr auto glu_roles = std::to_array<Role<Glu>>({
    {"input", field<&Glu::input>, {.batch = true}},
    {"output", field<&Glu::output>, {.batch = true}, is_forward},
    {"grad_input", field<&Glu::input_gradient>, {.batch = true}, always},
});

/// A column is an element of the gate, and its rows are the elements of the input that share it.
struct Task {
  matrix::Arrangement arrangement;
  Activation activation;
  Dims gate_sizes;

  [[nodiscard]] bool has(int slot) const { return static_cast<bool>(arrangement.tensors[slot]); }
  [[nodiscard]] bool is_backward() const { return has(input_gradient_slot); }
  [[nodiscard]] bool is_broadcast() const { return arrangement.matrix.rows.count != 1; }
};

Task task_of(const Gate& problem);
Task task_of(const Glu& problem);

// Each lives in the file or folder of its name.
Verdict plan_reference(const Task& task, const Request& request);
Verdict plan_streaming(const Task& task, const Request& request);
Verdict plan_vector(const Target& target, const Task& task);

}  // namespace gate
}  // namespace chanwise
