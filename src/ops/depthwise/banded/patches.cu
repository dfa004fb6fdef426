// The formula of filter.cu at stride 1, on Hopper's asynchronous products. Here the filter is the left factor: a banded
// matrix from 2x8 inputs to a patch of 8x8 outputs. The right factor, read straight from shared memory, is those inputs
// of all the tile's slices, for each block of columns that has them. So no product is spent beyond the image's edges.
//
// Tiles:  block     = one channel of JOB_GROUPS groups of 8 slices. It marches down the rows a patch at a time, while
//                     the next rows of the input arrive in a ring.
//         warpgroup = a job: JOB_BLOCKS blocks of its columns, summed in registers.
// Limits: 16-bit elements, or floats split in two. Planes with their columns innermost, no dilation along the rows, no
//         addend of the output's shape, and an output at most one block wider than the input.
#include "device/warpgroup.cuh"
#include "ops/depthwise/banded/filter.cuh"

namespace chanwise::depthwise {

using Sums = float[JOB_BLOCKS * JOB_GROUPS][4];

// Where in the output's tile a warp's two rows of patches start.
struct Seat {
  int row = warp_index() % 4 * 2;
  int column = warp_index() / 4 * JOB_BLOCKS * block_columns;
};

// The input's rows, in pairs that start where a patch's rows do. A row is stored by block, then by group, then by the
// group's 8 slices. Slice s is in group s % JOB_GROUPS, which lets one walk of the copy fill a group.
class Ring {
 public:
  __device__ Ring(const PatchFilter& p, const Box& box, int top, const Element* input)
      : p_(p), box_(box), input_(input), lead_((box.first[row_axis] - top) & 1) {}

  // Rows count from the ring's first, which may be one above the image.
  [[nodiscard]] __device__ int row_of(int input_row) const { return input_row - box_.first[row_axis] + lead_; }
  [[nodiscard]] __device__ int end() const { return lead_ + box_.size[row_axis]; }

  __device__ void start_loading(int end_row) {
#pragma unroll 1
    for (; loaded_ < lesser(end_row, end()); loaded_ += patch_rows) {
      const int skipped = loaded_ == 0 ? lead_ : 0;
      load_tile<column_axis, INPUT_GRAIN>(layout(), rows_of(box_, {loaded_ + skipped - lead_, patch_rows - skipped}),
                                          input_, (place_ + skipped) * pitch());
      if (skipped != 0) clear(0);
      if (end() % 2 != 0 && end() < loaded_ + patch_rows) clear(place_ + end() - loaded_);
      place_ = place_ + patch_rows == p_.ring_rows ? 0 : place_ + patch_rows;
    }
    commit_copies();
  }

  // Goes down a column of blocks, two rows at a time.
  struct Cursor {
    Blocks blocks;
    Blocks first;
    Blocks end;
    int step;

    __device__ Blocks next() {
      const Blocks current = blocks;
      blocks = blocks + step;
      if (blocks.start == end.start) blocks.start = first.start;
      return current;
    }
  };

  [[nodiscard]] __device__ int place_of(int row) const { return row % p_.ring_rows * pitch(); }
  [[nodiscard]] __device__ Cursor cursor(int part, int place, int block) const {
    const int group_pitch = layout().pitch[slice_axis];
    const Blocks first(layout().offset + part * layout().part_pitch + block * JOB_GROUPS * group_pitch, group_pitch,
                       pitch());
    return {first + place, first, first + p_.ring_rows * pitch(), 2 * pitch()};
  }

 private:
  [[nodiscard]] __device__ const TileLayout& layout() const { return p_.filter.input; }
  [[nodiscard]] __device__ int pitch() const { return layout().pitch[row_axis]; }

  __device__ void clear(int place) const {
#pragma unroll
    for (int part = 0; part < parts; ++part)
      store_zeros(pitch(), layout().offset + part * layout().part_pitch + place * pitch());
  }

