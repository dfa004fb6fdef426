#include "ops/depthwise/epilogue.h"

#include "ops/depthwise/quantization.h"

namespace chanwise::depthwise {

bool has_full_bias(const Depthwise& problem) { return problem.bias && problem.bias->sizes.size() > 1; }

bool is_fused(const Depthwise& problem) {
  return problem.epilogue != Epilogue{} || problem.residual || has_full_bias(problem) || is_quantized(problem);
}

void add_epilogue(const Depthwise& problem, Launch& launch) {
  add_epilogue(problem.epilogue,
               {.full_bias = has_full_bias(problem),
                .residual = problem.residual.has_value(),
                .quantized = is_quantized(problem)},
               launch.kernel);
  launch.pointers.push_back(residual_slot);
}

}  // namespace chanwise::depthwise
