// The weight gradient of narrow images. For one filter row, input^T * gradient over 16 pieces is a product for the
// tensor cores, and tap s is the sum of one of its diagonals. A product takes a block of two input rows, and so serves
// a pair of filter rows. Blocks on the same diagonal of the band share their registers, and none is multiplied with
// padding.
//
// Tiles:  piece = a strip of an image's rows, as wide as the image;
//         warp  = every ROW_SETS-th pair of the rows of one channel's filter. The splits take the input's rows in turn.
// Limits: up to 8 blocks across, two axes, and along the columns a stride of at most 2 and no dilation.
#include "ops/depthwise/banded/gradient/pipeline.cuh"

namespace chanwise::depthwise::gradient {

inline constexpr Band band{INPUT_BLOCKS, GRADIENT_BLOCKS, COLUMN_STRIDE, FIRST_DIAGONAL, DIAGONALS, LEFT_OUT};
inline constexpr int pairs = TAP_ROWS / 2 / ROW_SETS;
/// Pairs that meet only padding are skipped so many at a time, as a test takes as long as a few products.
inline constexpr int tested_pairs = GRADIENT_BLOCKS > 2 ? 1 : 2;

static_assert(bank_bytes + greater(INPUT_BLOCKS, GRADIENT_BLOCKS) * block_bytes <= zero_bytes);

/// The row of a piece whose address a lane gives to matrix loads. Outside the box it points at zeros.
class Line {
 public:
  __device__ Line(const Parameters& p, const TileLayout& layout, const Box& box, int origin, int first_slice, int piece,
                  int row)
      : pitch_(layout.pitch[row_axis]) {
    const int slice = first_slice + (piece & ((1 << p.slice_bits) - 1));
    row_ = row + (piece >> p.slice_bits) * p.strip_rows;
    rows_ = slice < box.size[slice_axis] ? box.size[row_axis] : 0;
    offset_ = origin + tile_offset(layout, 0, slice, row_, 0);
  }

  /// The zeros are read from the bank that the row would have had, which keeps the lanes free of conflicts.
  [[nodiscard]] __device__ int offset(int rows_down) const {
    const int offset = offset_ + rows_down * pitch_;
    return is_below(row_ + rows_down, rows_) ? offset : offset & (bank_bytes - 1);
  }

  __device__ void advance(int rows) {
    row_ += rows;
    offset_ += rows * pitch_;
  }

 private:
  int pitch_;
  int row_;
  int rows_;
  int offset_;
};

class BandProducts {
 public:
  static constexpr bool calls_out = true;  // With the careful pass inlined, the sums spill.

  __device__ BandProducts(const Parameters& p, const Member& member)
      : p_(p), member_(member), first_group_(member.split), turn_(p.row_splits.take_from(first_group_)) {}

  __device__ __forceinline__ void start() { clear(sums_); }

  __device__ __forceinline__ void add(const Tile& tile, int slot, int& length) {
    const int steps = lesser(p_.strip_rows, tile.input.box.size[row_axis] + 1);
    const int above = 1 + tile.distance[row_axis] + 2 * member_.row_set;  // the gradient's row, of the step's number
    const int last_strip = (p_.strips.value - 1) * p_.strip_rows;
    const auto origin = [&](const TileLayout& layout, int channel, int part) {
      return slot + channel * layout.pitch[channel_axis] + gaps_before(layout, channel) + part * layout.part_pitch;
    };
#pragma unroll 1
    for (int index = first_group_; index / terms << p_.slice_bits < tile.input.box.size[slice_axis];
         index += p_.piece_splits, turn_ -= steps) {
      const int slice = index / terms << p_.slice_bits, term = index % terms;
      const int lane = lane_index(), channel = member_.channel(0);
      // A step takes a row of the input and the next, from the one before the first on.
      Line input(p_, p_.input.layout, tile.input.box,
                 origin(p_.input.layout, channel / MULTIPLIER, left_part<Element>(term)), slice,
                 lane % 8 + lane / 16 * 8, turn_ - 1 + lane / 8 % 2);
      Line gradient(p_, p_.gradient.layout, tile.gradient.box,
                    origin(p_.gradient.layout, channel, right_part<Element>(term)) + lane / 16 * block_bytes, slice,
                    lane % pieces, turn_ - above);
#pragma unroll 1
      for (; turn_ < steps; turn_ += p_.row_splits.value) {
        length += GRADIENT_BLOCKS;
        take_step(input, gradient, turn_ - above + last_strip, tile.gradient.box.size[row_axis] + last_strip);
        input.advance(p_.row_splits.value);
        gradient.advance(p_.row_splits.value);
      }
    }
  }

  /// Adds the diagonals to the totals.
  __device__ __forceinline__ void keep() {
    const int totals = member_.totals(p_, 0) + taps.total_offset(0, 2 * member_.row_set, 0);
#pragma unroll
    for (int pair = 0; pair < pairs; ++pair) {
      keep_row<0>(sums_[pair], totals + taps.total_offset(0, 2 * ROW_SETS * pair, 0));
      keep_row<1>(sums_[pair], totals + taps.total_offset(0, 2 * ROW_SETS * pair + 1, 0));
    }
  }

