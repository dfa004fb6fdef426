// A pass of a depthwise problem, restated as the one correlation that the kernels compute.
#pragma once

#include <array>

#include "ops/depthwise/problem.h"
#include "ops/depthwise/vector/kernels.h"

namespace chanwise::depthwise::vector {

/// Positions of a padded axis that are served from evenly spaced elements.
struct Fold {
  i64 begin;
  i64 size;
  i64 source;     // of the first
  i64 direction;  // from each source to the next: 1, -1 or 0
};

/// The parts of the positions from `begin` to `end` that lie before, in and after an axis of `size` elements.
std::array<Fold, 3> folds_of(Outside outside, i64 size, i64 begin, i64 end);

/// With outputs and taps in each other's place, which turns the forward pass into the weight gradient and back.
Axis exchanged(Axis axis);

/// The part that an operand plays. Filter f uses its channel f / `sharers`.
struct Role {
  Slot slot;
  DType dtype;
  Strides strides;
  i64 sharers = 1;
  bool adjacent = false;  // whether neighbouring lanes are side by side in it
  bool in_place = false;  // whether the kernel works on the operand itself, rather than on a packed tile
};

struct CpuPlan {
  const Kernels* kernels;
  bool weight_gradient;
  bool small;     // whether the filter is one for the kernels that slide it
  bool mirrored;  // whether the weight is read from its far corner
  bool bias;
  bool full_bias;
  bool residual;
  bool fused;
  bool quantized;
  bool has_weight_scales;
  Epilogue epilogue;  // with the `Scales` of the geometry
  double step;
  i64 scale_stride;

  i64 images;
  i64 units;     // what lanes stand for: channels of the result, or in the weight gradient filters
  i64 summands;  // filters per unit
  /// In the weight gradient the outputs are the filter's taps, and the taps the output's gradient.
  Axis axes[3];
  /// In an input gradient with a padding mode: that mode, and how far the padding reaches. Each result is then the sum
  /// of those at all positions that it serves.
  Outside folded = Outside::zeros;
  i64 before[3] = {};
  i64 after[3] = {};

  Role signal;
  Role tiled;  // the result, or in the weight gradient the taps: what tiles are cut from
  Role weight;
  Role biases;
  Role residuals;
  bool labels;  // whether there are regions
  Role signal_labels;
  Role tiled_labels;

  /// The sizes of `tiled` and of `weight` on an axis.
  [[nodiscard]] i64 extent(int axis) const { return weight_gradient ? axes[axis].taps : axes[axis].output; }
  [[nodiscard]] i64 filter(int axis) const { return weight_gradient ? axes[axis].output : axes[axis].taps; }
  [[nodiscard]] bool channels_last() const { return signal.adjacent || tiled.adjacent; }
  /// Whether one call of the kernel takes many vectors of each pixel.
  [[nodiscard]] bool sweeps_pixels() const { return small && signal.in_place && tiled.in_place; }
};

CpuPlan cpu_plan_of(const Depthwise& problem, const Kernels& kernels);

}  // namespace chanwise::depthwise::vector
