// Gates:
//
//   output = activation(gate) * input + residual
//
// docs/operators/gates.md has the details.
#pragma once

#include <optional>

#include "chanwise/epilogue.h"
#include "chanwise/tensor.h"

namespace chanwise {

/// The forward pass or, with both gradients, the backward pass. That reads the output's gradient from `output`, and
/// takes no residual. `Plan::run` takes the views in the order below.
///
/// The first four may have four floating-point types, of which all or none are float64. A gradient has the type of its
/// operand.
struct Gate {
  View input;
  View gate;                     ///< On each axis, the input's size or 1.
  std::optional<View> residual;  ///< The input's sizes, like the output.
  View output;
  std::optional<View> input_gradient;
  std::optional<View> gate_gradient;
  Activation activation = Activation::identity;

  bool operator==(const Gate&) const = default;
};

/// A gated linear unit: one half of the input's channels is the gate of the other. With `input_gradient` it is the
/// backward pass. `Plan::run` takes the views in the order below. All have one floating-point type.
struct Glu {
  View input;   ///< (N, 2 * C, ...)
  View output;  ///< (N, C, ...)
  std::optional<View> input_gradient;
  Activation activation = Activation::sigmoid;
  bool gate_first = false;  ///< Whether the gate is the first half.

  bool operator==(const Glu&) const = default;
};

}  // namespace chanwise
