// What the plan layer and the planners need to know about a layer norm.
#pragma once

#include <array>
#include <span>

#include "chanwise/layer_norm.h"
#include "ops/layer_norm/layer_norm_parameters.h"
#include "ops/layer_norm/vector/kernels.h"
#include "ops/operator.h"
#include "ops/shared/matrix/matrix.h"

namespace chanwise {

void validate(const LayerNorm& problem);

// These take a valid problem.
Work work_of(const LayerNorm& problem);
std::span<const Algorithm<LayerNorm>> algorithms_for(const LayerNorm& problem);

namespace layer_norm {

inline bool is_forward(const LayerNorm& problem) { return !problem.input_gradient; }

inline constexpr auto roles = std::to_array<Role<LayerNorm>>({
    {"input", field<&LayerNorm::input>, {.batch = true}},
    {"weight", field<&LayerNorm::weight>},
    {"bias", field<&LayerNorm::bias>},
    {"output", field<&LayerNorm::output>, {.batch = true}, is_forward},
    {"grad_input", field<&LayerNorm::input_gradient>, {.batch = true}, always},
    {"grad_weight", field<&LayerNorm::weight_gradient>, {}, always},
    {"grad_bias", field<&LayerNorm::bias_gradient>, {}, always},
});
static_assert(input_slot == slot_of(roles, "input") && weight_slot == slot_of(roles, "weight") &&
              bias_slot == slot_of(roles, "bias") && output_slot == slot_of(roles, "output") &&
              input_gradient_slot == slot_of(roles, "grad_input"));
inline constexpr Slot weight_gradient_slot = slot_of(roles, "grad_weight");
inline constexpr Slot bias_gradient_slot = slot_of(roles, "grad_bias");

/// The first of the parameters and their gradients, which have one type, or else the input.
const View& first_parameter(const LayerNorm& problem);

/// A row is a pixel, and a column a channel. It leaves out the parameters' gradients.
matrix::Arrangement arrangement_of(const LayerNorm& problem);

// Each lives in the file or folder of its name.
Verdict plan_reference(const LayerNorm& problem, const Request& request);
Verdict plan_streaming(const LayerNorm& problem, const Request& request);
Verdict plan_vector(const Target& target, const LayerNorm& problem);

}  // namespace layer_norm
}  // namespace chanwise
