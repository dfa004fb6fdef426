#include "ops/depthwise/epilogue.h"

#include "ops/depthwise/quantization.h"

namespace chanwise::depthwise {

static_assert(static_cast<int>(Activation::silu) == silu_code);

bool has_full_bias(const Depthwise& problem) { return problem.bias && problem.bias->sizes.size() > 1; }

bool is_fused(const Depthwise& problem) {
  return problem.epilogue != Epilogue{} || problem.residual || has_full_bias(problem) || is_quantized(problem);
}

void add_epilogue(const Depthwise& problem, Launch& launch) {
  launch.kernel.add({{"FUSED", is_fused(problem)},
                     {"ACTIVATION", static_cast<int>(problem.epilogue.activation)},
                     {"DERIVATIVE", problem.epilogue.derivative},
                     {"FULL_BIAS", has_full_bias(problem)},
                     {"RESIDUAL", problem.residual.has_value()}});
  launch.pointers.push_back(residual_slot);
}

}  // namespace chanwise::depthwise
