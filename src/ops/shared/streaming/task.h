// The planner of the streaming kernels, which plain and causal problems both state their work to.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "ops/depthwise/problem.h"
#include "ops/shared/streaming/stream_parameters.h"

namespace chanwise::depthwise::streaming {

struct Task {
  /// A one-dimensional problem, whose weight may have a type of its own. The weight's gradient may have an activation.
  Depthwise problem;
  std::vector<Slot> pointers;  // the kernel's, without the residual
  bool masked = false;         // whether the workspace holds a TapMask for each output, in rows of `mask_pitch`

  // For the weight's gradient.
  PartialSums sums;
  std::optional<View> grad_input;  // to be written too; needs an output as long as the input, and causal padding
  int first_output = 0;            // the outputs before this one are left out
  int spare_parts = 0;             // of the sums, after the kernel's own, for another kernel to fill
};

/// Rows of masks start on whole vectors.
constexpr i64 mask_pitch(i64 steps) { return round_up(steps, max_alignment / sizeof(TapMask)); }

/// Where a schedule keeps things in its workspace.
struct WorkspaceMap {
  PartialSums sums;  // at its start, with the spare parts
  i64 masks_offset = 0;
};

/// Each schedule has the streaming launch and then any that adds up the sums, before `amend` adds to it.
Verdict plan(const Task& task, const Request& request,
             const std::function<void(Schedule&, const WorkspaceMap&)>& amend = {});

}  // namespace chanwise::depthwise::streaming
