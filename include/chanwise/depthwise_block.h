// A depthwise convolution between two batch norms, either of which may be absent, or be a gate instead. See
// docs/operators/depthwise-block.md.
//
//   convolved = convolution(before.activation(norm(input))),  output = after.activation(norm(convolved))
//
// The norms are those of norm.h. The convolution's padding is zero after the first one.
#pragma once

#include <optional>

#include "chanwise/depthwise.h"

namespace chanwise {

struct BlockNorm {
  /// (4, C), as in norm.h. The forward pass writes them, and the backward pass reads them.
  View moments;
  std::optional<View> weight;  ///< (C), like the next three. The backward pass writes its gradient here.
  std::optional<View> bias;    ///< Likewise.
  /// The forward pass updates them or, if it is frozen, uses them. The backward pass has none.
  std::optional<View> running_mean;
  std::optional<View> running_var;

  Activation activation = Activation::identity;
  bool frozen = false;
  double momentum = 0.1;
  double epsilon = 1e-5;

  bool operator==(const BlockNorm&) const = default;
};

/// One half of the channels times the activation of the other, as for `Glu` in gate.h.
struct BlockGate {
  Activation activation = Activation::sigmoid;
  bool gate_first = false;  ///< Whether the first half is the one that is activated.

  bool operator==(const BlockGate&) const = default;
};

/// `Plan::run` takes input, weight, output, bias, the gradients of the input and the weight, `convolved`, `mean`, the
/// five views of `before` and of `after`, and `gate_bias`.
struct DepthwiseBlock {
  /// `Pass::forward` or `Pass::backward`, with multiplier 1, a window and perhaps a bias for each channel, but no other
  /// option. Its input and output are those of the whole block.
  Depthwise convolution;
  std::optional<View> grad_input;  ///< The backward pass writes these two, and the bias's gradient in its place.
  std::optional<View> grad_weight;
  std::optional<BlockNorm> before;
  std::optional<BlockNorm> after;
  /// Only with `after`, like the next. The backward pass needs it, and the forward pass writes it if it is given.
  std::optional<View> convolved;
  std::optional<View> mean;  ///< (N, C): of the output over its pixels. The backward pass reads its gradient here.
  std::optional<BlockGate> gate_before;  ///< In place of `before`. The input then has two channels for each filter.
  std::optional<BlockGate> gate;         ///< In place of `after`. The output then has one channel for two filters.
  /// The backward pass of `gate` convolves again, so it reads the convolution's bias here, if there is one.
  std::optional<View> gate_bias;

  bool operator==(const DepthwiseBlock&) const = default;
};

}  // namespace chanwise
