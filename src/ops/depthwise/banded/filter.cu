// output[n, c, i, j] = epilogue(sum over r, s of input[n, c, row(i, r), column(j, s)] * weight[c, r, s]).
// One filter row is a banded matrix from input columns to output columns, so a row of 16 pieces times it is a product
// for the tensor cores. With a spread in place of a stride, this is also the input gradient. In a volume the taps along
// the slices are an outer loop.
//
// Tiles:  block = a few channels of a box of slices, rows and columns;
//         warp  = a job: 16 pieces of JOB_ROWS rows by JOB_BLOCKS blocks of 8 columns, summed in registers.
//         Each input row that is loaded serves all JOB_ROWS rows. Blocks outside the band, and rows and chunks outside
//         the image, are skipped.
// Limits: int8 or 16-bit elements, or floats split in two. With a multiplier, a tile has one channel.
#include "ops/depthwise/banded/careful_sums.cuh"
#include "ops/depthwise/banded/filter_parameters.h"
#include "ops/depthwise/banded/tiling.cuh"
#include "ops/depthwise/epilogue.cuh"

namespace chanwise::depthwise {

inline constexpr Band band{columns, FIRST_DIAGONAL, LAST_DIAGONAL, block_width};
inline constexpr int row_words = words_in_row(band);
inline constexpr int block_step = band.block_step();

using Sums = Total[JOB_ROWS][JOB_BLOCKS][4];

// The filters follow the zeros in shared memory, as SLICE_TAPS planes for each channel of the input's tile.
__device__ inline int filter_offset(const Geometry& geometry, int part, int plane, int row, int word) {
  return zero_bytes + 4 * (((plane * parts + part) * static_cast<int>(geometry.axes[1].taps) + row) * row_words + word);
}

__device__ inline void load_filters(const BandedFilter& p, const Tile& tile, const Element* weight) {
  const Geometry& geometry = p.geometry;
  constexpr int together = words_together(band), word_taps = band.word_columns();
  constexpr int span = together + COLUMN_SPREAD * (word_taps - 1);
  const u32 walks = tile.input.size[channel_axis] * SLICE_TAPS * p.filter_walks.value * (row_words / together);
#pragma unroll 1
  for (u32 index = thread_index(); index < walks; index += thread_count()) {
    const int word = index % (row_words / together) * together;
    int plane = index / (row_words / together);
    const int first_row = p.filter_walks.take_from(plane) * filter_walk;
    const int rows_left = static_cast<int>(geometry.axes[1].taps) - first_row;
    const Position<u32> start{0,
                              static_cast<u32>(tile.output.first[channel_axis] * SUMMANDS + plane / SLICE_TAPS),
                              {static_cast<u32>(plane % SLICE_TAPS), static_cast<u32>(first_row), 0}};
    Packet<parts, Unit> taps[filter_walk][span];
#pragma unroll
    for (int place = 0; place < span; ++place) {
      if (place % COLUMN_SPREAD >= together) continue;
      const u32 position = word + place - word_of(band, 0, 0, 0) + static_cast<int>(geometry.axes[2].pad);
      const u32 column = position / COLUMN_DILATION;
      const int rows_present = position % COLUMN_DILATION == 0 && column < geometry.axes[2].taps ? rows_left : 0;
      const Element* tap =
          weight + geometry.first_tap + offset_of(geometry.weight, start) + column * geometry.weight.spatial[2];
      [[maybe_unused]] const u32 unfolded =
          first_row * fold_columns + column + fold_origin(p.unfolded.axes[2], geometry.axes[1]);
#pragma unroll
      for (int row = 0; row < filter_walk; ++row, tap += geometry.weight.spatial[1]) {
        const bool in_signal = !FOLDED || unfolded + row * fold_columns < static_cast<u32>(p.unfolded.axes[2].taps);
        taps[row][place] = load_global_if<parts, Unit>(row < rows_present && in_signal, tap);
      }
    }
#pragma unroll
    for (int row = 0; row < filter_walk; ++row) {
      Packet<together * word_taps * parts, Unit> words{};
#pragma unroll
      for (int i = 0; i < together * word_taps * parts; ++i) {
        words.put(i, taps[row][i / parts / word_taps + i / parts % word_taps * COLUMN_SPREAD].get(i % parts));
      }
      Packet<together * word_taps, Unit> split[parts];
      Split<Element>::split(words, split);
#pragma unroll
      for (int part = 0; part < parts; ++part)
        store_shared_if(row < rows_left, filter_offset(geometry, part, plane, first_row + row, word), split[part]);
    }
  }
}

// The inner loop, for one chunk of input columns. `Chunk` tells which of its blocks are in the band. A register is
// reloaded for the next step as soon as it is spent.
template <int Chunk>
class ChunkProduct {
 public:
  // `filter` is the offset of this lane's word in the first filter row.
  __device__ ChunkProduct(RowCursor<input_step> cursor, int filter) : cursor_(cursor), filter_(filter) {}

