// The weight gradient of any image, at any batch. For one row of the input it is a product for the tensor cores whose
// depth is the columns: the row, shifted by each tap s, times the gradient's rows that it meets through each tap r. So
// the product is the filter itself, and takes few registers, but the shifts cost instructions and padding is multiplied
// too.
//
// Tiles:  piece = a block of 8 columns of a strip of a slice. A *quad* of them, one to a lane, is the products' depth;
//         warp  = the filters of WARP_CHANNELS channels. The splits take the quads in turn.
// Limits: with a multiplier, a warp has one channel.
#include "ops/depthwise/banded/gradient/pipeline.cuh"

namespace chanwise::depthwise::gradient {

inline constexpr Shape shape{STEP_ROWS, PAIRS, WINDOW_BLOCKS, TAP_SLICES};
inline constexpr Reading reading{READ_PACKET, READ_OFFSET};
inline constexpr Pace column_pace{COLUMN_STRIDE, COLUMN_DILATION};
inline constexpr int parts = Split<Element>::parts;
inline constexpr int windows = TAP_SLICES * WINDOW_BLOCKS;

// The lanes that load together then take rows 4 apart, which an odd pitch keeps in different banks.
constexpr int interleaved(int row) { return row / 2 + row % 2 * 4; }

/// Which of a step's rows of the input this lane reads, and its first shift.
__device__ inline int own_row() {
  return STEP_ROWS == 8 ? interleaved(lane_index() / 4) : lane_index() / 4 / shape.lanes_across();
}
__device__ inline int own_shift() { return lane_index() / 4 % shape.lanes_across() * 2 * PAIRS; }

/// The input that a lane's shifts bring to a block of the gradient.
class Shifts {
 public:
  static constexpr int packets = reading.packets(column_pace, shape);

  /// `present` tells which of the packets lie in the tile.
  template <int Index = 0>
  __device__ __forceinline__ void load(int offset, bool wanted, const bool (&present)[packets]) {
    if constexpr (reading.needs(column_pace, shape, Index))
      packets_[Index] =
          load_shared<Packet<READ_PACKET>>(wanted && present[Index] ? offset + 2 * READ_PACKET * Index : 0);
    if constexpr (Index + 1 < packets) load<Index + 1>(offset, wanted, present);
  }

  /// The left factor for a pair of shifts and a half of the block.
  __device__ __forceinline__ void arrange(u32 (&matrices)[4], int pair, int half) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int first = reading.column(column_pace, 2 * pair + i % 2, 4 * half + i / 2 * 2);
      const int second = first + COLUMN_STRIDE;
      matrices[i] = pick_halves(word_of(first), first % 2, word_of(second), second % 2, pair + 2 * half);
    }
  }

 private:
  [[nodiscard]] __device__ u32 word_of(int column) const {
    return packets_[column / READ_PACKET].words[column % READ_PACKET / 2];
  }

  Packet<READ_PACKET> packets_[packets];
};

/// A lane's way down its piece. What lies outside the tile is read from the zeros at offset 0.
class Piece {
 public:
  __device__ Piece(const Parameters& p, const Tile& tile, int slot, int channel, int quad) : p_(p) {
    const Box &input = tile.input.box, &gradient = tile.gradient.box;
    int slice = 4 * quad + lane_index() % 4;
    const int column = p.gradient.counts.blocks.take_from(slice) * block_columns;
    const int row = p.strips.take_from(slice) * p.strip_rows;
    const bool exists = slice < input.size[slice_axis] && column < gradient.size[column_axis];

    const int shifted =
        column * COLUMN_STRIDE + own_shift() * COLUMN_DILATION + tile.distance[column_axis] - READ_OFFSET;
#pragma unroll
    for (int i = 0; i < Shifts::packets; ++i)
      present_[i] = is_below(shifted + i * READ_PACKET, input.size[column_axis]);
    rows_left_ = exists ? input.size[row_axis] - row - own_row() : 0;
    input_ = slot + tile_offset(p.input.layout, channel / MULTIPLIER, slice, row + own_row(), shifted);

    slice -= tile.distance[slice_axis];
    row_ = row + STEP_ROWS - 1 - interleaved(lane_index() / 4) - tile.distance[row_axis];
#pragma unroll
    for (int tap = 0; tap < TAP_SLICES; ++tap)
      rows_[tap] = exists && is_below(slice - tap, gradient.size[slice_axis]) ? gradient.size[row_axis] : 0;
    gradient_ = slot + tile_offset(p.gradient.layout, channel, slice, row_, column);
    const int whole_rows = lesser(lesser(rows_[0], rows_[TAP_SLICES - 1]), row_ + rows_left_);
    inner_rows_ = greater(whole_rows - 8 * (WINDOW_BLOCKS - 1), 0);
  }

