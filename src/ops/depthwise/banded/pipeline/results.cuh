// From a job's sums to its box in shared memory: the epilogue, and the stages of ../stages.h that follow the products.
#pragma once

#include "device/load.cuh"
#include "device/store.cuh"
#include "ops/depthwise/banded/pipeline/products.cuh"
#include "ops/depthwise/epilogue.cuh"

namespace chanwise::depthwise::pipeline {

/// The kernel's arguments. Backward, the sums for a norm take its input in the residual's place.
struct Pointers {
  const Element* input;
  const Element* weight;
  Result* output;
  const Bias* bias;
  const Element* residual;
  const float* weight_scales;
  const float* before;  // the norms' moments
  const float* after;
  float* parts;
};

inline constexpr bool reads_residual = RESIDUAL || (BACKWARD && SUMS);

__device__ inline float moment_of(const Pipeline& p, const float* moments, int row, int channel) {
  return load_global(moments + (row * p.stages.channels + channel));
}

template <int Activation>
__device__ inline Load<float, Activation, true> norm_of(const Pipeline& p, const float* moments, int channel) {
  return {moment_of(p, moments, scale_row, channel), moment_of(p, moments, shift_row, channel)};
}

/// Where a job's results go, and the numbers of its channel.
struct alignas(16) JobOutputs {
  static constexpr int activation = BACKWARD ? ACTIVATION_BEFORE : ACTIVATION_AFTER;

  Ring::Place box;  // with the offset of its first result
  // Of the box, from its first on. A job that lies outside the tensor has no rows.
  int rows = 0;
  int columns;
  int slices;
  int missing;  // columns of the last row
  Finisher finisher;
  Load<float, activation, true> norm;
  float mean = 0;
  i64 part = -1;  // the offset of its sums, if it has a channel

  JobOutputs() = default;
  __device__ JobOutputs(const Pipeline& p, const Run& run, const Job& job, const Pointers& pointers)
      : box(p.boxes[job.box_number]),
        columns(job.box.size[column_axis] - job.first[column_axis]),
        slices(job.box.size[slice_axis] - job.first[slice_axis]),
        missing(job.box.missing) {
    const int* first = job.first;
    box.offset +=
        tile_offset<Result>(p.output, first[channel_axis], first[slice_axis], first[row_axis], first[column_axis]);
    if (job.exists()) rows = job.box.size[row_axis] - first[row_axis];
    if (first[channel_axis] >= job.box.size[channel_axis]) return;
    const int channel = job.start(channel_axis);
    finisher = Finisher::of(p.geometry, p.has_bias ? pointers.bias : nullptr, pointers.weight_scales, channel);
    if constexpr (NORMALIZES) norm = norm_of<activation>(p, pointers.after, channel);
    if constexpr (BACKWARD && SUMS) {
      norm = norm_of<activation>(p, pointers.before, channel);
      mean = moment_of(p, pointers.before, mean_row, channel);
    }
    if constexpr (SUMS) part = i64{job.number_in_channel(p, run)} * p.stages.channels + channel;
  }
};

struct Descriptor {
  JobInputs inputs;
  JobOutputs outputs;
};
static_assert(sizeof(Descriptor) == descriptor_bytes);

// How far a lane's sums lie from its job's first.
__device__ inline int slice_of(const Pipeline& p, int which) { return slices_to(p, lane_piece(which)); }
__device__ inline int row_of(const Pipeline& p, int pair, int which) {
  return (steps_to(p, lane_piece(which)) + 2 * pair + lane_row()) * output_step;
}
__device__ inline int column_of(int block) { return block * second_block * block_columns + lane_column(); }

class Results {
 public:
  __device__ Results(const Pipeline& p, const JobOutputs& job) : p_(p), job_(job) {
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const int slice = slice_of(p, which), row = row_of(p, 0, which);
      const int offset =
          job.box.offset + slice * p.output.pitch[slice_axis] + row * block_bytes + lane_column() * unit_bytes<Result>;
      offsets_[0][which] = offset;
      offsets_[1][which] = opaque(offset + column_offset<Result>(p.output, second_block * block_columns));
      rows_[which] = slice < job.slices ? lesser(ceil_div(job.rows - row, output_step), p.strip_rows - lane_row()) : 0;
    }
  }

