// Causal depthwise convolution along one axis, with a filter of K taps whose last meets the current step:
//
//   sum[b, c, t] = bias[c] + sum over k of weight[c, k] * X[b, c, t - (K - 1 - k) * dilation]
//   output = activation(sum) * output_gate + residual
//
// X is input * input_gate, preceded by its H = (K - 1) * dilation initial states, oldest first, or by zeros.
// docs/operators/causal.md has the details.
// The signals have one type, the states one, and the weight and the bias one, each with its gradients. The three may
// differ, except that float64 mixes with nothing. Indices are int32 or int64, and none leads to an access out of
// bounds.
#pragma once

#include <cstdint>
#include <optional>

#include "chanwise/epilogue.h"
#include "chanwise/tensor.h"

namespace chanwise {

/// What the backward pass of a causal convolution writes.
struct CausalGradients {
  View input;
  View weight;
  std::optional<View> bias;            ///< Present exactly if there is a bias.
  std::optional<View> initial_states;  ///< Also defined if the initial states were left out, and so zero.
  std::optional<View> input_gate;      ///< Present exactly if that gate is.
  std::optional<View> output_gate;     ///< The same.

  bool operator==(const CausalGradients&) const = default;
};

/// The forward pass or, with `gradients`, the backward pass, which reads the gradients of `output` and `final_states`
/// from those two. `Plan::run` takes the first eight views in the order below, the first four gradients in theirs,
/// the two gates and the residual, and the gradients of the gates.
struct Causal {
  View input;                          ///< (B, C, L)
  View weight;                         ///< (C, K)
  View output;                         ///< (B, C, L)
  std::optional<View> bias;            ///< (C)
  std::optional<View> initial_states;  ///< (sequences, C, H)
  std::optional<View> final_states;    ///< (sequences, C, H): the last entries of X
  /// (B, L). A tap counts only if its step has the id of the output's. A negative id gives zero. The initial states
  /// have the id of step 0. Excludes final states and `cu_seqlens`.
  std::optional<View> seq_idx;
  /// (sequences + 1), ascending, for B = 1. Sequence s is the steps from entry s up to entry s + 1, and behaves as if
  /// it were alone. Steps in no sequence give zero. Without this, there are B sequences.
  std::optional<View> cu_seqlens;
  std::optional<CausalGradients> gradients;
  Activation activation = Activation::identity;
  std::int64_t dilation = 1;
  std::optional<View> input_gate;   ///< (B, C, L)
  std::optional<View> output_gate;  ///< (B, C, L)
  std::optional<View> residual;     ///< (B, C, L). Its gradient is the output's, so the backward pass ignores it.
  bool adds_input = false;          ///< Whether the input is a residual too, which its gradient then includes.

  bool operator==(const Causal&) const = default;
};

/// Decoding: filters a few new steps, whose history is in `state`, and records them there.
/// `Plan::run` takes the views in the order below.
struct CausalUpdate {
  View input;                ///< (B, C, L)
  View weight;               ///< (C, K)
  View output;               ///< (B, C, L)
  std::optional<View> bias;  ///< (C)
  /// (rows, C, S) with S >= H, changed in place. It holds the last S steps, oldest first.
  View state;
  /// (B). Makes the state a ring, in which step t of row b goes to slot (cache_seqlens[b] + t) mod S.
  std::optional<View> cache_seqlens;
  /// (B), distinct. The state's row for each input row. One outside the state gives zero and touches no state.
  std::optional<View> state_indices;
  Activation activation = Activation::identity;
  std::int64_t dilation = 1;
  std::optional<View> input_gate;   ///< (B, C, L). The state records the product.
  std::optional<View> output_gate;  ///< (B, C, L)
  std::optional<View> residual;     ///< (B, C, L)

  bool operator==(const CausalUpdate&) const = default;
};

}  // namespace chanwise