  __device__ void add_to(Sums& sums, int steps) {
    load_all_taps();
#pragma unroll
    for (auto& row : window_) load_matrices<false>(row, cursor_.next());
#pragma unroll 1
    while (true) {
#pragma unroll
      for (int turn = 0; turn < JOB_ROWS; ++turn) {
        filter_ += 4 * tap_step * row_words;
        step(sums, turn);
        if (--steps == 0) return;
      }
    }
  }

 private:
  template <int Block, int Half>
  static constexpr bool in_band = band.holds(band.diagonal(2 * Chunk + Half, Block));

  template <int Block>
  __device__ void load_taps() {
    constexpr int diagonal = band.diagonal(0, Block);
    if constexpr (in_band<Block, 0>) taps_[Block][0] = load_shared_here(filter_ + 4 * block_columns * diagonal);
    if constexpr (in_band<Block, 1>)
      taps_[Block][1] = load_shared_here(filter_ + 4 * block_columns * (diagonal + block_step));
  }

  template <int Block = 0>
  __device__ void load_all_taps() {
    load_taps<Block>();
    if constexpr (Block + 1 < JOB_BLOCKS) load_all_taps<Block + 1>();
  }

  template <int Block = 0>
  __device__ void step(Sums& sums, int turn) {
#pragma unroll
    for (int row = 0; row < JOB_ROWS; ++row) {
      auto& inputs = window_[(turn + row) % JOB_ROWS];
      if constexpr (in_band<Block, 0> && in_band<Block, 1>) {
        multiply_16<Part>(sums[row][Block], inputs, taps_[Block][0], taps_[Block][1]);
      } else if constexpr (in_band<Block, 0> || in_band<Block, 1>) {
        constexpr int half = in_band<Block, 1>;
        multiply_8<Part>(sums[row][Block], inputs[2 * half], inputs[2 * half + 1], taps_[Block][half]);
      }
      if (Block + 1 == JOB_BLOCKS && row == 0) load_matrices<false>(inputs, cursor_.next());
    }
    load_taps<Block>();
    if constexpr (Block + 1 < JOB_BLOCKS) step<Block + 1>(sums, turn);
  }

  RowCursor<input_step> cursor_;
  int filter_;
  u32 window_[JOB_ROWS][4];  // the input rows that this filter row meets, as a ring
  u32 taps_[JOB_BLOCKS][2];
};

// Adds all chunks, of which chunk 0 starts at `block` of the input's tile. Those wholly inside the band share their
// code, so that a wider filter takes no longer to compile.
template <int Chunk = first_chunk(band)>
__device__ inline void add_chunks(Sums& sums, const Box& input, int block, RowCursor<input_step> cursor, int filter,
                                  int steps) {
  if constexpr (Chunk <= last_chunk(band, JOB_BLOCKS)) {
    constexpr int last_whole = floor_div(band.last - block_step, 2 * block_step);
    constexpr int last = band.holds(band.diagonal(2 * Chunk, JOB_BLOCKS - 1)) ? greater(Chunk, last_whole) : Chunk;
#pragma unroll 1
    for (int chunk = Chunk; chunk <= last; ++chunk) {
      const int left = block + 2 * chunk;
      if (!has_block(input, left) && !has_block(input, left + 1)) continue;
      const int mine = left + lane_index() / pieces;
      ChunkProduct<Chunk>(cursor.moved(mine, has_block(input, mine)),
                          filter + 4 * block_columns * 2 * block_step * chunk)
          .add_to(sums, steps);
    }
    add_chunks<last + 1>(sums, input, block, cursor, filter, steps);
  }
}

// One warp's share of one channel of a tile.
class WarpTile {
 public:
  __device__ WarpTile(const BandedFilter& p, const Tile& tile, int index)
      : p_(p),
        tile_(tile),
        first_column_(p.column_jobs.take_from(index) * JOB_BLOCKS * block_columns),
        group_(p.tiling, index, JOB_ROWS) {}

