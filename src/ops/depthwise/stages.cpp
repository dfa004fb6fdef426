#include "ops/depthwise/stages.h"

namespace chanwise::depthwise {

void add_stages(const Depthwise& problem, const Stages& stages, Kernel& kernel) {
  // What a kernel does not use stays out of its constants, so that more problems share it.
  const bool backward = stages.any() && (problem.pass == Pass::grad_input || problem.pass == Pass::backward);
  const bool uses_before = stages.prologue || (backward && stages.sums);
  const bool uses_after = stages.norm_gradient || stages.normalizes;
  kernel.add({{"BACKWARD", backward},
              {"SUMS_BIAS", !stages.any() || (problem.bias && problem.pass != Pass::forward)},
              {"PROLOGUE", stages.prologue},
              {"NORM_GRADIENT", stages.norm_gradient},
              {"NORMALIZES", stages.normalizes},
              {"SUMS", stages.sums},
              {"CORRECTED", stages.norm_gradient && stages.corrected},
              {"MEAN_GRADIENT", stages.norm_gradient && stages.mean_gradient},
              {"ACTIVATION_BEFORE", uses_before ? static_cast<int>(stages.before) : 0},
              {"ACTIVATION_AFTER", uses_after ? static_cast<int>(stages.after) : 0}});
  const auto add_gate = [&](const std::optional<BlockGate>& gate, std::string_view flag, std::string_view half,
                            std::string_view activation) {
    kernel.add({{flag, gate.has_value()},
                {half, gate && !gate->gate_first ? 1 : 0},
                {activation, gate ? static_cast<int>(gate->activation) : 0}});
  };
  add_gate(stages.gate_before, "GATED_INPUT", "INPUT_GATE_HALF", "INPUT_GATE_ACTIVATION");
  add_gate(stages.gate, "GATED", "GATE_HALF", "GATE_ACTIVATION");
}

StageParameters stage_parameters_of(const Depthwise& problem, const Stages& stages, int parts) {
  StageParameters parameters{.channels = static_cast<int>(problem.output.sizes[1]), .parts = parts};
  if (const std::optional<View>& mean = stages.mean_gradient) {
    parameters.mean_image_stride = step_of(*mean, 0);
    parameters.mean_channel_stride = step_of(*mean, 1);
    parameters.pixel_share = 1 / static_cast<double>(element_count(sizes_from(problem.output.sizes, 2)));
  }
  if (stages.gate_bias) {
    parameters.has_gate_bias = true;
    parameters.gate_bias_stride = step_of(*stages.gate_bias, 0);
  }
  return parameters;
}

}  // namespace chanwise::depthwise
