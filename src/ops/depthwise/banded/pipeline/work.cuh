// Which tiles, boxes and jobs a block of filter.cu has, by their numbers.
#pragma once

#include "device/pipeline.cuh"
#include "ops/depthwise/banded/pipeline/pipeline_parameters.h"
#include "ops/depthwise/banded/tiling.cuh"

namespace chanwise::depthwise::pipeline {

inline constexpr Band band{columns, 0, 0, block_width};  // its ends are arguments
inline constexpr int second_block = block_distance(band);

/// A block's tiles.
class Run {
 public:
  __device__ explicit Run(const Pipeline& p) : p_(p) {
    int deal = static_cast<int>(block_index());
    sharer_ = p.sharers.take_from(deal);
    const int number = p.deal_runs.take_from(deal);
    first_ = deal * p.group_tiles.value + number * p.run + lesser(number, p.longer_runs);
    const int groups = p.sharers.quotient(p.tiling.count[channel_axis].value - sharer_ + p.sharers.value - 1);
    tiles_ = lesser(p.run + (number < p.longer_runs ? 1 : 0), groups * p.group_tiles.value - first_);
    first_group_ = p.group_tiles.quotient(first_);
  }

  [[nodiscard]] __device__ int tiles() const { return tiles_; }
  [[nodiscard]] __device__ int boxes() const { return tiles_ * p_.boxes_in_tile; }

  /// Groups of channels are counted from the run's first.
  [[nodiscard]] __device__ int group_of(int tile) const {
    return p_.group_tiles.quotient(first_ + tile) - first_group_;
  }
  [[nodiscard]] __device__ int first_tile_of(int group) const {
    return (first_group_ + group) * p_.group_tiles.value - first_;
  }
  [[nodiscard]] __device__ int place_of(int group) const { return (first_group_ + group) * p_.sharers.value + sharer_; }

  [[nodiscard]] __device__ Tile operator[](int tile) const {
    const int group = group_of(tile);
    return {p_.geometry, p_.unfolded, p_.tiling, place_of(group), tile - first_tile_of(group)};
  }

 private:
  const Pipeline& p_;
  int sharer_;
  int first_;
  int tiles_;
  int first_group_;
};

/// Takes a place along each axis from `number`, and leaves the rest.
struct Place {
  int along[tile_axes];

  __device__ Place(const Divisor (&counts)[tile_axes], int& number) {
#pragma unroll
    for (int axis = 0; axis < tile_axes; ++axis) along[axis] = counts[axis].take_from(number);
  }
};

/// At the tensor's edges, a box may be empty.
struct OutputBox : Box {
  int tile_number;
  Place place;
  Tile tile;

  __device__ OutputBox(const Pipeline& p, const Run& run, int number)
      : tile_number(number), place(p.tile_boxes, tile_number), tile(run[tile_number]) {
#pragma unroll
    for (int axis = 0; axis < tile_axes; ++axis) {
      const int before = place.along[axis] * p.box_size[axis];
      first[axis] = tile.output.first[axis] + before;
      size[axis] = lesser(p.box_size[axis], tile.output.size[axis] - before);
    }
    if (FOLDED && first[row_axis] + size[row_axis] == p.tiling.extent[row_axis]) missing = tile.output.missing;
  }
};

// How far a job's piece lies from its first, in slices and in steps down.
__device__ inline int slices_to(const Pipeline& p, int piece) { return piece & ((1 << p.tiling.slice_bits) - 1); }
__device__ inline int steps_to(const Pipeline& p, int piece) { return (piece >> p.tiling.slice_bits) * p.strip_rows; }

/// One channel of 8 pieces: 2^slice_bits slices, and of each as many strips of rows as that leaves. A strip takes every
/// `output_step`-th row. Coordinates are the box's, outside which a job may lie.
struct Job {
  int box_number;
  Place place;
  OutputBox box;
  int first[tile_axes];

  __device__ Job(const Pipeline& p, const Run& run, int number)
      : box_number(number), place(p.box_jobs, box_number), box(p, run, box_number) {
    const u32 across = place.along[column_axis], down = place.along[row_axis];
    first[column_axis] = (across + across / second_block * second_block) * block_columns;
    first[row_axis] = down / output_step * output_step * steps_to(p, job_pieces) + down % output_step;
    first[channel_axis] = place.along[channel_axis];
    first[slice_axis] = place.along[slice_axis] << p.tiling.slice_bits;
  }

  [[nodiscard]] __device__ bool exists() const {
    bool inside = true;
#pragma unroll
    for (int axis = 0; axis < tile_axes; ++axis) inside &= first[axis] < box.size[axis];
    return inside;
  }
  [[nodiscard]] __device__ bool has_second_block() const {
    return first[column_axis] + second_block * block_columns < box.size[column_axis];
  }

  [[nodiscard]] __device__ int number_in_channel(const Pipeline& p, const Run& run) const {
    int number = box.tile_number - run.first_tile_of(run.group_of(box.tile_number));
#pragma unroll
    for (int axis = 0; axis < tile_axes; ++axis) {
      if (axis == channel_axis) continue;
      number = (number * p.tile_boxes[axis].value + box.place.along[axis]) * p.box_jobs[axis].value + place.along[axis];
    }
    return number;
  }

  /// Its first coordinate in the tensor, and in the tile.
  [[nodiscard]] __device__ int start(int axis) const { return box.first[axis] + first[axis]; }
  [[nodiscard]] __device__ int start_in_tile(int axis) const { return start(axis) - box.tile.output.first[axis]; }
};

/// Gives `make(first)`, `make(first + step)` and so on. Each lane makes one of the next 32, so they cost as much as
/// one.
template <class Make>
class Lookahead {
 public:
  __device__ Lookahead(int first, int step, Make make) : first_(first), step_(step), make_(make) {}

  __device__ auto next() {
    if (taken_ % 32 == 0) {
      const Value made = make_(first_ + (taken_ + lane_index()) * step_);
      memcpy(&own_, &made, sizeof made);
    }
    Words words;
#pragma unroll
    for (int i = 0; i < size; ++i) words.all[i] = read_lane(own_.all[i], taken_ % 32);
    ++taken_;
    Value value;
    memcpy(static_cast<void*>(&value), &words, sizeof value);
    return value;
  }

 private:
  int first_;
  int step_;
  Make make_;
  using Value = decltype(make_(0));
  static constexpr int size = sizeof(Value) / 4;
  struct Words {
    u32 all[size];
  } own_{};
  u32 taken_ = 0;
};

}  // namespace chanwise::depthwise::pipeline
