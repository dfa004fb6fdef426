// output[n, c, i, j] = bias[c] + sum over r, s of input[n, c, row(i, r), column(j, s)] * weight[c, r, s], summed in
// float. One filter row is a banded matrix from input columns to output columns, so a row of 16 pieces times it is a
// product for the tensor cores. With a spread in place of a stride, this is also the input gradient.
//
// Tiles:  block = a few channels of a box of images, rows and columns;
//         warp  = a job: 16 pieces of JOB_ROWS rows by JOB_BLOCKS blocks of 8 columns, summed in registers.
//         Each input row that is loaded serves all JOB_ROWS rows. Blocks outside the band, and rows and chunks outside
//         the image, are skipped.
// Limits: 16-bit elements, two spatial axes, no multiplier.
#include "ops/depthwise/banded/filter_parameters.h"
#include "ops/depthwise/banded/tiling.cuh"

namespace chanwise::depthwise {

inline constexpr Band band{columns, FIRST_DIAGONAL, LAST_DIAGONAL};
inline constexpr int filter_row_bytes = 4 * band.words();
static_assert(JOB_BLOCKS % COLUMN_SPREAD == 0, "a job's input must start at a whole block");

using Sums = float[JOB_ROWS][JOB_BLOCKS][4];

// Filters follow the zeros in shared memory.
__device__ inline int filter_offset(const Geometry& geometry, int channel, int row, int word) {
  return zero_bytes + (channel * static_cast<int>(geometry.axes[1].taps) + row) * filter_row_bytes + 4 * word;
}

__device__ inline void load_filters(const BandedFilter& p, const Element* weight, int first_channel) {
  const Geometry& geometry = p.geometry;
  const int channels = lesser(p.tiling.size[channel_axis], static_cast<int>(geometry.channels) - first_channel);
#pragma unroll 1
  for (int index = thread_index(); index < channels * p.filter_walks.value * band.words(); index += thread_count()) {
    const int word = index % band.words();
    int channel = index / band.words();
    const int first_row = p.filter_walks.take_from(channel) * longest_walk;
    const int row_count = static_cast<int>(geometry.axes[1].taps) - first_row;
    Packet<2> pairs[longest_walk] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int position = word - band.word(0, -half, 0) + static_cast<int>(geometry.axes[2].pad);
      const int column = position / COLUMN_DILATION;
      if (position < 0 || position % COLUMN_DILATION != 0 || column >= static_cast<int>(geometry.axes[2].taps))
        continue;
      const Element* tap = weight + geometry.first_tap +
                           offset_of<int>(geometry.weight, {0, first_channel + channel, {0, first_row, column}});
#pragma unroll
      for (int row = 0; row < longest_walk; ++row, tap += geometry.weight.spatial[1]) {
        if (row < row_count) pairs[row].put(half, load_global(tap).bits);
      }
    }
#pragma unroll
    for (int row = 0; row < longest_walk; ++row) {
      if (row < row_count) store_shared(filter_offset(geometry, channel, first_row + row, word), pairs[row]);
    }
  }
}

// The inner loop: one chunk of input columns against `steps` filter rows. `Chunk` tells which blocks are in the band;
// `filter` is the offset of this lane's word in the first of those rows. A register is reloaded for the next step as
// soon as it is spent.
template <int Chunk>
__device__ inline void multiply_chunk(Sums& sums, RowCursor<input_step> cursor, int filter, int steps) {
  u32 window[JOB_ROWS][4];  // the input rows that this filter row meets, as a ring
  u32 taps[JOB_BLOCKS][2];
  const auto in_band = [](int block, int half) { return band.holds(band.diagonal(2 * Chunk + half, block)); };
  const auto load_taps = [&](int block) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (in_band(block, half))
        taps[block][half] = load_shared_here(filter + 4 * block_columns * band.diagonal(half, block));
    }
  };

#pragma unroll
  for (int block = 0; block < JOB_BLOCKS; ++block) load_taps(block);
#pragma unroll
  for (auto& row : window) cursor.load_next<false>(row);