  const PatchFilter& p_;
  const Box& box_;
  const Element* input_;
  int lead_;
  int loaded_ = 0;
  int place_ = 0;  // of the next row to load
};

// The inner loop: `Steps` pairs of input rows. A warp has two rows of the patch, and so each product takes three rows
// of the filter. `filter` is the offset of this lane's word in the middle one. Registers that a product reads may not
// change before the wait, so other warpgroups must keep the tensor cores busy while this one loads.
template <int Steps, int Count>
__device__ inline void add_steps(float (&sums)[Count][4], Ring::Cursor& inputs, int& filter) {
  constexpr int pitch = 4 * row_words;
  u32 factors[Steps][4];
#pragma unroll
  for (int step = 0; step < Steps; ++step, filter += 2 * pitch) {
    factors[step][0] = factors[step][3] = load_shared_here(filter);
    factors[step][1] = step == 0 ? load_shared_here(filter - pitch) : factors[step - 1][2];
    factors[step][2] = load_shared_here(filter + pitch);
  }
  claim_sums(sums);
  begin_products();
#pragma unroll
  for (const auto& factor : factors) multiply_async<Part>(sums, factor, inputs.next());
  commit_products();
  wait_products<0>();
  claim_sums(sums);
}

// One diagonal of the band, for the `count` blocks that have an input on it: the job's first, or else its last. The
// products have registers of their own, since the assembler serialises those that write to part of another's.
template <int Count = JOB_BLOCKS>
__device__ inline void add_diagonal(Sums& sums, int count, bool last, Ring::Cursor inputs, int filter, int steps) {
  if constexpr (Count > 1) {
    if (count < Count) return add_diagonal<Count - 1>(sums, count, last, inputs, filter, steps);
  }
  float products[Count * JOB_GROUPS][4] = {};
#pragma unroll 1
  for (; steps >= BATCH; steps -= BATCH) add_steps<BATCH>(products, inputs, filter);
  if (BATCH > 4 && (steps & 4) != 0) add_steps<4>(products, inputs, filter);
  if ((steps & 2) != 0) add_steps<2>(products, inputs, filter);
  if ((steps & 1) != 0) add_steps<1>(products, inputs, filter);
  const auto add_from = [&](int block) {
#pragma unroll
    for (int i = 0; i < 4 * Count * JOB_GROUPS; ++i) sums[block * JOB_GROUPS + i / 4][i % 4] += products[i / 4][i % 4];
  };
  last ? add_from(JOB_BLOCKS - Count) : add_from(0);
}

// Adds the ring's rows from `top` to `end`, as far as they exist, to the patches whose window starts at `top`.
__device__ inline void multiply(Sums& sums, const Geometry& geometry, const Tile& tile, const Ring& ring, Seat seat,
                                int top, int end_row) {
  const int first_row = greater(top, 0);
  const int steps = (lesser(end_row, ring.end()) - first_row + 1) / 2;
  if (steps <= 0) return;
  const int place = ring.place_of(first_row);
  const int blocks = lesser(ceil_div(tile.output.size[column_axis] - seat.column, block_columns), JOB_BLOCKS);
#pragma unroll 1
  for (int term = 0; term < terms; ++term) {
#pragma unroll 1
    for (int diagonal = band.first; diagonal <= band.last; ++diagonal) {
      const int origin = tile.input_block(seat.column) + diagonal;
      const int first = greater(-origin, 0);
      const int end = lesser(ceil_div(tile.input.size[column_axis], block_columns) - origin, blocks);
      if (first >= end) continue;
      const int filter = filter_offset(geometry, right_part<Element>(term), 0, first_row - top - seat.row,
                                       word_of(band, diagonal, lane_index() % 4 * 2, lane_index() / 4));
      add_diagonal(sums, (first > 0 ? JOB_BLOCKS : end) - first, first > 0,
                   ring.cursor(left_part<Element>(term), place, origin + first), filter, steps);
    }
  }
}

// Puts the results in the output's tile. Returns whether those in the box are finite.
__device__ inline bool keep(const Sums& sums, const BandedFilter& p, const Box& box, Seat seat,
                            const Finisher& finisher) {
  const int row = seat.row + lane_index() / 8 % 2;
  const int offset = tile_offset(p.output, 0, lane_index() % 8 * JOB_GROUPS, row, seat.column);
  float probe = 0;
#pragma unroll
  for (int i = 0; i < JOB_BLOCKS * JOB_GROUPS; ++i) {
    const int block = i / JOB_GROUPS, group = i % JOB_GROUPS;
    u32 matrices[parts][2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      // An input that is not finite spoils all of a patch, so one row in two is enough.
      const int slice = (lane_index() % 4 * 2 + half) * JOB_GROUPS + group;
      if (seat.column + block * block_columns < box.size[column_axis] && slice < box.size[slice_axis])
        probe += sums[i][half];
      Packet<2> fields[parts];
      Split<Element>::to_fields(finished(p, finisher, sums[i][2 * half]), finished(p, finisher, sums[i][2 * half + 1]),
                                fields);
#pragma unroll
      for (int part = 0; part < parts; ++part) matrices[part][half] = fields[part].words[0];
    }
#pragma unroll
    for (int part = 0; part < parts; ++part) {
      store_transposed(offset + group * p.output.pitch[slice_axis] + block * block_bytes + part * p.output.part_pitch,
                       matrices[part]);
    }
  }
  return is_finite(probe);
}

extern "C" __global__ void __launch_bounds__(RESIDENT_THREADS, 1)
    banded_patches(const __grid_constant__ PatchFilter all, const Element* input, const Element* weight,
                   Element* output, const Bias* bias, const Element* /*residual*/, const float* /*weight_scales*/) {
  const BandedFilter& p = all.filter;
  const Geometry& geometry = p.geometry;
  const Tile tile = tile_of_block(p);
  const auto taps = static_cast<int>(geometry.axes[1].taps);
  const int rows = tile.output.size[row_axis];
  const int first_input = tile.output.first[row_axis] - static_cast<int>(geometry.axes[1].pad);
  Ring ring(all, tile.input, first_input, input);
  const int top = ring.row_of(first_input);
  const auto end_of = [&](int row) { return top + lesser(row + patch_rows, rows) + taps - 1; };

  ring.start_loading(end_of(0));
  load_filters(p, tile, weight);
#pragma unroll 1
  for (int index = thread_index(); index < FILTER_GAP * row_words; index += thread_count()) {
#pragma unroll
    for (int part = 0; part <= parts; ++part) store_shared(filter_offset(geometry, part, 0, -FILTER_GAP, index), 0);
  }
  const Seat seat;
  if (!p.has_bias) bias = nullptr;
  const Finisher finisher = Finisher::of(geometry, bias, nullptr, tile.output.first[channel_axis]);

#pragma unroll 1
  for (int row = 0; row < rows; row += patch_rows) {
    ring.start_loading(end_of(row + patch_rows));
    wait_copies<1>();
    publish_shared();
    sync_block();
    Sums sums = {};
    multiply(sums, geometry, tile, ring, seat, top + row, end_of(row));
    const Box box = rows_of(tile.output, {row, patch_rows});
    if (sync_block_any(!keep(sums, p, box, seat, finisher))) repair(p, input, weight, bias, nullptr, {row, patch_rows});
    store_tile<column_axis, OUTPUT_GRAIN>(p.output, box, output);
  }
}

}  // namespace chanwise::depthwise
