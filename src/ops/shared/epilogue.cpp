#include "ops/shared/epilogue.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace chanwise {
namespace {

struct Tangent {
  double value;
  double slope;
};

/// From the definitions, and not from device/activation.h, which is tested against this.
Tangent tangent_at(Activation activation, double v) {
  using namespace std::numbers;
  const auto sigmoid = [](double value) { return 1 / (1 + std::exp(-value)); };
  const auto one_if = [](bool condition) { return condition ? 1.0 : 0.0; };
  switch (activation) {
    case Activation::identity:
      return {v, 1};
    case Activation::relu:
      return {std::max(v, 0.0), one_if(v > 0)};
    case Activation::sigmoid:
      return {sigmoid(v), sigmoid(v) * sigmoid(-v)};
    case Activation::hswish:
      return {v * (std::clamp(v + 3, 0.0, 6.0) / 6), v < -3 ? 0 : v > 3 ? 1 : (2 * v + 3) / 6};
    case Activation::silu:
      return {v / (1 + std::exp(-v)), sigmoid(v) * (1 + v * sigmoid(-v))};
    case Activation::relu6:
      return {std::clamp(v, 0.0, 6.0), one_if(v > 0 && v < 6)};
    case Activation::hardtanh:
      return {std::clamp(v, -1.0, 1.0), one_if(std::abs(v) < 1)};
    case Activation::leaky_relu:
      return v > 0 ? Tangent{v, 1} : Tangent{0.01 * v, 0.01};
    case Activation::gelu: {
      const double gate = std::erfc(-v / sqrt2) / 2;
      return {v * gate, gate + v * std::exp(-v * v / 2) * inv_sqrtpi / sqrt2};
    }
    case Activation::gelu_tanh: {
      // (1 + tanh(u)) / 2 is sigmoid(2 * u), which keeps its precision in the tail.
      const double scale = 2 * sqrt2 * inv_sqrtpi, argument = scale * (v + 0.044715 * v * v * v);
      const double gate = sigmoid(argument);
      return {v * gate, gate * (1 + v * sigmoid(-argument) * scale * (1 + 3 * 0.044715 * v * v))};
    }
  }
  __builtin_unreachable();  // The problem has been validated.
}

}  // namespace

double activate(Activation activation, double v) { return tangent_at(activation, v).value; }

double derivative_of(Activation activation, double v) { return tangent_at(activation, v).slope; }

void add_epilogue(const Epilogue& epilogue, const EpilogueOperands& operands, Kernel& kernel) {
  kernel.add({{"FUSED", epilogue != Epilogue{} || operands.full_bias || operands.residual || operands.quantized},
              {"ACTIVATION", static_cast<int>(epilogue.activation)},
              {"DERIVATIVE", epilogue.derivative},
              {"FULL_BIAS", operands.full_bias},
              {"RESIDUAL", operands.residual}});
}

}  // namespace chanwise