#pragma unroll 1
  while (true) {
#pragma unroll
    for (int turn = 0; turn < JOB_ROWS; ++turn) {
      filter += tap_step * filter_row_bytes;
#pragma unroll
      for (int block = 0; block < JOB_BLOCKS; ++block) {
#pragma unroll
        for (int row = 0; row < JOB_ROWS; ++row) {
          auto& inputs = window[(turn + row) % JOB_ROWS];
          if (in_band(block, 0) && in_band(block, 1)) {
            multiply_16<Element>(sums[row][block], inputs, taps[block][0], taps[block][1]);
          } else if (in_band(block, 0)) {
            multiply_8<Element>(sums[row][block], inputs[0], inputs[1], taps[block][0]);
          } else if (in_band(block, 1)) {
            multiply_8<Element>(sums[row][block], inputs[2], inputs[3], taps[block][1]);
          }
          if (row == 0 && block == JOB_BLOCKS - 1) cursor.load_next<false>(inputs);
        }
        load_taps(block);
      }
      if (--steps == 0) return;
    }
  }
}

// Calls visit.template operator()<Chunk>(chunk) for each chunk of a job. Those wholly inside the band share their code,
// so that a wider filter takes no longer to compile.
template <int Chunk = band.first_chunk(), class Visit>
__device__ inline void for_each_chunk(Visit visit) {
  if constexpr (Chunk <= band.last_chunk(JOB_BLOCKS)) {
    constexpr int last_whole = floor_div(band.last - COLUMN_SPREAD, 2 * COLUMN_SPREAD);
    constexpr int last = band.holds(band.diagonal(2 * Chunk, JOB_BLOCKS - 1)) ? greater(Chunk, last_whole) : Chunk;
#pragma unroll 1
    for (int chunk = Chunk; chunk <= last; ++chunk) visit.template operator()<Chunk>(chunk);
    for_each_chunk<last + 1>(visit);
  }
}

// One warp's share of one channel of a tile.
class Job {
 public:
  __device__ Job(const BandedFilter& p, const Tile& tile, int stage, int channel, int index)
      : p_(p),
        tile_(tile),
        stage_(stage),
        channel_(channel),
        first_column_(p.column_jobs.take_from(index) * JOB_BLOCKS * block_columns),
        group_(p.tiling, index, JOB_ROWS) {}

  [[nodiscard]] __device__ bool exists() const {
    return channel_ < tile_.output.size[channel_axis] && first_column_ < tile_.output.size[column_axis] &&
           group_.rows_in(tile_.output) > 0;
  }

  __device__ void multiply(Sums& sums) const {
    const Axis& height = p_.geometry.axes[1];
    const int piece = lane_index() % pieces;
    const int column = (tile_.output.first[column_axis] + first_column_) * COLUMN_STRIDE / COLUMN_SPREAD;
    const int top = (tile_.output.first[row_axis] + group_.first_row) * ROW_STRIDE - static_cast<int>(height.pad);
#pragma unroll 1
    for (int phase = 0; phase < tap_step; ++phase) {
      if ((top + phase * ROW_DILATION) % ROW_SPREAD != 0) continue;
      const int row = (top + phase * ROW_DILATION) / ROW_SPREAD;
      const Interval steps = steps_inside(tile_.input, row, group_.rows_in(tile_.output),
                                          ceil_div(static_cast<int>(height.taps) - phase, tap_step));
      if (steps.size <= 0) continue;
      for_each_chunk([&]<int Chunk>(int chunk) {
        if (!chunk_meets(tile_.input, column + chunk * chunk_columns)) return;
        const RowCursor<input_step> cursor(p_.input, tile_.input, stage_, channel_, group_.image_of(piece),
                                           row + (steps.first + group_.steps_to(piece)) * input_step,
                                           column + chunk * chunk_columns + lane_index() / pieces * block_columns);
        const int word = band.word(band.diagonal(2 * chunk, 0), lane_index() % 4 * 2, lane_index() / 4);
        multiply_chunk<Chunk>(sums, cursor, filter_offset(p_.geometry, channel_, phase + steps.first * tap_step, word),
                              steps.size);
      });
    }
  }