  [[nodiscard]] __device__ bool has(int pair, int block, int which) const {
    return 2 * pair < (block == 0 || second_block * block_columns < job_.columns ? rows_[which] : 0);
  }

  /// Pair 0 comes first. The sums are the convolution's results, unless it `finishes` them.
  __device__ __forceinline__ void keep(const PairSums& sums, int pair, bool finishes) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int block = i / 2, which = i % 2;
      const bool wanted = has(pair, block, which);
      const int offset = offsets_[block][which] + 2 * pair * output_step * block_bytes;
      float biases[2] = {};
      float residuals[2] = {};
      if constexpr (FULL_BIAS) read_pair(p_.full_bias, wanted, offset, biases);
      if constexpr (reads_residual) read_pair(p_.residual, wanted, offset, residuals);
      Finished results[2];
#pragma unroll
      for (int column = 0; column < 2; ++column) {
        const Total sum = sums[block][2 * column + which];
        results[column] = finishes ? job_.finisher(p_.geometry.scales, sum, biases[column], residuals[column]) : sum;
        if constexpr (NORMALIZES) results[column] = job_.norm(results[column]);
      }
      Packet<2, UnitOf<Result>> fields[Split<Result>::parts];
      Split<Result>::to_fields(results[0], results[1], fields);
#pragma unroll
      for (int part = 0; part < Split<Result>::parts; ++part)
        store_shared_if(wanted, offset + part * p_.output.part_pitch, fields[part]);
      if constexpr (SUMS) {
        const bool is_last = FOLDED && row_of(p_, pair, which) + 1 == job_.rows;
        const int columns = job_.columns - (is_last ? greater(job_.missing, 0) : 0);
#pragma unroll
        for (int column = 0; column < 2; ++column) {
          const float rounded = Split<Result>::value_at(Split<Result>::from_fields(fields), column);
          add(wanted && column_of(block) + column < columns, BACKWARD ? results[column] : rounded, residuals[column],
              pair == 0 && i == 0 && column == 0);
        }
      }
    }
  }

  __device__ void store_sums(float* parts) const {
    const auto total = [](auto value) {
#pragma unroll
      for (int mask = 16; mask > 0; mask /= 2) value += exchange_lanes(value, mask);
      return value;
    };
    const auto store = [&](i64 field, float value) {
      if (lane_index() == 0 && job_.part >= 0)
        store_global(parts + field * p_.stages.parts * p_.stages.channels + job_.part, value);
    };
    if constexpr (BACKWARD) {
      store(0, total(gradients_.sum));
      store(1, total(gradients_.centered));
    } else {
      const Moments<float> moments =
          ShiftedSums<float>{shifted_.pivot, total(shifted_.sum), total(shifted_.squares)}.moments(total(count_));
      store(0, moments.count);
      store(1, moments.mean);
      store(2, moments.squares);
    }
  }

 private:
  // Reads a tile that is laid out like the box, at the place that is `offset` in that.
  __device__ void read_pair(const TileLayout& layout, bool wanted, int offset, float (&values)[2]) const {
    const auto elements = load_shared_if<2, Unit>(wanted, offset + layout.offset);
#pragma unroll
    for (int i = 0; i < 2; ++i) values[i] = Split<Element>::value_at(elements, i);
  }

  __device__ void add(bool present, float result, float saved, bool is_first) {
    if constexpr (BACKWARD) {
      gradients_.add(flow_through<ACTIVATION_BEFORE, float>(present ? result : 0, job_.norm.argument(saved)),
                     saved - job_.mean);
    } else {
      if (is_first) shifted_.pivot = float_of_bits(read_lane(bits_of_float(result), 0));
      shifted_.add(present ? result : shifted_.pivot);
      count_ += present ? 1 : 0;
    }
  }

  const Pipeline& p_;
  const JobOutputs& job_;
  int offsets_[2][2];  // of the lane's first result in each block and piece
  int rows_[2];        // of the strip, from the lane's first on
  ShiftedSums<float> shifted_;
  int count_ = 0;
  GradientSums<float> gradients_;
};

}  // namespace chanwise::depthwise::pipeline
