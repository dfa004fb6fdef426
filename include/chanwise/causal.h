// Causal depthwise convolution along one axis, with a filter of K taps whose last meets the current step:
//
//   output[b, c, t] = activation(bias[c] + sum over k of weight[c, k] * X[b, c, t - (K - 1) + k])
//
// X is the input preceded by its K - 1 initial states, oldest first, or by zeros. docs/causal.md has the details.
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

  bool operator==(const CausalGradients&) const = default;
};

/// The forward pass or, with `gradients`, the backward pass, which reads the gradients of `output` and `final_states`
/// from those two. `Plan::run` takes the eight views in the order below, then the four gradients in theirs.
struct Causal {
  View input;                          ///< (B, C, L)
  View weight;                         ///< (C, K)
  View output;                         ///< (B, C, L)
  std::optional<View> bias;            ///< (C)
  std::optional<View> initial_states;  ///< (sequences, C, K - 1)
  std::optional<View> final_states;    ///< (sequences, C, K - 1): the last entries of X
  /// (B, L). A tap counts only if its step has the id of the output's. A negative id gives zero. The initial states
  /// have the id of step 0. Excludes final states and `cu_seqlens`.
  std::optional<View> seq_idx;
  /// (sequences + 1), ascending, for B = 1. Sequence s is the steps from entry s up to entry s + 1, and behaves as if
  /// it were alone. Steps in no sequence give zero. Without this, there are B sequences.
  std::optional<View> cu_seqlens;
  std::optional<CausalGradients> gradients;
  Activation activation = Activation::identity;

  bool operator==(const Causal&) const = default;
};

/// Decoding: filters a few new steps, whose history is in `state`, and records them there.
/// `Plan::run` takes the views in the order below.
struct CausalUpdate {
  View input;                ///< (B, C, L)
  View weight;               ///< (C, K)
  View output;               ///< (B, C, L)
  std::optional<View> bias;  ///< (C)
  /// (rows, C, S) with S >= K - 1, changed in place. It holds the last S steps, oldest first.
  View state;
  /// (B). Makes the state a ring, in which step t of row b goes to slot (cache_seqlens[b] + t) mod S.
  std::optional<View> cache_seqlens;
  /// (B), distinct. The state's row for each input row. One outside the state gives zero and touches no state.
  std::optional<View> state_indices;
  Activation activation = Activation::identity;

  bool operator==(const CausalUpdate&) const = default;
};

}  // namespace chanwise