  // Rounds the sums into the output's tile. Returns whether they are finite.
  [[nodiscard]] __device__ bool keep(const Sums& sums) const {
    const int* size = tile_.output.size;
    float probe = 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int piece = lane_index() / 4 + 8 * half;
      const int image = group_.image_of(piece);
      const int top = group_.first_row + group_.steps_to(piece) * output_step;
      const int rows_left = image < size[image_axis] ? size[row_axis] - top : 0;
      int offset = tile_offset(p_.output, stage_, channel_, image, top, first_column_ + lane_index() % 4 * 2);
#pragma unroll
      for (int row = 0; row < JOB_ROWS; ++row, offset += output_step * p_.output.pitch[row_axis]) {
        const int columns_left = row * output_step < rows_left ? size[column_axis] - first_column_ : 0;
#pragma unroll
        for (int block = 0; block < JOB_BLOCKS; ++block) {
          const float* pair = &sums[row][block][2 * half];
          probe += pair[0];  // an input that is not finite spoils all of a block's row, so one in two is enough
          if (block * block_columns < columns_left)
            store_shared(offset + block * block_bytes, narrow_pair<Element>(pair[0], pair[1]));
        }
      }
    }
    return is_finite(probe);
  }

 private:
  const BandedFilter& p_;
  const Tile& tile_;
  int stage_;
  int channel_;
  int first_column_;
  Group group_;
};

__device__ inline float bias_of(const BandedFilter& p, const Element* bias, int channel) {
  return p.has_bias ? widen(load_global(bias + channel * p.geometry.bias_stride)) : 0;
}

// The band's zeros turn a NaN or Inf into NaNs beyond its window, so results that are not finite are made again.
__device__ __noinline__ void repair(const BandedFilter& p, int tile_index, int stage, const Element* input,
                                    const Element* weight, const Element* bias) {
  const Box box = Tile(p.geometry, p.tiling, Share(p.tiling), tile_index).output;
#pragma unroll 1
  for (int index = thread_index(); index < box.size[0] * box.size[1] * box.size[2] * box.size[3];
       index += thread_count()) {
    int image = index;
    const int column = take_from(image, box.size[column_axis]);
    const int row = take_from(image, box.size[row_axis]);
    const int channel = take_from(image, box.size[channel_axis]);
    const int offset = tile_offset(p.output, stage, channel, image, row, column);
    if (is_finite(widen(load_shared<Element>(offset)))) continue;
    const Position<int> at{box.first[image_axis] + image,
                           box.first[channel_axis] + channel,
                           {0, box.first[row_axis] + row, box.first[column_axis] + column}};
    store_shared(offset, narrow<Element>(filter_at(p.geometry, input, weight, at) + bias_of(p, bias, at.channel)));
  }
  sync_block();
}

extern "C" __global__ void __launch_bounds__(RESIDENT_THREADS, 1)
    banded_filter(const __grid_constant__ BandedFilter p, const Element* input, const Element* weight, Element* output,
                  const Element* bias) {
  const Share share(p.tiling);
  const int first_channel = share.channel_group * p.tiling.size[channel_axis];
  int team = warp_index();
  // Jobs at the image's edge are shorter. Rotating them spreads that over the multiprocessor's four schedulers.
  int rotated = p.jobs.take_from(team) + static_cast<int>(block_index() / 2);
  const int job_index = p.jobs.take_from(rotated);

  const auto prepare = [&] {
    store_zeros(0, zero_bytes);
    load_filters(p, weight, first_channel);
  };
  const auto load = [&](const Tile& tile, int stage) {
    load_tile<INPUT_INNERMOST, INPUT_GRAIN>(p.input, tile.input, input, stage);
  };
  const auto use = [&](const Tile& tile, int stage) {
    bool finite = true;
#pragma unroll 1
    for (int round = 0; round < tile.output.size[channel_axis]; round += p.team_count) {
      const Job job(p, tile, stage, round + team, job_index);
      const bool exists = job.exists();
      const float start = exists ? bias_of(p, bias, first_channel + round + team) : 0;
      Sums sums;
#pragma unroll
      for (int i = 0; i < JOB_ROWS * JOB_BLOCKS * 4; ++i) sums[i / 4 / JOB_BLOCKS][i / 4 % JOB_BLOCKS][i % 4] = start;
      if (exists) job.multiply(sums);
      sync_block();  // the team is done with its channel's input
      if (exists) finite &= job.keep(sums);
    }
    if (sync_block_any(!finite)) repair(p, tile.index, stage, input, weight, bias);
    store_tile<OUTPUT_INNERMOST, OUTPUT_GRAIN>(p.output, tile.output, output, stage);
  };
  for_each_tile(p.geometry, p.tiling, share, prepare, load, use);
}

}  // namespace chanwise::depthwise