  [[nodiscard]] __device__ bool exists() const {
    return first_column_ < tile_.output.size[column_axis] && group_.rows_in(tile_.output) > 0;
  }

  __device__ void multiply(Sums& sums, int channel) const {
    for_each_pass(channel, [&](const Pass& pass) {
      add_chunks(sums, tile_.input, tile_.input_block(first_column_), pass.cursor, pass.filter, pass.steps);
    });
  }

  // Makes again the blocks of sums that are not finite.
  template <class T>
  __device__ void repair(T (&sums)[JOB_ROWS][JOB_BLOCKS][4], int channel, const Element* input,
                         const Element* weight) const {
    if constexpr (is_same<T, float>) {
      constexpr int cells = JOB_ROWS * JOB_BLOCKS;
      // An input that is not finite spoils all of a block's row, so one sum in two is enough.
      const auto probe_of = [&](int cell, float start) {
        const float* own = sums[cell / JOB_BLOCKS][cell % JOB_BLOCKS];
        return own[0] * own[2] + start;
      };
      float probe = 0;
#pragma unroll
      for (int cell = 0; cell < cells; ++cell) probe = probe_of(cell, probe);
      if (lanes_where(!is_finite(probe)) == 0) return;
      u32 spoilt = 0;
#pragma unroll
      for (int cell = 0; cell < cells; ++cell) spoilt |= u32{!is_finite(probe_of(cell, 0))} << cell;
#pragma unroll 1
      for (int cell = 0; cell < cells; ++cell) {
        if (lanes_where((spoilt >> cell & 1) != 0) == 0) continue;
        T own[4];
        multiply_carefully(own, channel, cell / JOB_BLOCKS, cell % JOB_BLOCKS, input, weight);
#pragma unroll
        for (int i = 0; i < 4 * cells; ++i) {
          T& sum = sums[i / 4 / JOB_BLOCKS][i / 4 % JOB_BLOCKS][i % 4];
          sum = i / 4 == cell ? own[i % 4] : sum;
        }
      }
    }
  }

  // Puts the results in the output's tile.
  __device__ void keep(const Sums& sums, int channel, const Finisher& finisher) const {
    const int* size = tile_.output.size;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int piece = lane_index() / 4 + 8 * half;
      const int slice = group_.slice_of(piece);
      const int top = group_.first_row + group_.steps_to(piece) * output_step;
      const int rows_left = slice < size[slice_axis] ? size[row_axis] - top : 0;
      int offset = tile_offset<Result>(p_.output, channel, slice, top, first_column_ + lane_index() % 4 * 2);
#pragma unroll
      for (int row = 0; row < JOB_ROWS; ++row, offset += output_step * p_.output.pitch[row_axis]) {
        const int columns_left = row * output_step < rows_left ? size[column_axis] - first_column_ : 0;
#pragma unroll
        for (int block = 0; block < JOB_BLOCKS; ++block) {
          const Total* pair = &sums[row][block][2 * half];
          keep_pair(block * block_columns < columns_left, offset + block * block_columns * unit_bytes<Result>, pair,
                    finisher);
        }
      }
    }
  }

 private:
  // A way down the filter.
  struct Pass {
    RowCursor<input_step> cursor;
    int filter;
    int steps;
    int first_tap_row;
    int term;
  };

