// The work of neighbouring batch norms and gates that a convolution's kernel can do on the way, in its loads and
// stores.
#pragma once

#include <optional>
#include <vector>

#include "chanwise/depthwise_block.h"
#include "ops/depthwise/problem.h"
#include "ops/depthwise/stage_parameters.h"

namespace chanwise::depthwise {

struct Stages {
  bool prologue = false;    // The input passes through the norm before.
  bool normalizes = false;  // The output passes through the norm after.
  /// The output's gradient passes back through the norm after. A weight gradient's kernel reads each element once, so
  /// it stores the result for the input's gradient, which would have to work it out again on every halo.
  bool norm_gradient = false;
  /// The results are summed, in the parts that a norm takes: outputs for the norm after, and the input's gradients for
  /// the norm before.
  bool sums = false;
  /// The input is the gated product of two halves. The problem has the first, and the second follows its channels.
  /// Both gradients come from one kernel, which writes both halves of the input's.
  std::optional<BlockGate> gate_before;
  /// The output is the gated product of the convolution's two halves, so it has half of the channels. Both gradients
  /// come from one kernel, which convolves again. It goes with no other stage.
  std::optional<BlockGate> gate;

  Activation before = Activation::identity;
  Activation after = Activation::identity;
  // With `norm_gradient`: whether that norm has a correction, and the gradient of its result's mean.
  bool corrected = false;
  std::optional<View> mean_gradient;
  std::optional<View> gate_bias;  // in the backward pass of `gate`

  [[nodiscard]] bool any() const { return prologue || norm_gradient || normalizes || sums || gate_before || gate; }
};

// What the stages read and write follows the problem's own operands.
inline constexpr Slot saved_output_slot = roles.size();  // lies like the output's gradient
inline constexpr Slot mean_gradient_slot = saved_output_slot + 1;
inline constexpr Slot moments_before_slot = saved_output_slot + 2;
inline constexpr Slot moments_after_slot = saved_output_slot + 3;
inline constexpr Slot correction_slot = saved_output_slot + 4;
inline constexpr Slot saved_input_slot = saved_output_slot + 5;    // in the input's gradient, and lies like that
inline constexpr Slot kept_gradient_slot = saved_output_slot + 6;  // lies like the output's gradient
inline constexpr Slot gate_bias_slot = saved_output_slot + 7;
inline constexpr Slot parts_slot = saved_output_slot + 8;

struct StagedSchedule {
  Schedule schedule;
  int parts = 0;  // of the sums
};

/// None, if those kernels refuse. The problem is the convolution of a DepthwiseBlock, in any pass.
std::vector<StagedSchedule> plan_direct_stages(const Depthwise& whole, const Stages& stages, const Request& request);
std::vector<StagedSchedule> plan_banded_stages(const Depthwise& problem, const Stages& stages, const Request& request);
std::vector<StagedSchedule> plan_overlap_stages(const Depthwise& problem, const Stages& stages, const Request& request);

/// Appends the constants of the stages.
void add_stages(const Depthwise& problem, const Stages& stages, Kernel& kernel);

StageParameters stage_parameters_of(const Depthwise& problem, const Stages& stages, int parts);

}  // namespace chanwise::depthwise
