// The layer of an int8 network, and its planners.
#pragma once

#include <array>
#include <span>

#include "chanwise/quantized_conv.h"
#include "core/window.h"
#include "ops/dense_conv/gemm/gemm_parameters.h"
#include "ops/dense_conv/quantized/geometry_parameters.h"
#include "ops/dense_conv/vector/kernels.h"
#include "ops/operator.h"

namespace chanwise {

void validate(const QuantizedConv& problem);

// These take a valid problem.
Work work_of(const QuantizedConv& problem);
std::span<const Algorithm<QuantizedConv>> algorithms_for(const QuantizedConv& problem);

namespace dense_conv::quantized {

inline constexpr auto roles = std::to_array<Role<QuantizedConv>>({
    {"input", field<&QuantizedConv::input>, {.batch = true}},
    {"weight", field<&QuantizedConv::weight>},
    {"output", field<&QuantizedConv::output>, {.batch = true}, always},
    {"residual", field<&QuantizedConv::residual>, {.batch = true}},
    {"padding_values", field<&QuantizedConv::padding_values>},
    {"affine", field<&QuantizedConv::affine>},
    {"rounded_affine", field<&QuantizedConv::rounded_affine>},
    {"output_affine", field<&QuantizedConv::output_affine>},
});
inline constexpr Slot input_slot = slot_of(roles, "input");
inline constexpr Slot weight_slot = slot_of(roles, "weight");
inline constexpr Slot output_slot = slot_of(roles, "output");
inline constexpr Slot residual_slot = slot_of(roles, "residual");
inline constexpr Slot padding_slot = slot_of(roles, "padding_values");
inline constexpr Slot affine_slot = slot_of(roles, "affine");
inline constexpr Slot rounded_affine_slot = slot_of(roles, "rounded_affine");
inline constexpr Slot output_affine_slot = slot_of(roles, "output_affine");

/// An int8 product is at most 2^14, so float32 sums so many exactly.
inline constexpr i64 most_float_terms = 1 << 10;

inline bool is_one_tap_inside(const Axis& axis) { return axis.taps == 1 && axis.pad == 0 && overhang_of(axis) <= 0; }

/// Throws unless the weight suits the input.
Dims output_sizes(const Dims& input, const Dims& weight, const Window& window);

Geometry geometry_of(const QuantizedConv& problem);

Verdict plan_reference(const QuantizedConv& problem, const Request& request);
Verdict plan_gemm(const QuantizedConv& problem, const Request& request, gemm::Engine engine);
Verdict plan_depthwise(const QuantizedConv& problem, const Request& request);
Verdict plan_vector(const Target& target, const QuantizedConv& problem);

}  // namespace dense_conv::quantized
}  // namespace chanwise