  template <class Use>
  __device__ __forceinline__ void for_each_pass(int channel, const Use& use) const {
    constexpr int planes = SUMMANDS * SLICE_TAPS;
    const Axis& height = p_.geometry.axes[1];
    const int piece = lane_index() % pieces;
    const int word = word_of(band, 0, lane_index() % 4 * band.word_columns(), lane_index() / 4);
    const int top = (tile_.output.first[row_axis] + group_.first_row) * ROW_STRIDE - static_cast<int>(height.pad);
#pragma unroll 1
    for (int pass = 0; pass < terms * planes * tap_step; ++pass) {
      const int phase = pass % tap_step;
      const int plane = pass / tap_step % planes;
      const int term = pass / tap_step / planes;
      if ((top + phase * ROW_DILATION) % ROW_SPREAD != 0) continue;
      const int row = (top + phase * ROW_DILATION) / ROW_SPREAD - tile_.input.first[row_axis];
      const Interval steps = tile_.steps_inside(row, group_.rows_in(tile_.output),
                                                ceil_div(static_cast<int>(height.taps) - phase, tap_step));
      if (steps.size <= 0) continue;
      const RowCursor<input_step> cursor(p_.input, tile_.input, left_part<Element>(term),
                                         channel * SUMMANDS + plane / SLICE_TAPS,
                                         tile_.input_slice(p_.geometry, group_.slice_of(piece), plane % SLICE_TAPS),
                                         row + (steps.first + group_.steps_to(piece)) * input_step);
      const int filter = filter_offset(p_.geometry, right_part<Element>(term), channel * planes + plane,
                                       phase + steps.first * tap_step, word);
      use(Pass{cursor, filter, steps.size, phase + steps.first * tap_step, term});
    }
  }

  // This lane's word of a filter row on a diagonal, `with_gaps`.
  [[nodiscard]] __device__ u32 taps_on(int diagonal, int filter, int tap_row) const {
    if (!band.holds(diagonal)) return pair_signs;
    const Axis* axes = p_.geometry.axes;
    u32 gaps = 0;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const u32 position = word_of(band, diagonal, lane_index() % 4 * 2 + i, lane_index() / 4) -
                           word_of(band, 0, 0, 0) + static_cast<int>(axes[2].pad);
      [[maybe_unused]] const u32 unfolded =
          tap_row * fold_columns + position + fold_origin(p_.unfolded.axes[2], axes[1]);
      const bool present = position % COLUMN_DILATION == 0 &&
                           position / COLUMN_DILATION < static_cast<u32>(axes[2].taps) &&
                           (!FOLDED || unfolded < static_cast<u32>(p_.unfolded.axes[2].taps));
      gaps |= present ? 0 : 0x8000U << 16 * i;
    }
    return with_gaps(load_shared<u32>(filter + 4 * block_columns * diagonal), gaps);
  }

  template <class T>
  __device__ void multiply_carefully(T (&sums)[4], int channel, int row, int block, const Element* input,
                                     const Element* weight) const {
    const int* size = tile_.output.size;
    const auto slice_of = [&](int index) { return group_.slice_of(lane_index() / 4 + index / 2 * 8); };
    const auto row_of = [&](int index) {
      return group_.first_row + (group_.steps_to(lane_index() / 4 + index / 2 * 8) + row) * output_step;
    };
    const int column = first_column_ + block * block_columns + lane_index() % 4 * 2;
    u32 wanted = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      wanted |= u32{slice_of(i) < size[slice_axis] && row_of(i) < size[row_axis] && column + i % 2 < size[column_axis]}
                << i;
    CarefulSums<Choose<is_same<T, float>, Part, T>> careful(wanted);
    for_each_pass(channel, [&](const Pass& pass) {
#pragma unroll 1
      for (int chunk = first_chunk(band); chunk <= last_chunk(band, JOB_BLOCKS); ++chunk) {
        const int diagonal = band.diagonal(2 * chunk, block);
        if (!band.holds(diagonal) && !band.holds(diagonal + block_step)) continue;
        const int mine = tile_.input_block(first_column_) + 2 * chunk + lane_index() / pieces;
        auto cursor = pass.cursor.moved(mine, has_block(tile_.input, mine));
#pragma unroll 1
        for (int step = -row; step < pass.steps && careful.is_open(); ++step) {
          const int offset = cursor.next();
          if (step < 0) continue;
          const int filter = pass.filter + 4 * step * tap_step * row_words,
                    tap_row = pass.first_tap_row + step * tap_step;
          const u32 taps[2] = {taps_on(diagonal, filter, tap_row), taps_on(diagonal + block_step, filter, tap_row)};
          u32 inputs[4];
          load_matrices<false>(inputs, offset);
          careful.add(taps, inputs, pass.term);
        }
      }
    });
    careful.finish(sums, p_.unfolded, input, weight, [&](int index) {
      return tile_.position(channel, slice_of(index), row_of(index), column + index % 2);
    });
  }

  __device__ void keep_pair(bool wanted, int offset, const Total* pair, const Finisher& finisher) const {
    float biases[2] = {};
    float residuals[2] = {};
    if constexpr (FULL_BIAS) read_pair(p_.full_bias, wanted, offset, biases);
    if constexpr (RESIDUAL) read_pair(p_.residual, wanted, offset, residuals);
    Finished results[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) results[i] = finisher(p_.geometry.scales, pair[i], biases[i], residuals[i]);
    Packet<2, UnitOf<Result>> fields[Split<Result>::parts];
    Split<Result>::to_fields(results[0], results[1], fields);
#pragma unroll
    for (int part = 0; part < Split<Result>::parts; ++part)
      store_shared_if(wanted, offset + part * p_.output.part_pitch, fields[part]);
  }

  // Reads a tile that is laid out like the output's, at the place that is `offset` in that one.
  __device__ void read_pair(const TileLayout& layout, bool wanted, int offset, float (&values)[2]) const {
    Packet<2, Unit> fields[parts];
#pragma unroll
    for (int part = 0; part < parts; ++part)
      fields[part] =
          load_shared_if<2, Unit>(wanted, offset - p_.output.offset + layout.offset + part * layout.part_pitch);
    const auto elements = Split<Element>::from_fields(fields);
#pragma unroll
    for (int i = 0; i < 2; ++i) values[i] = Split<Element>::value_at(elements, i);
  }

  const BandedFilter& p_;
  const Tile& tile_;
  int first_column_;
  Group group_;
};

