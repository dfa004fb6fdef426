// Which channels and which piece of the image a thread works on.
#pragma once

#include "ops/depthwise/definition.cuh"
#include "ops/depthwise/direct/direct_parameters.h"

namespace chanwise::depthwise::direct {

constexpr Pace row_pace{ROW_TAPS, ROW_STRIDE, ROW_SPREAD, ROW_DILATION, ROW_LEAD};
constexpr Pace column_pace{COLUMN_TAPS, COLUMN_STRIDE, COLUMN_SPREAD, COLUMN_DILATION, COLUMN_LEAD};
constexpr int lag = row_pace.lag();
constexpr int halves = GATED ? 2 : 1;  // of the convolution's channels

/// The channel of one of the summands of an output's channel. Those of a gate lie in the two halves.
template <int Summands>
__device__ __forceinline__ int summand_channel(const Division& division, int channel, int summand) {
  return GATED ? channel + summand * division.groups * CHANNELS : channel * Summands + summand;
}

/// A thread's place in its block.
struct ThreadPosition {
  int first_group;  // of the block
  int lane;
  int worker;

  /// Takes the set of lanes out of `block`, the index of the block.
  __device__ ThreadPosition(const Division& division, int& block) : worker(thread_index()) {
    first_group = division.lane_sets.take_from(block) * division.lanes.value;
    lane = division.lanes.take_from(worker);
  }

  [[nodiscard]] __device__ int channel() const { return (first_group + lane) * CHANNELS; }
  [[nodiscard]] __device__ bool is_taken(const Division& division) const {
    return worker < division.workers && first_group + lane < division.groups;
  }
};

/// The offset of an element in a tensor whose columns are `Pitch` apart. The distance between its rows fits in an int.
template <int Pitch>
__device__ __forceinline__ i64 offset_at(const Strides& strides, u32 image, u32 channel, int depth, int row,
                                         int column) {
  return image * strides.image + channel * strides.channel + depth * strides.spatial[0] +
         i64{row} * static_cast<int>(strides.spatial[1]) + i64{column} * Pitch;
}

/// A piece along one axis. Its inputs and its outputs lie `Phases` apart in their tensors.
template <int Phases>
struct Stretch {
  int first_output;
  int first_input;
  int outputs;

  /// Takes the phase and the piece out of `number`.
  __device__ Stretch(const Cut& cut, Pace pace, int& number) {
    first_output = take_from(number, Phases);
    first_output += cut.pieces.take_from(number) * cut.length * Phases;
    first_input = floor_div(first_output * pace.stride - cut.pad - pace.lead * Phases, pace.spread);
    outputs = lesser(steps_in(cut.output - first_output), cut.length);
  }

  /// How many of the stretch's inputs come before the tensor's input `place`.
  [[nodiscard]] __device__ int inputs_before(int place) const { return steps_in(place - first_input); }

  [[nodiscard]] __device__ int input(int index) const { return first_input + index * Phases; }

 private:
  static __device__ int steps_in(int distance) {
    return static_cast<int>(static_cast<u32>(greater(distance + Phases - 1, 0)) / Phases);
  }
};

struct Piece {
  Stretch<COLUMN_PHASES> columns;
  int image;
  int depth;
  Stretch<ROW_PHASES> rows;

  __device__ Piece(const Division& division, int number)
      : columns(division.columns, column_pace, number),
        image(division.near_images.take_from(number)),
        depth(VOLUME ? division.depths.take_from(number) : 0),
        rows(division.rows, row_pace, number) {
    image += number * division.near_images.value;
  }

  [[nodiscard]] __device__ bool has_outputs(const Geometry& geometry) const {
    return image < static_cast<int>(geometry.images) && rows.outputs > 0 && columns.outputs > 0;
  }

  /// The offset of the piece's first output in a tensor of the output's shape.
  template <int Pitch>
  [[nodiscard]] __device__ i64 offset_in(const Strides& strides, int channel) const {
    return offset_at<Pitch>(strides, image, channel, depth, rows.first_output, columns.first_output);
  }
};

}  // namespace chanwise::depthwise::direct
