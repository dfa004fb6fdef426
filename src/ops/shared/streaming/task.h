// The planner of the streaming kernels, which plain and causal problems both state their work to.
#pragma once

#include <functional>
#include <optional>

#include "chanwise/epilogue.h"
#include "ops/algorithm.h"
#include "ops/shared/streaming/stream_parameters.h"

namespace chanwise::streaming {

/// Where the operator keeps each operand. Those that a task does not use may stay as they are.
struct Slots {
  Slot input = 0, weight = 0, output = 0, bias = 0, residual = 0, input_gate = 0, output_gate = 0;
  Slot grad_input = 0, grad_weight = 0, grad_bias = 0, grad_input_gate = 0, grad_output_gate = 0;
};

/// A filter along the steps of (images, channels, steps), at stride 1, or its gradients.
struct Task {
  View input;
  View output;  // or its gradient
  DType weight_dtype = DType::float32;
  Filters filters;
  i64 taps = 0;
  i64 pad = 0;        // before the input, in multiples of the dilation
  Epilogue epilogue;  // The weight's gradient takes only an activation.
  std::optional<View> full_bias;
  std::optional<View> residual;

  // These need causal padding, and in the backward pass `grad_input`. filter.cuh has the formulas.
  i64 dilation = 1;
  std::optional<View> input_gate;
  std::optional<View> output_gate;
  bool late_residual = false;
  bool adds_input = false;

  bool masked = false;  // whether the workspace holds a TapMask for each output, in rows of `mask_pitch`
  Slots slots;

  // For the weight's gradient.
  std::optional<FilterSums> sums;
  std::optional<View> grad_input;  // to be written too; needs an output as long as the input, and causal padding
  std::optional<View> grad_input_gate;
  std::optional<View> grad_output_gate;
  bool skips_head = false;  // whether to leave out the outputs that meet the padding
  int spare_parts = 0;      // of the sums, after the kernel's own, for another kernel to fill
};

/// Rows of masks start on whole vectors.
constexpr i64 mask_pitch(i64 steps) { return round_up(steps, max_alignment / sizeof(TapMask)); }

/// Where a schedule keeps things in its workspace.
struct WorkspaceMap {
  FilterSums sums;  // at its start, with the spare parts
  i64 masks_offset = 0;
};

/// Each schedule has the streaming launch and then any that adds up the sums, before `amend` adds to it.
Verdict plan(const Task& task, const Request& request,
             const std::function<void(Schedule&, const WorkspaceMap&)>& amend = {});

}  // namespace chanwise::streaming
