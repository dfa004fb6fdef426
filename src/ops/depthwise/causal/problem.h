// What the plan layer and the planners need to know about the causal problems.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "chanwise/causal.h"
#include "core/line.h"
#include "core/view.h"
#include "ops/algorithm.h"
#include "ops/depthwise/causal/shape_parameters.h"
#include "ops/depthwise/problem.h"

namespace chanwise {

void validate(const Causal& problem);
void validate(const CausalUpdate& problem);
std::size_t hash_of(const Causal& problem);
std::size_t hash_of(const CausalUpdate& problem);

// These take a valid problem.
std::vector<Operand> operands_of(const Causal& problem);
std::vector<Operand> operands_of(const CausalUpdate& problem);
std::string line_of(const Causal& problem);
std::string line_of(const CausalUpdate& problem);
Work work_of(const Causal& problem);
Work work_of(const CausalUpdate& problem);
std::span<const Algorithm<Causal>> algorithms_for(const Causal& problem);
std::span<const Algorithm<CausalUpdate>> algorithms_for(const CausalUpdate& problem);

namespace depthwise::causal {

// Both problems begin with the input, weight, output and bias, in the slots of any depthwise problem.
inline constexpr Slot initial_states_slot = 4;
inline constexpr Slot final_states_slot = 5;
inline constexpr Slot seq_idx_slot = 6;
inline constexpr Slot cu_seqlens_slot = 7;
inline constexpr Slot grad_input_slot = 8;
inline constexpr Slot grad_weight_slot = 9;
inline constexpr Slot grad_bias_slot = 10;
inline constexpr Slot grad_initial_states_slot = 11;

inline constexpr Slot state_slot = 4;
inline constexpr Slot cache_seqlens_slot = 5;
inline constexpr Slot state_indices_slot = 6;

Causal parse_convolution(Line& line);
CausalUpdate parse_update(Line& line);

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
Verdict plan_update(const CausalUpdate& problem, const Request& request);

}  // namespace depthwise::causal
}  // namespace chanwise