  /// Whether all rows of this step lie in the tile.
  [[nodiscard]] __device__ bool is_inside() const { return is_below(row_ - 8 * (WINDOW_BLOCKS - 1), inner_rows_); }

  __device__ __forceinline__ void load(Shifts& shifts, bool inside, int channel, int part) const {
    const TileLayout& layout = p_.input.layout;
    shifts.load(input_ + channel * layout.pitch[channel_axis] + part * layout.part_pitch, inside || rows_left_ > 0,
                present_);
  }

  /// A window goes up from the step's last row, as the taps go down.
  [[nodiscard]] __device__ bool meets(int window) const {
    return is_below(row_ - window % WINDOW_BLOCKS * 8, rows_[window / WINDOW_BLOCKS]);
  }
  [[nodiscard]] __device__ __forceinline__ Block load(int window, bool inside, int channel, int part) const {
    const TileLayout& layout = p_.gradient.layout;
    const int distance = channel * layout.pitch[channel_axis] + part * layout.part_pitch -
                         window / WINDOW_BLOCKS * layout.pitch[slice_axis] -
                         window % WINDOW_BLOCKS * 8 * layout.pitch[row_axis];
    return load_shared<Block>(inside || meets(window) ? gradient_ + distance : 0);
  }

  __device__ void step(int rows) {
    rows_left_ -= rows;
    row_ += rows;
    input_ += rows * p_.input.layout.pitch[row_axis];
    gradient_ += rows * p_.gradient.layout.pitch[row_axis];
  }

 private:
  const Parameters& p_;
  int input_;
  int rows_left_;
  bool present_[Shifts::packets];
  int gradient_;
  int row_;
  int rows_[TAP_SLICES];
  int inner_rows_;
};

class ShiftedProducts {
 public:
  static constexpr bool calls_out = false;  // A call makes these steps 4 to 10% slower on an H200.

  __device__ ShiftedProducts(const Parameters& p, const Member& member) : p_(p), member_(member), turn_(member.split) {}

  __device__ __forceinline__ void start() { clear(sums_); }

  __device__ __forceinline__ void add(const Tile& tile, int slot, int& length) {
    const int quads = ceil_div(tile.input.box.size[slice_axis] * p_.strips.value * p_.gradient.counts.blocks.value, 4);
    const int steps = ceil_div(lesser(tile.input.box.size[row_axis], p_.strip_rows), STEP_ROWS);
#pragma unroll 1
    for (; turn_ < quads; turn_ += p_.splits.value) {
      length += 2 * terms * steps;
      Piece piece(p_, tile, slot, member_.channel(0), turn_);
#pragma unroll 1
      for (int step = 0; step < (shape.slides() ? lesser(steps, 8 / STEP_ROWS) : steps);
           ++step, piece.step(STEP_ROWS)) {
        if constexpr (shape.slides()) {
#pragma unroll
          for (int i = 0; i < WARP_CHANNELS * parts; ++i)
            slide(piece, (steps - step) * STEP_ROWS, i / parts, parts - 1 - i % parts);
        } else if (lanes_where(!piece.is_inside()) == 0) {
          take_step<true>(piece);
        } else {
          take_step<false>(piece);
        }
      }
    }
    turn_ -= quads;
  }

  /// Moves the sums to the totals. Each of a step's rows has a share of every tap, so they take turns.
  __device__ __forceinline__ void keep() {
    const int totals =
        member_.totals(p_, 0) + taps.total_offset(0, own_row() + lane_index() % 4 + 1 - STEP_ROWS, own_shift());
#pragma unroll 1
    for (int turn = 0; turn < STEP_ROWS; ++turn) {
      if (turn == own_row()) {
#pragma unroll
        for (int i = 0; i < WARP_CHANNELS * windows; ++i) {
          const int channel = i / windows, window = i % windows;
          add_to(totals + channel * taps.total_bytes() +
                     taps.total_offset(window / WINDOW_BLOCKS, window % WINDOW_BLOCKS * 8 + 1 - STEP_ROWS, 0),
                 sums_[channel][window]);
        }
      }
      sync_warp();
    }
  }

