// The int8 form of a depthwise problem.
#pragma once

#include <array>
#include <string_view>
#include <utility>

#include "ops/depthwise/problem.h"

namespace chanwise::depthwise {

/// A product is at most 2^14, so float32 sums so many exactly.
inline constexpr i64 most_float_taps = 1 << 10;

inline constexpr auto scale_fields = std::to_array<std::pair<std::string_view, double Quantization::*>>({
    {"input_scale", &Quantization::input_scale},
    {"weight_scale", &Quantization::weight_scale},
    {"residual_scale", &Quantization::residual_scale},
    {"output_scale", &Quantization::output_scale},
});

inline bool is_quantized(const Depthwise& problem) { return problem.weight.dtype == DType::int8; }

/// The type that a forward pass or an input gradient writes. That of an adjoint is its input's.
inline DType result_type(const Depthwise& problem) {
  return (problem.pass == Pass::grad_input ? problem.input : problem.output).dtype;
}

/// Checks all that is particular to an int8 problem, whose sizes are valid.
void validate_quantized(const Depthwise& problem);

/// Throws unless the filters' own scales, which must be in the host's memory, are finite and positive.
void check_weight_scales(const Depthwise& problem, const Operands& operands);

/// Appends the result's type, and the filters' own scales as the last pointer argument.
void add_quantization(const Depthwise& problem, Launch& launch);

}  // namespace chanwise::depthwise
