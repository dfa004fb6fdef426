// What the plan layer and the planners need to know about the causal problems.
#pragma once

#include <array>
#include <span>

#include "chanwise/causal.h"
#include "core/line.h"
#include "ops/causal/shape_parameters.h"
#include "ops/operator.h"

namespace chanwise {

void validate(const Causal& problem);
void validate(const CausalUpdate& problem);

// These take a valid problem.
Work work_of(const Causal& problem);
Work work_of(const CausalUpdate& problem);
std::span<const Algorithm<Causal>> algorithms_for(const Causal& problem);
std::span<const Algorithm<CausalUpdate>> algorithms_for(const CausalUpdate& problem);

namespace causal {

inline bool is_forward(const Causal& problem) { return !problem.gradients; }

// Both problems begin with the input, weight, output and bias.
inline constexpr auto convolution_roles = std::to_array<Role<Causal>>({
    {"input", field<&Causal::input>, {.batch = true, .channel = true}},
    {"weight", field<&Causal::weight>, {.channel = true}},
    {"output", field<&Causal::output>, {.batch = true, .channel = true}, is_forward},
    {"bias", field<&Causal::bias>, {.channel = true}},
    {"initial_states", field<&Causal::initial_states>, {.batch = true, .channel = true}},
    {"final_states", field<&Causal::final_states>, {.batch = true, .channel = true}, is_forward},
    {"seq_idx", field<&Causal::seq_idx>, {.batch = true}},
    {"cu_seqlens", field<&Causal::cu_seqlens>},
    {"grad_input", field<&Causal::gradients, &CausalGradients::input>, {.batch = true, .channel = true}, always},
    {"grad_weight", field<&Causal::gradients, &CausalGradients::weight>, {.channel = true}, always},
    {"grad_bias", field<&Causal::gradients, &CausalGradients::bias>, {.channel = true}, always},
    {"grad_initial_states",
     field<&Causal::gradients, &CausalGradients::initial_states>,
     {.batch = true, .channel = true},
     always},
    {"input_gate", field<&Causal::input_gate>, {.batch = true, .channel = true}},
    {"output_gate", field<&Causal::output_gate>, {.batch = true, .channel = true}},
    {"residual", field<&Causal::residual>, {.batch = true, .channel = true}},
    {"grad_input_gate",
     field<&Causal::gradients, &CausalGradients::input_gate>,
     {.batch = true, .channel = true},
     always},
    {"grad_output_gate",
     field<&Causal::gradients, &CausalGradients::output_gate>,
     {.batch = true, .channel = true},
     always},
});
inline constexpr Slot input_slot = slot_of(convolution_roles, "input");
inline constexpr Slot weight_slot = slot_of(convolution_roles, "weight");
inline constexpr Slot output_slot = slot_of(convolution_roles, "output");
inline constexpr Slot bias_slot = slot_of(convolution_roles, "bias");
inline constexpr Slot initial_states_slot = slot_of(convolution_roles, "initial_states");
inline constexpr Slot final_states_slot = slot_of(convolution_roles, "final_states");
inline constexpr Slot seq_idx_slot = slot_of(convolution_roles, "seq_idx");
inline constexpr Slot cu_seqlens_slot = slot_of(convolution_roles, "cu_seqlens");
inline constexpr Slot grad_input_slot = slot_of(convolution_roles, "grad_input");
inline constexpr Slot grad_weight_slot = slot_of(convolution_roles, "grad_weight");
inline constexpr Slot grad_bias_slot = slot_of(convolution_roles, "grad_bias");
inline constexpr Slot grad_initial_states_slot = slot_of(convolution_roles, "grad_initial_states");
inline constexpr Slot grad_input_gate_slot = slot_of(convolution_roles, "grad_input_gate");
inline constexpr Slot grad_output_gate_slot = slot_of(convolution_roles, "grad_output_gate");

inline constexpr auto update_roles = std::to_array<Role<CausalUpdate>>({
    {"input", field<&CausalUpdate::input>, {.batch = true, .channel = true}},
    {"weight", field<&CausalUpdate::weight>, {.channel = true}},
    {"output", field<&CausalUpdate::output>, {.batch = true, .channel = true}, always},
    {"bias", field<&CausalUpdate::bias>, {.channel = true}},
    {"state", field<&CausalUpdate::state>, {.batch = true, .channel = true}, always},
    {"cache_seqlens", field<&CausalUpdate::cache_seqlens>, {.batch = true}},
    {"state_indices", field<&CausalUpdate::state_indices>, {.batch = true}},
    {"input_gate", field<&CausalUpdate::input_gate>, {.batch = true, .channel = true}},
    {"output_gate", field<&CausalUpdate::output_gate>, {.batch = true, .channel = true}},
    {"residual", field<&CausalUpdate::residual>, {.batch = true, .channel = true}},
});
inline constexpr Slot state_slot = slot_of(update_roles, "state");
inline constexpr Slot cache_seqlens_slot = slot_of(update_roles, "cache_seqlens");
inline constexpr Slot state_indices_slot = slot_of(update_roles, "state_indices");

/// Both problems have these, in different slots.
struct GateSlots {
  Slot input_gate;
  Slot output_gate;
  Slot residual;

  static consteval GateSlots of(const auto& roles) {
    return {slot_of(roles, "input_gate"), slot_of(roles, "output_gate"), slot_of(roles, "residual")};
  }
};
inline constexpr GateSlots convolution_gates = GateSlots::of(convolution_roles);
inline constexpr GateSlots update_gates = GateSlots::of(update_roles);

/// How many steps before an output its first tap lies.
i64 history_of(i64 taps, i64 dilation);

/// The input's type, if there are no states.
DType state_dtype_of(const Causal& problem);
DType state_dtype_of(const CausalUpdate& problem);

/// An entry of an array of indices in the host's memory.
inline i64 index_at(const void* indices, bool is_int64, i64 offset) {
  return is_int64 ? static_cast<const std::int64_t*>(indices)[offset] : static_cast<const int*>(indices)[offset];
}

Convolution shape_of(const Causal& problem);
Update shape_of(const CausalUpdate& problem);
Filters filters_of(const View& weight, const std::optional<View>& bias);

Verdict plan_reference(const Causal& problem, const Request& request);
Verdict plan_reference(const CausalUpdate& problem, const Request& request);
Verdict plan_general(const Causal& problem, const Request& request);
Verdict plan_streaming(const Causal& problem, const Request& request);
Verdict plan_tiled(const Causal& problem, const Request& request);
/// Runs the kernels of plain depthwise convolution, which have tensor cores for long filters.
Verdict plan_depthwise(const Causal& problem, const Request& request);
Verdict plan_update(const CausalUpdate& problem, const Request& request);

}  // namespace causal
}  // namespace chanwise
