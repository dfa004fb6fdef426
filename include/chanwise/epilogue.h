// What a forward pass does with a sum before it rounds and stores it.
#pragma once

#include <cstdint>

namespace chanwise {

enum class Activation : std::uint8_t {
  identity,
  relu,        ///< max(v, 0)
  sigmoid,     ///< 1 / (1 + exp(-v))
  hswish,      ///< v * min(max(v + 3, 0), 6) / 6
  silu,        ///< v * sigmoid(v)
  relu6,       ///< min(max(v, 0), 6)
  hardtanh,    ///< min(max(v, -1), 1)
  leaky_relu,  ///< max(v, v / 100)
  gelu,        ///< v * (1 + erf(v / sqrt(2))) / 2
  gelu_tanh,   ///< v * (1 + tanh(sqrt(2 / pi) * (v + 0.044715 * v^3))) / 2
};

/// output = activation(alpha * sum + beta * bias + gamma * residual), computed in the type of the sum.
struct Epilogue {
  Activation activation = Activation::identity;
  double alpha = 1;
  double beta = 1;
  double gamma = 1;
  /// Stores the activation's derivative in place of its value. A backward pass multiplies the output's gradient by it.
  bool derivative = false;

  bool operator==(const Epilogue&) const = default;
};

}  // namespace chanwise
