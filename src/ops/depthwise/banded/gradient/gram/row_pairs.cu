// The Gram product of images that are 17 to 32 columns wide. A warpgroup multiplies two rows of the input with two of
// the gradient, which the tensor cores read as they lie in the tile.
//
// Tiles:  warp = a span of one of the input's two rows.
// Limits: an even number of rows, and one channel in a tile.
#include "device/warpgroup.cuh"
#include "ops/depthwise/banded/gradient/gram/pipeline.cuh"

namespace chanwise::depthwise::gradient::gram {

inline constexpr Reach lines = job.lines();
inline constexpr int terms = Split<Element>::terms;
inline constexpr int held_lines = lesser(job.held_lines(multiplier_registers(CHANNELS_LAST, MULTIPLIERS), terms), 8);
inline constexpr int input_pitch = 2 * INPUT_COLUMNS * block_bytes, gradient_pitch = 2 * OUTPUT_COLUMNS * block_bytes;

static_assert(CHANNELS == 1 && job.spans() == 2);

class PairProducts {
 public:
  /// Takes where the two planes start. A load waits behind the products that run, so it is a few lines ahead.
  template <int Set>
  static __device__ __forceinline__ void add(LineSums (&sums)[distances], const Parameters& p, int rank, int input,
                                             int gradient) {
    const int column = lesser(rank % 2 * span_columns + lane_index() % span_columns, INPUT_COLUMNS - 1);
    input += (rank / 2 * INPUT_COLUMNS + column) * block_bytes;
    Matrices right[] = {{gradient, terms == 1 ? p.gradient.half_pitch : 0, bank_bytes},
                        {gradient + p.gradient.half_pitch, gradient_pitch, bank_bytes},
                        {gradient, p.gradient.half_pitch, bank_bytes}};
    Factors left[held_lines];
#pragma unroll
    for (LineSums& line : sums) claim_sums(line);
#pragma unroll
    for (int line = 0; line < held_lines - 2; ++line) load<Set>(left[line], p, input, line);
#pragma unroll
    for (int line = 0; line < lines.input; ++line) {
      wait_products<1>();
      load<Set>(left[(line + held_lines - 2) % held_lines], p, input, line + held_lines - 2);
      begin_products();
#pragma unroll
      for (int term = terms - 1; term >= 0; --term) {
#pragma unroll
        for (int i = 0; i < distances; ++i) {
          if (const int distance = lines.first() + Set + i * ROW_SETS; has_term(line, distance, term))
            multiply_async<Part>(sums[i], left[line % held_lines][term], right[term] + -distance * gradient_pitch);
        }
        // With the pitch as a constant, the compiler keeps all lines' addresses in registers.
        right[term] = right[term] + p.line_pitch;
      }
      commit_products();
    }
    wait_products<0>();
#pragma unroll
    for (LineSums& line : sums) claim_sums(line);
  }

  /// After the last jobs, all multipliers gather the taps.
  static __device__ __forceinline__ void store(const Parameters& p, const Results& results, const Share& share) {
    if (!share.is_last) return;
    sync_warps(1, MULTIPLIERS);
    results.store_taps([](const auto& store) {
#pragma unroll 2
      for (u32 index = thread_index(); index < TAP_ROWS * TAP_COLUMNS; index += 32 * MULTIPLIERS) {
        const int row = index / TAP_COLUMNS, column = index % TAP_COLUMNS;
        store(row, column, tap_at(row - ROW_PAD, column - COLUMN_PAD));
      }
    });
    if (thread_index() == 0 && p.sums.results > p.sums.taps) {
      float total = 0;
#pragma unroll
      for (int rank = 0; rank < job.warps(); ++rank)
        total += load_shared<float>(totals_of(ROW_SETS - 1, rank) + job.bias_offset());
      results.store_bias(total);
    }
    sync_warps(1, MULTIPLIERS);
  }

 private:
  // Both parts of a float meet the other's leading one. Its own leading part meets the other's remainder, in one
  // product with that of the next line, or else alone, beside zeros.
  enum Term : int { whole, with_next, alone };
  using Factors = u32[terms][4];

  static constexpr bool has_term(int line, int distance, int term) {
    const auto meets = [&](int own) { return own < lines.input && is_below(own - distance, lines.output); };
    return distance <= lines.last() && meets(line) &&
           (term == whole || (term == with_next ? line % 2 == 0 && meets(line + 1) : !meets(line ^ 1)));
  }

  template <int Set>
  static __device__ __forceinline__ void load(Factors& factors, const Parameters& p, int input, int line) {
    const bool is_second = lane_index() >= span_columns;
    const int own = input + line * input_pitch;
    const int offsets[] = {own + (is_second ? p.input.half_pitch : 0), own + (is_second ? input_pitch : 0),
                           is_second ? own : 0};
#pragma unroll
    for (int term = 0; term < terms; ++term) {
      bool is_needed = false;
#pragma unroll
      for (int i = 0; i < distances; ++i)
        is_needed = is_needed || has_term(line, lines.first() + Set + i * ROW_SETS, term);
      if (is_needed) load_matrices<false>(factors[term], offsets[term]);
    }
  }

  // Each of the gradient's two rows meets one of the input's at these distances, in both its spans.
  static __device__ float tap_at(int down, int across) {
    const bool meets =
        is_below(down - rows.first(), rows.count()) && is_below(across - columns.first(), columns.count());
    float total = 0;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const u32 line = ((down + row) >> 1) - lines.first();
      const int offset =
          totals_of(line % ROW_SETS, (down + row) % 2 != 0 ? 2 : 0) +
          4 * (block_columns * diagonals * (2 * (line / ROW_SETS) + row) + across - job.first_total(row));
      total += total_if(meets && line < lines.count(), offset) +
               total_if(meets && line < lines.count(), offset + job.total_bytes());
    }
    return total;
  }
};

extern "C" __global__ void __launch_bounds__(32 * (MULTIPLIERS + loaders), 1)
    paired_gram_weight_gradient(const __grid_constant__ Parameters p, const Element* input, const Element* gradient,
                                Element* weight, Element* bias, float* partial) {
  follow_earlier_kernels();
  run_pipeline<PairProducts>(p, input, gradient, {weight, bias, partial});
}

}  // namespace chanwise::depthwise::gradient::gram
