// What a kernel does to an element between its load and its products. Each stage holds one channel's numbers, in the
// type of the sums. Padding is zero after a stage, so a kernel zeroes absent elements again if the stage `moves_zero`.
#pragma once

#include "device/activation.cuh"

namespace chanwise {

/// The prologue: activation(x * scale + shift) * gate. `Load<T>` does nothing.
template <class T, int Activation = 0, bool Scaled = false, bool Gated = false>
struct Load {
  static constexpr bool moves_zero = Scaled || Activation != 0;

  T scale = 1;
  T shift = 0;

  /// The activation's argument.
  [[nodiscard]] __device__ T argument(T x) const { return Scaled ? x * scale + shift : x; }

  __device__ T operator()(T x, T gate = 1) const {
    const T value = curve_at<Activation>(argument(x)).value;
    return Gated ? value * gate : value;
  }

  /// Without a gate, for an `x` that is 0 unless it is `present`. So is the result, as a rule at no cost.
  [[nodiscard]] __device__ T padded(T x, bool present) const {
    if constexpr (Scaled) multiply_add_if(present, x, x, scale, shift);
    const T value = curve_at<Activation>(x).value;
    return activations::Row<Activation>::traits.keeps_zero || present ? value : 0;
  }

  // From the gradient of the result, those of the activation's argument and of the gate.
  [[nodiscard]] __device__ T argument_gradient(T change, T x, T gate = 1) const {
    return times_slope<Activation>(Gated ? change * gate : change, argument(x));
  }
  [[nodiscard]] __device__ T gate_gradient(T change, T x) const {
    return change * curve_at<Activation>(argument(x)).value;
  }
};

/// An element of each half of a tensor's channels. That of the half `Activated` is the gate of the other.
template <class T, int Activation, int Activated>
struct Halves {
  using Gate = Load<T, Activation, false, true>;

  T of[2];

  [[nodiscard]] __device__ T gated() const { return Gate{}(of[Activated], of[1 - Activated]); }

  /// Their gradients, from that of the product.
  [[nodiscard]] __device__ Halves gradients(T change) const {
    Halves found;
    found.of[Activated] = Gate{}.argument_gradient(change, of[Activated], of[1 - Activated]);
    found.of[1 - Activated] = Gate{}.gate_gradient(change, of[Activated]);
    return found;
  }
};

/// Backward: the gradient of a batch norm's input z, from that of activation(z * scale + shift). The last two numbers
/// are the share of the batch's statistics, which a frozen norm lacks.
template <class T, int Activation = 0, bool Corrected = true>
struct NormGradientLoad {
  Load<T, Activation, true> norm;
  T slope = 0;
  T offset = 0;

  /// Unless it is `present`, both must be 0, and so is the result.
  __device__ T operator()(T change, T z, bool present = true) const {
    const Flow<T> flow = flow_through<Activation>(change, norm.argument(z));
    if constexpr (!Corrected) return flow.passes ? flow.value * norm.scale : 0;
    multiply_add_if(present, z, z, slope, offset);
    multiply_add_if(flow.passes, z, flow.value, norm.scale, z);
    return z;
  }
};

}  // namespace chanwise