__device__ inline Tile tile_of_block(const BandedFilter& p) {
  int index = static_cast<int>(block_index());
  const int neighbour = p.neighbours.take_from(index);
  const int channel_group = p.tiling.count[channel_axis].take_from(index);
  return {p.geometry, p.unfolded, p.tiling, channel_group, index * p.neighbours.value + neighbour};
}

extern "C" __global__ void __launch_bounds__(RESIDENT_THREADS, 1)
    banded_filter(const __grid_constant__ BandedFilter p, const Element* input, const Element* weight, Result* output,
                  const Bias* bias, const Element* residual, const float* weight_scales) {
  follow_earlier_kernels();
  const Geometry& geometry = p.geometry;
  const Tile tile = tile_of_block(p);
  load_tile<INPUT_INNERMOST, INPUT_GRAIN, MARGIN>(p.input, tile.input, input + tile.volume * geometry.input.image);
  if constexpr (FULL_BIAS)
    load_tile<BIAS_INNERMOST, BIAS_GRAIN, 0, true>(
        p.full_bias, tile.output, reinterpret_cast<const Element*>(bias) + tile.volume * geometry.full_bias.image);
  if constexpr (RESIDUAL)
    load_tile<RESIDUAL_INNERMOST, RESIDUAL_GRAIN, 0, true>(p.residual, tile.output,
                                                           residual + tile.volume * geometry.residual.image);
  load_filters(p, tile, weight);
  store_zeros(zero_bytes);
  int team = warp_index();
  int rotated_job = p.jobs.take_from(team) + job_rotation();
  const WarpTile job(p, tile, p.jobs.take_from(rotated_job));
  wait_for_tiles();

  const int channels = tile.output.size[channel_axis];
#pragma unroll 1
  for (int channel = team; channel - team < channels; channel += p.teams) {
    const bool exists = job.exists() && channel < channels;
    const Finisher finisher = exists ? Finisher::of(geometry, p.has_bias ? bias : nullptr, weight_scales,
                                                    tile.output.first[channel_axis] + channel)
                                     : Finisher{};
    Sums sums = {};
    if (exists) {
      job.multiply(sums, channel);
      job.repair(sums, channel, input, weight);
    }
    sync_block();  // the team is done with its channel's input
    if (exists) job.keep(sums, channel, finisher);
  }
  sync_block();
  store_tile<OUTPUT_INNERMOST, OUTPUT_GRAIN, even_steps, /*InRounds=*/false>(
      p.output, tile.output, output + tile.volume * geometry.output.image);
}

}  // namespace chanwise::depthwise