 private:
  using Diagonals = float[DIAGONALS][4];

  // The first pair meets the gradient if `row` is one of `rows`.
  __device__ __forceinline__ void take_step(const Line& input, const Line& gradient, int row, int rows) {
    constexpr int pitch = 2 * ROW_SETS;
    u32 inputs[INPUT_BLOCKS][4];
    const int offset = input.offset(0);
#pragma unroll
    for (int block = 0; block < INPUT_BLOCKS; ++block) load_matrices<true>(inputs[block], offset + block * block_bytes);
#pragma unroll
    for (int first = 0; first < pairs; first += tested_pairs) {
      const int last = lesser(first + tested_pairs, pairs) - 1;
      if (SKIPS && !is_below(row - pitch * first, rows + pitch * (last - first))) continue;
      if (SKIPS && first + 1 == pairs && 2 * member_.row_set + pitch * first >= p_.rows.group_taps) continue;
#pragma unroll
      for (int i = 0; i < tested_pairs; ++i) {
        if (first + i < pairs)
          multiply_row(sums_[lesser(first + i, last)], inputs, gradient.offset(-pitch * (first + i)));
      }
    }
  }

  static __device__ __forceinline__ void multiply_row(Diagonals& sums, const u32 (&inputs)[INPUT_BLOCKS][4],
                                                      int offset) {
#pragma unroll
    for (int block = 0; block + 1 < GRADIENT_BLOCKS; block += 2) {
      u32 words[4];
      load_matrices<true>(words, offset + block * block_bytes);
      multiply(sums, inputs, block, words[0], words[1]);
      multiply(sums, inputs, block + 1, words[2], words[3]);
    }
    if constexpr (GRADIENT_BLOCKS % 2 == 1) {
      u32 words[2];
      load_matrices<true>(words, offset + (GRADIENT_BLOCKS - 1) * block_bytes);
      multiply(sums, inputs, GRADIENT_BLOCKS - 1, words[0], words[1]);
    }
  }

  static __device__ __forceinline__ void multiply(Diagonals& sums, const u32 (&inputs)[INPUT_BLOCKS][4], int block,
                                                  u32 low, u32 high) {
#pragma unroll
    for (int diagonal = 0; diagonal < DIAGONALS; ++diagonal) {
      const int met = band.input_block(block, diagonal);
      if (met >= 0) multiply_16<Part>(sums[diagonal], inputs[greater(met, 0)], low, high);
    }
  }

  template <int Diagonal>
  static __device__ __forceinline__ float sum_on(const Diagonals& sums, int index) {
    if constexpr (is_below(Diagonal, DIAGONALS)) return sums[Diagonal][index];
    return 0;
  }

  // A lane holds one column of the input with two of the gradient, which on the filter's diagonal d are the taps
  // 8 * d + input column - stride * gradient column. Four lanes gather each tap, and keep one block of 8 taps each.
  template <int Half, int Index = 0>
  static __device__ __forceinline__ void keep_row(const Diagonals& sums, int totals, float kept = 0) {
    constexpr int diagonal = Index - LEFT_OUT;
    const int place = lane_index() / 4, own = lane_index() % 4;
    float sum = 0;
    if constexpr (diagonal + COLUMN_STRIDE >= 0 && diagonal < DIAGONALS) {
#pragma unroll
      for (int i = 2 * Half; i < 2 * Half + 2; ++i) {
        const int distance = COLUMN_STRIDE * (2 * own + i % 2);
        const float near = sum_on<diagonal>(sums, i), next = sum_on<diagonal + 1>(sums, i);
        const float far = sum_on<diagonal + COLUMN_STRIDE>(sums, i);
        const float term = distance <= place ? near : distance <= place + 8 ? next : far;
        sum += float_of_bits(read_lane(bits_of_float(term), (place + distance) % 8 * 4 + own));
      }
      sum += exchange_lanes(sum, 1);
      sum += exchange_lanes(sum, 2);
    }
    if (own == Index % 4) kept = sum;
    constexpr bool is_last = Index + 1 == TAP_COLUMNS / 8;
    if ((is_last || Index % 4 == 3) && own <= Index % 4) {
      const int total = totals + 4 * (8 * (Index / 4 * 4 + own) + place);
      store_shared(total, load_shared<float>(total) + kept);
    }
    if constexpr (!is_last) keep_row<Half, Index + 1>(sums, totals, kept);
  }

  const Parameters& p_;
  const Member& member_;
  int first_group_;  // of 16 pieces and a term
  int turn_;         // which goes on from tile to tile
  Diagonals sums_[pairs] = {};
};

extern "C" __global__ void __launch_bounds__(MOST_THREADS, 1)
    banded_weight_gradient(const __grid_constant__ Parameters p, const Element* input, const Element* gradient,
                           Element* weight, Element* bias, float* partial, const Element* saved_output,
                           const float* before, const float* after, const float* correction, Element* kept_gradient) {
  follow_earlier_kernels();
  run_pipeline<BandProducts>(p, {input, gradient, saved_output, before, after, correction, kept_gradient},
                             {weight, bias, partial});
}

}  // namespace chanwise::depthwise::gradient
