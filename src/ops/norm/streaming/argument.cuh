// The activation's argument, which every step but the statistics computes from the inputs, and its gradient.
//
// Constants: ACTIVATION  the number of a row in device/activation.h
//            RESIDUAL, MEAN  whether the problem has that operand
#pragma once

#include "ops/norm/streaming/walk.cuh"

namespace chanwise::norm {

/// The pointers that the kernels start with.
struct Sources {
  const Element* inputs[2];
  const Sum* moments[2];
  const Element* residual;
};

/// What a thread loads of one batch.
struct Loaded {
  Pieces inputs[sides], residual, change;

  [[nodiscard]] __device__ Sum input(int side, int row, int element) const {
    return inputs[side].rows[row].widened(element);
  }
};

class Argument {
 public:
  __device__ Argument(const Walker& walker, const Sources& sources)
      : input_(walker.lane_of<input_stream>(sources.inputs[0])),
        branch_(walker.lane_of<input_stream + 1>(sources.inputs[1])),
        residual_(walker.lane_of<residual_stream>(sources.residual)) {
#pragma unroll
    for (int side = 0; side < sides; ++side) {
      scales[side] = walker.numbers(sources.moments[side], scale_row);
      const PerColumn shift = walker.numbers(sources.moments[side], shift_row);
#pragma unroll
      for (int column = 0; column < WIDTH; ++column) {
        shift_.values[column] = side == 0 ? shift[column] : shift_[column] + shift[column];
      }
    }
  }

  [[nodiscard]] __device__ Loaded load(const Batch& batch) const {
    Loaded loaded{{input_.load(batch)}};
    if constexpr (BRANCH) loaded.inputs[sides - 1] = branch_.load(batch);
    if constexpr (RESIDUAL) loaded.residual = residual_.load(batch);
    return loaded;
  }

  [[nodiscard]] __device__ Sum at(const Loaded& loaded, int row, int element) const {
    Sum v = shift_[element];
#pragma unroll
    for (int side = 0; side < sides; ++side) v += loaded.input(side, row, element) * scales[side][element];
    return RESIDUAL ? v + loaded.residual.rows[row].widened(element) : v;
  }

  PerColumn scales[sides];

 private:
  Lane<const Element, input_stream> input_;
  Lane<const Element, input_stream + 1> branch_;
  Lane<const Element, residual_stream> residual_;
  PerColumn shift_;
};

class ArgumentGradient {
 public:
  /// From the gradients of the output and of its mean. With a mean, a group is an image.
  __device__ ArgumentGradient(const Streams& streams, const Walker& walker, const Sources& sources,
                              const Element* of_output, const Element* of_mean)
      : argument(walker, sources), change_(walker.lane_of<output_stream>(of_output)) {
#pragma unroll
    for (int column = 0; MEAN && column < WIDTH; ++column) {
      const i64 at = walker.group() * streams.mean_image + walker.channel(column) * streams.mean_channel;
      from_mean_.values[column] = widen(load_global(of_mean + at)) * static_cast<Sum>(streams.per_pixel);
    }
  }

  [[nodiscard]] __device__ Loaded load(const Batch& batch) const {
    Loaded loaded = argument.load(batch);
    loaded.change = change_.load(batch);
    return loaded;
  }

  [[nodiscard]] __device__ Sum at(const Loaded& loaded, int row, int element) const {
    const Sum change = loaded.change.rows[row].widened(element);
    return times_slope<ACTIVATION>(MEAN ? change + from_mean_[element] : change, argument.at(loaded, row, element));
  }

  Argument argument;

 private:
  Lane<const Element, output_stream> change_;
  PerColumn from_mean_;
};

}  // namespace chanwise::norm
