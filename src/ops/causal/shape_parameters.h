// Causal problems in the form that planners, kernels and the reference work on.
#pragma once

#include "device/arithmetic.h"
#include "ops/shared/partial_sums_parameters.h"
#include "ops/shared/streaming/signal_parameters.h"

namespace chanwise::causal {

using streaming::Filters;
using streaming::Signal;

inline constexpr int block_threads = 128;

/// An operand that may be absent. An array of indices has one channel, and if it has one axis that is `step`.
struct Optional : Signal {
  bool present = false;
  bool is_int64 = false;  // for indices, which are int32 otherwise
};

/// What convolution and update have in common.
struct Shape {
  i64 images = 0;
  i64 channels = 0;
  i64 steps = 0;
  i64 taps = 0;
  i64 dilation = 1;
  i64 history = 0;  // the steps from the first tap to the last
  Signal input;
  Signal output;
  Optional input_gate;
  Optional output_gate;
  Optional residual;
  Filters filters;
  bool adds_input = false;
  bool channels_last = false;  // whether neighbouring threads take neighbouring channels
};

struct Convolution : Shape {
  i64 sequences = 0;
  Optional initial_states;
  Optional final_states;
  Optional seq_idx;
  Optional cu_seqlens;
  Optional grad_input;
  Optional grad_initial_states;
  Optional grad_input_gate;
  Optional grad_output_gate;
  /// The general kernels leave out every step whose result no state affects, for a streaming kernel has done those.
  bool ends_only = false;
  /// They leave out the others too.
  bool states_only = false;

  /// The steps at the start of a sequence that its initial states affect, and those at its end that the gradient of
  /// its final states does.
  [[nodiscard]] constexpr i64 head() const { return initial_states.present && !states_only ? history : 0; }
  [[nodiscard]] constexpr i64 tail() const { return grad_input.present && final_states.present ? history : 0; }

  /// How many values of a channel's output or input gradient the general kernel writes, and how many of its states.
  [[nodiscard]] constexpr i64 positions() const { return ends_only ? sequences * (head() + tail()) : images * steps; }
  [[nodiscard]] constexpr i64 state_positions() const {
    return (grad_input.present ? grad_initial_states : final_states).present ? sequences * history : 0;
  }
  /// How many outputs of a channel the general kernel sums for the weight's gradient.
  [[nodiscard]] constexpr i64 terms() const { return ends_only ? sequences * head() : images * steps; }
};

struct WeightGradient {
  Convolution convolution;
  FilterSums sums;
  int first_part = 0;  // those before it are a streaming kernel's
};

struct TapMasks {
  Convolution convolution;
  i64 row_pitch = 0;  // in masks
  i64 workspace_offset = 0;
};

struct Update : Shape {
  i64 rows = 0;
  i64 slots = 0;
  Signal state;
  Optional cache_seqlens;
  Optional state_indices;
};

/// The slot of a ring that a position falls on.
constexpr i64 slot_of(i64 position, i64 slots) {
  const i64 remainder = position % slots;
  return remainder < 0 ? remainder + slots : remainder;
}

}  // namespace chanwise::causal
