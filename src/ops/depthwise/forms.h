// Transposed convolution, padding modes and the joint backward pass, restated as problems that a planner already takes.
//
// A planner that is listed through `plan_forms` never sees `transposed`. Instead, its input gradient may come with a
// bias and an epilogue. On a GPU it never sees a padding mode in the input gradient either.
#pragma once

#include "ops/depthwise/problem.h"

namespace chanwise::depthwise {

/// What a planner's own kernels can do. The rest is done around them where that is possible, and else refused.
struct Forms {
  bool padding_modes = false;  // `Axis::outside`, in the forward pass and the weight gradient
  /// A transposed convolution's multiplier: summands in the forward pass and the weight gradient, and a multiplier
  /// beside a spread in the input gradient.
  bool transposed_multiplier = false;
  /// Some of `Pass::backward`, with zero padding and not transposed. What the planner refuses runs as two passes.
  bool backward = false;
  bool regions = false;
  /// Whether its kernels are worth copying operands for, where it refuses a pass or takes it poorly. See restate/.
  /// It must then also give a float32 result of 16-bit operands.
  bool restates = false;
  /// The parts of a larger sum: any multiplier, and negative padding.
  bool takes_parts = false;
};

inline constexpr Forms all_forms{.padding_modes = true, .transposed_multiplier = true, .regions = true};

using Planner = Verdict (*)(const Depthwise&, const Request&);

/// For a single pass that is not transposed, without copying an operand.
Verdict plan_ordinary(Planner plan, Forms forms, const Depthwise& problem, const Request& request);

Verdict plan_restated(Planner plan, Forms forms, const Depthwise& problem, const Request& request);

template <Planner Plan, Forms Own = Forms{}>
Verdict plan_forms(const Depthwise& problem, const Request& request) {
  return plan_restated(Plan, Own, problem, request);
}

}  // namespace chanwise::depthwise
