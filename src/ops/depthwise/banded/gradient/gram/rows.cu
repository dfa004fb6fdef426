// The Gram product of images that are up to 16 columns wide. A warp multiplies a row of the input with one of the
// gradient.
#include "ops/depthwise/banded/gradient/gram/pipeline.cuh"

namespace chanwise::depthwise::gradient::gram {

static_assert(job.spans() == 1 && blocks <= 2);

/// A float's leading part is loaded twice, as it meets both parts of the input.
struct GradientRow {
  u32 words[4];
  u32 remainders[2];

  __device__ __forceinline__ void load(const Parameters& p, int offset) {
    const int lane = lane_index(), half = parts == 1 ? lane / 8 % 2 * p.gradient.half_pitch : 0;
    load_matrices<false>(words, offset + half + lesser(lane % 8 + lane / 16 * 8, OUTPUT_COLUMNS - 1) * block_bytes);
    if constexpr (parts > 1)
      load_matrices<false>(remainders,
                           offset + p.gradient.half_pitch + lesser(lane % 16, OUTPUT_COLUMNS - 1) * block_bytes);
  }
};

class RowProducts {
 public:
  /// Takes where the two planes start.
  template <int Set>
  static __device__ __forceinline__ void add(LineSums (&sums)[distances], const Parameters& p, int /*rank*/, int input,
                                             int gradient) {
    input += lane_index() / 16 * p.input.half_pitch + lesser(lane_index() % 16, INPUT_COLUMNS - 1) * block_bytes;
    add_rows<rows.first() + Set>(sums, p, input, gradient);
  }

  /// A job has its share of the taps that meet nothing, too.
  static __device__ __forceinline__ void store(const Parameters& /*p*/, const Results& results, const Share& share) {
    constexpr int rows_before = ROW_PAD + rows.first();
    const int first_row = (rows_before + share.set) % ROW_SETS;
    results.store_taps([&](const auto& store) {
#pragma unroll 4
      for (int first = 0; first < ceil_div(TAP_ROWS, ROW_SETS) * TAP_COLUMNS; first += 32) {
        const u32 index = first + lane_index();
        const int row = first_row + index / TAP_COLUMNS * ROW_SETS, column = index % TAP_COLUMNS;
        const u32 line = row - rows_before;
        const int across = column - COLUMN_PAD;
        const float total =
            total_if(line < rows.count() && is_below(across - columns.first(), columns.count()),
                     share.totals + 4 * (line / ROW_SETS * diagonals * block_columns + across - job.first_total(0)));
        if (row < TAP_ROWS) store(row, column, total);
      }
    });
    if (share.sums_bias && lane_index() == 0) results.store_bias(load_shared<float>(share.totals + job.bias_offset()));
  }

 private:
  // The gradient's rows from `First` on that are ROW_SETS apart meet the same rows of the input.
  template <int Distance, int First = 0>
  static __device__ __forceinline__ void add_rows(LineSums (&sums)[distances], const Parameters& p, int input,
                                                  int gradient) {
    constexpr int count = ceil_div(OUTPUT_ROWS - First, ROW_SETS);
    constexpr int taps = ceil_div(rows.last() + 1 - Distance, ROW_SETS), first_row = First + Distance;
    constexpr int begin = greater(ceil_div(-first_row, ROW_SETS), 0);
    constexpr int end = lesser(ceil_div(INPUT_ROWS - first_row, ROW_SETS), count + taps - 1);
    u32 inputs[2][4];
    GradientRow gradients[count];
    // A step takes a row of the input. It first loads the rows that the next is the first to need.
#pragma unroll
    for (int next = begin; next <= end; ++next) {
      if (next < end)
        load_matrices<false>(inputs[next % 2], input + (first_row + next * ROW_SETS) * INPUT_COLUMNS * block_bytes);
#pragma unroll
      for (int i = 0; i < count; ++i) {
        if (next < end && is_below(next - i, next == begin ? taps : 1))
          gradients[i].load(p, gradient + (First + i * ROW_SETS) * OUTPUT_COLUMNS * block_bytes);
      }
#pragma unroll
      for (int i = 0; i < count; ++i) {
        if (const int tap = next - 1 - i; next > begin && is_below(tap, taps))
          multiply(sums[tap], inputs[(next + 1) % 2], gradients[i]);
      }
    }
    if constexpr (First + 1 < lesser(ROW_SETS, OUTPUT_ROWS)) add_rows<Distance, First + 1>(sums, p, input, gradient);
  }

  // A float's leading part meets the other's remainder, and then both its parts meet the other's leading one.
  static __device__ __forceinline__ void multiply(LineSums& sums, const u32 (&input)[4], const GradientRow& gradient) {
#pragma unroll
    for (int block = 0; parts > 1 && block < blocks; ++block)
      multiply_8<Part>(sums[block], input[0], input[1], gradient.remainders[block]);
#pragma unroll
    for (int block = 0; block < blocks; ++block)
      multiply_16<Part>(sums[block], input, gradient.words[2 * block], gradient.words[2 * block + 1]);
  }
};

extern "C" __global__ void __launch_bounds__(32 * (MULTIPLIERS + loaders), 1)
    gram_weight_gradient(const __grid_constant__ Parameters p, const Element* input, const Element* gradient,
                         Element* weight, Element* bias, float* partial) {
  follow_earlier_kernels();
  run_pipeline<RowProducts>(p, input, gradient, {weight, bias, partial});
}

}  // namespace chanwise::depthwise::gradient::gram
