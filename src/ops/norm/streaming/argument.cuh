// The activation's argument, which every step but the statistics computes from the inputs, and its gradient.
//
// Constants: ACTIVATION  the number of a row in device/activation.h
//            BRANCH, RESIDUAL, MEAN  whether the problem has that operand
#pragma once

#include "ops/norm/streaming/walk.cuh"

namespace chanwise::norm {

inline constexpr int sides = BRANCH ? 2 : 1;

/// The pointers that the kernels start with.
struct Sources {
  const Element* inputs[2];
  const Sum* moments[2];
  const Element* residual;
};

/// What a thread loads of one row.
struct Loaded {
  Piece inputs[sides], residual, change;
};

class Argument {
 public:
  __device__ Argument(const Streams& streams, const Walker& walker, const Sources& sources)
      : residual_(walker.lane_of(sources.residual, streams.residual)) {
#pragma unroll
    for (int side = 0; side < sides; ++side) {
      inputs_[side] = walker.lane_of(sources.inputs[side], side == 0 ? streams.input : streams.branch);
      scales[side] = walker.numbers(sources.moments[side], scale_row);
      const PerColumn shift = walker.numbers(sources.moments[side], shift_row);
#pragma unroll
      for (int column = 0; column < WIDTH; ++column) {
        shift_.values[column] = side == 0 ? shift[column] : shift_[column] + shift[column];
      }
    }
  }

  [[nodiscard]] __device__ Loaded load(Index row, bool present) const {
    Loaded loaded{};
#pragma unroll
    for (int side = 0; side < sides; ++side) loaded.inputs[side] = inputs_[side].load(row, present);
    if constexpr (RESIDUAL) loaded.residual = residual_.load(row, present);
    return loaded;
  }

  [[nodiscard]] __device__ Sum at(const Loaded& loaded, int element) const {
    Sum v = shift_[element];
#pragma unroll
    for (int side = 0; side < sides; ++side) v += loaded.inputs[side].widened(element) * scales[side][element];
    return RESIDUAL ? v + loaded.residual.widened(element) : v;
  }

  PerColumn scales[sides];

 private:
  Lane<const Element> inputs_[sides], residual_;
  PerColumn shift_;
};

class ArgumentGradient {
 public:
  /// From the gradients of the output and of its mean. With a mean, a group is an image.
  __device__ ArgumentGradient(const Streams& streams, const Walker& walker, const Sources& sources,
                              const Element* of_output, const Element* of_mean)
      : argument(streams, walker, sources), change_(walker.lane_of(of_output, streams.output)) {
#pragma unroll
    for (int column = 0; MEAN && column < WIDTH; ++column) {
      const i64 at = walker.group() * streams.mean_image + walker.channel(column) * streams.mean_channel;
      from_mean_.values[column] = widen(load_global(of_mean + at)) * static_cast<Sum>(streams.per_pixel);
    }
  }

  [[nodiscard]] __device__ Loaded load(Index row, bool present) const {
    Loaded loaded = argument.load(row, present);
    loaded.change = change_.load(row, present);
    return loaded;
  }

  [[nodiscard]] __device__ Sum at(const Loaded& loaded, int element) const {
    const Sum change = loaded.change.widened(element);
    return times_slope<ACTIVATION>(MEAN ? change + from_mean_[element] : change, argument.at(loaded, element));
  }

  Argument argument;

 private:
  Lane<const Element> change_;
  PerColumn from_mean_;
};

}  // namespace chanwise::norm
