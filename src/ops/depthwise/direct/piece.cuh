// Which channels and which piece of the image a thread works on.
#pragma once

#include "ops/depthwise/definition.cuh"
#include "ops/depthwise/direct/direct_parameters.h"

namespace chanwise::depthwise::direct {

constexpr Pace row_pace{ROW_TAPS, ROW_STRIDE, ROW_SPREAD, ROW_DILATION, ROW_LEAD};
constexpr Pace column_pace{COLUMN_TAPS, COLUMN_STRIDE, COLUMN_SPREAD, COLUMN_DILATION, COLUMN_LEAD};
constexpr int lag = row_pace.lag();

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

/// A piece along one axis. Its inputs and its outputs lie `step` apart in their tensors.
struct Stretch {
  int first_output;
  int first_input;
  int step;
  int outputs;

  /// Takes the phase and the piece out of `number`.
  __device__ Stretch(const Cut& cut, Pace pace, int& number) : step(cut.phases.value) {
    first_output = cut.phases.take_from(number);
    first_output += cut.pieces.take_from(number) * cut.length * step;
    first_input = floor_div(first_output * pace.stride - cut.pad - pace.lead * step, pace.spread);
    outputs = lesser(steps_in(cut, cut.output - first_output), cut.length);
  }

  /// How many of the stretch's inputs come before the tensor's input `place`.
  [[nodiscard]] __device__ int inputs_before(const Cut& cut, int place) const {
    return steps_in(cut, place - first_input);
  }

 private:
  static __device__ int steps_in(const Cut& cut, int distance) {
    int steps = greater(distance + cut.phases.value - 1, 0);
    cut.phases.take_from(steps);
    return steps;
  }
};

struct Piece {
  Stretch columns;
  int image;
  int depth;
  Stretch rows;

  __device__ Piece(const Division& division, int number)
      : columns(division.columns, column_pace, number),
        image(division.near_images.take_from(number)),
        depth(division.depths.take_from(number)),
        rows(division.rows, row_pace, number) {
    image += number * division.near_images.value;
  }

  [[nodiscard]] __device__ bool has_outputs(const Geometry& geometry) const {
    return image < geometry.images && rows.outputs > 0 && columns.outputs > 0;
  }

  /// The offset of the piece's first output in a tensor of the output's shape.
  [[nodiscard]] __device__ i64 offset_in(const Strides& strides, int channel) const {
    return offset_of(strides, Position<int>{image, channel, {depth, rows.first_output, columns.first_output}});
  }
};

}  // namespace chanwise::depthwise::direct