 private:
  using Sums = float[windows][PAIRS][4];

  template <bool Inside>
  __device__ __forceinline__ void take_step(const Piece& piece) {
#pragma unroll
    for (int channel = 0; channel < WARP_CHANNELS; ++channel) {
      Shifts shifts;
      Block blocks[windows];
      // Of a float's three terms, the one of both leading parts is in the middle, and shares a factor with each other.
#pragma unroll
      for (int term = 0; term < terms; ++term) {
        if (term < 2) piece.load(shifts, Inside, channel, terms > 1 && term == 0 ? 1 : 0);
#pragma unroll
        for (int window = 0; window < windows && term != 1; ++window)
          blocks[window] = piece.load(window, Inside, channel, term / 2);
        multiply(
            sums_[channel], shifts, [&](int window) -> const Block& { return blocks[window]; },
            [](int) { return true; });
      }
    }
  }

  // Takes steps that are 8 rows apart with one part of the gradient, so each loads just one block of its window. The
  // blocks stay in their registers, and the loop is unrolled until it has gone round them.
  __device__ __forceinline__ void slide(Piece piece, int rows, int channel, int part) {
    Block blocks[windows];
    bool is_met[windows];  // by any lane
    const auto load = [&](int window, int place) {
      blocks[place] = piece.load(window, false, channel, part);
      is_met[place] = lanes_where(piece.meets(window)) != 0;
    };
#pragma unroll
    for (int window = 1; window < windows; ++window) load(window, windows - window);
#pragma unroll 1
    while (true) {
#pragma unroll
      for (int first = 0; first < windows; ++first) {
        load(0, first);
        const auto place_of = [&](int window) { return (first + windows - window) % windows; };
        // A float's remainder meets only the other's leading part.
#pragma unroll
        for (int own = parts - 1 - part; own >= 0; --own) {
          Shifts shifts;
          piece.load(shifts, false, channel, own);
          multiply(
              sums_[channel], shifts, [&](int window) -> const Block& { return blocks[place_of(window)]; },
              [&](int window) { return is_met[place_of(window)]; });
        }
        rows -= 8;
        if (rows <= 0) return;
        piece.step(8);
      }
    }
  }

  // As a rule, a pair of shifts brings to a block's second half what the pair two further on brings to its first.
  template <class BlockOf, class IsMet>
  static __device__ __forceinline__ void multiply(Sums& sums, const Shifts& shifts, const BlockOf& block_of,
                                                  const IsMet& is_met) {
#pragma unroll
    for (int i = 0; i < 2 * (PAIRS + 2); ++i) {
      const int half = i % 2, pair = i / 2 - 2 * half;
      if (pair < 0 || pair >= PAIRS) continue;
      u32 matrices[4];
      shifts.arrange(matrices, pair, half);
#pragma unroll
      for (int window = 0; window < windows; ++window) {
        const u32* words = block_of(window).words + 2 * half;
        if (is_met(window)) multiply_16<Part>(sums[window][pair], matrices, words[0], words[1]);
      }
    }
  }

  static __device__ __forceinline__ void add_to(int offset, const float (&sums)[PAIRS][4]) {
#pragma unroll
    for (int i = 0; i < 2 * PAIRS; ++i) {
      const int pair = i / 2, row = i % 2;
      const int place = offset + 8 * pair + 4 * row * taps.total_pitch();
      const auto old = load_shared<Packet<4>>(place);
      store_shared(place, Packet<4>{{bits_of_float(float_of_bits(old.words[0]) + sums[pair][row]),
                                     bits_of_float(float_of_bits(old.words[1]) + sums[pair][2 + row])}});
    }
  }

  const Parameters& p_;
  const Member& member_;
  int turn_;  // which goes on from tile to tile
  Sums sums_[WARP_CHANNELS] = {};
};

extern "C" __global__ void __launch_bounds__(MOST_THREADS, 1)
    shifted_weight_gradient(const __grid_constant__ Parameters p, const Element* input, const Element* gradient,
                            Element* weight, Element* bias, float* partial, const Element* saved_output,
                            const float* before, const float* after, const float* correction, Element* kept_gradient) {
  follow_earlier_kernels();
  run_pipeline<ShiftedProducts>(p, {input, gradient, saved_output, before, after, correction, kept_gradient},
                                {weight, bias, partial});
}

}  // namespace chanwise::depthwise::gradient
