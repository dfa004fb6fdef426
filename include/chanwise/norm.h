// Batch norm with what follows it. docs/operators/batch-norm.md has the definition.
//
//   output = activation(norm(main.input) + norm(branch.input) + residual)
//   norm(x) = x * scale + shift,  scale = weight / sqrt(variance + epsilon),  shift = bias - mean * scale
//
// Images are (N, C) with up to three more axes, and have one floating-point type. That is summed in float32, or in
// float64 if it is that. Weights, biases, running statistics and their gradients are all of the one type or the other.
#pragma once

#include <cstdint>
#include <optional>

#include "chanwise/epilogue.h"
#include "chanwise/tensor.h"

namespace chanwise {

/// Each direction has two steps, which can also run by themselves.
enum class NormPass : std::uint8_t {
  forward,     ///< The next two.
  statistics,  ///< Writes the moments, and updates the running statistics.
  apply,       ///< Writes the output and its mean.
  backward,    ///< The next two.
  sums,        ///< Writes the corrections, and the gradients of the weights, the biases and the residual.
  grad_input,  ///< Writes the gradients of the inputs.
};

/// One input with its norm.
struct Normed {
  View input;
  /// (4, C), contiguous, in the type of the sums: mean, 1 / sqrt(variance + epsilon), scale and shift.
  View moments;
  std::optional<View> weight;  ///< (C), like the next three. Only the statistics step takes them.
  std::optional<View> bias;
  std::optional<View> running_mean;
  std::optional<View> running_var;
  /// (2, C), like the moments: slope and offset. Through the batch's statistics, an input's gradient gains
  /// input * slope + offset. The backward steps have it, unless the norm is frozen.
  std::optional<View> correction;
  std::optional<View> grad_input;
  std::optional<View> grad_weight;
  std::optional<View> grad_bias;

  /// Whether it uses the running statistics, in place of the batch's.
  bool frozen = false;
  double momentum = 0.1;
  double epsilon = 1e-5;

  bool operator==(const Normed&) const = default;
};

/// `Plan::run` takes the ten views of `main`, the five below, and the ten of `branch`.
struct Norm {
  NormPass pass = NormPass::forward;
  Normed main;
  std::optional<View> output;  ///< The backward steps read its gradient here. The statistics step has none.
  std::optional<View> mean;    ///< (N, C): of the rounded output over its pixels. Likewise.
  std::optional<View> residual;
  std::optional<View> grad_residual;
  /// Sums over parts of the batch, which a statistics or sums step then adds up without reading any image. They are
  /// contiguous, in the type of the sums. With g for the gradient of the activation's argument, they are
  ///   statistics  (3, parts, C): a count, which may be 0, a mean, and the sum of squared deviations from that
  ///   sums        (2, parts, C): the sum of g, and that of g * (input - mean)
  std::optional<View> parts;
  std::optional<Normed> branch;
  Activation activation = Activation::identity;

  bool operator==(const Norm&) const = default;
};

}  // namespace chanwise
