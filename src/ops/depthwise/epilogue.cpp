#include "ops/depthwise/epilogue.h"

#include <algorithm>
#include <cmath>

#include "ops/depthwise/quantization.h"

namespace chanwise::depthwise {

static_assert(static_cast<int>(Activation::silu) == silu_code);

bool has_full_bias(const Depthwise& problem) { return problem.bias && problem.bias->sizes.size() > 1; }

bool is_fused(const Depthwise& problem) {
  return problem.epilogue != Epilogue{} || problem.residual || has_full_bias(problem) || is_quantized(problem);
}

double activate(Activation activation, double v) {
  switch (activation) {
    case Activation::relu:
      return std::max(v, 0.0);
    case Activation::sigmoid:
      return 1 / (1 + std::exp(-v));
    case Activation::hswish:
      return v * (std::clamp(v + 3, 0.0, 6.0) / 6);
    case Activation::silu:
      return v / (1 + std::exp(-v));
    default:
      return v;
  }
}

double derivative_of(Activation activation, double v) {
  const auto sigmoid = [](double value) { return activate(Activation::sigmoid, value); };
  switch (activation) {
    case Activation::relu:
      return v > 0 ? 1 : 0;
    case Activation::sigmoid:
      return sigmoid(v) * sigmoid(-v);
    case Activation::hswish:
      return v < -3 ? 0 : v > 3 ? 1 : (2 * v + 3) / 6;
    case Activation::silu:
      return sigmoid(v) * (1 + v * sigmoid(-v));
    default:
      return 1;
  }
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
