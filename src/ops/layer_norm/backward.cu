// With n the normalized input and g = dy * weight, from one reading of x and dy:
//   dx = (g - mean(g) - n * mean(g * n)) / deviation,  dweight = sum of dy * n,  dbias = sum of dy
// The moments are worked out again, which costs less than the memory's time.
// Tiles:  block = every few tiles of pixels.cuh. A thread sums its channels' gradients over all of them, and the
// block's
//         sums are a part.
// Limits: unless WHOLE, several tiles need several parts.
//
// Constants: SUMS   whether the parameters' gradients are wanted
//            AHEAD  whether a thread copies its runs of the next tile to shared memory while it works on this one
#include "ops/layer_norm/pixels.cuh"
#include "ops/shared/partial_sums.cuh"

namespace chanwise::layer_norm {
namespace {

using ChannelSums = Sum[RUNS][run_columns];

/// Adds up the sums of the threads that share a channel, in a fixed order, and stores them or adds them to the part.
__device__ void store_sums(const Parameters& parameters, const GradientsOf<Parameter>& gradients, Index first,
                           const ChannelSums& sums, Index result, bool add) {
  constexpr int pitch = threads + 1;  // which spreads neighbouring channels over the banks
  sync_block();
#pragma unroll
  for (int i = 0; i < RUNS * run_columns; ++i) {
    store_shared((i * pitch + thread_index()) * sizeof(Sum), sums[i / run_columns][i % run_columns]);
  }
  sync_block();
  const FilterSums& layout = parameters.sums;
  const auto part = static_cast<int>(block_index());
#pragma unroll 1
  for (int column = thread_index(); column < round_columns && first + column < layout.filters; column += threads) {
    const int run = CROSSED ? column % RUNS : column / (ACROSS * run_columns);
    const int x = CROSSED ? column / RUNS : column / run_columns % ACROSS;
    const int top = (run * run_columns + column % run_columns) * pitch + (ROW_MAJOR ? x : x * DOWN);
    Sum total =
        add ? load_global(gradients.partial + (part * layout.filters + first + column) * layout.results + result) : 0;
#pragma unroll 16
    for (int y = 0; y < DOWN; ++y)
      total += load_shared<Sum>((top + (ROW_MAJOR ? y * ACROSS : (y + x) % DOWN)) * sizeof(Sum));
    store_part(layout, gradients, part, first + column, result, total);
  }
  sync_block();
}

struct Totals {
  ChannelSums of_weight = {};
  ChannelSums of_bias = {};

  __device__ void store(const Parameters& parameters, const GradientsOf<Parameter>& gradients, Index first,
                        bool add) const {
    const auto taps = static_cast<Index>(parameters.sums.taps);
    if (taps > 0) store_sums(parameters, gradients, first, of_weight, 0, add);
    if (taps < parameters.sums.results) store_sums(parameters, gradients, first, of_bias, taps, add);
  }
};

/// A thread's runs of one operand, on their way through places in shared memory that no other thread uses.
template <int Operand, class T, int Start>
struct Ahead {
  using Run = matrix::Run<Operand, T>;
  static constexpr bool crossed = CROSSED && Operand == output_slot;
  using Access = Choose<crossed, Vector<T, crossed ? RUNS : 1>, Run>;
  static constexpr int accesses = crossed ? WIDTH : RUNS;
  static constexpr int end = Start + accesses * threads * sizeof(Access);

  __device__ static int place(int access) { return Start + (access * threads + thread_index()) * sizeof(Access); }

  __device__ static void start(const Pixels& pixels, const T* data) {
    const auto pixel_step = static_cast<Index>(pixels.parameters.matrix.rows.strides[Operand][0]);
#pragma unroll
    for (int access = 0; access < accesses; ++access) {
      const int run = crossed ? 0 : access;
      const bool present = pixels.row.present && pixels.has(0, run);
      const Index offset =
          pixels.row.offset(Operand) + pixels.channel_offset<Operand>(0, run) + (crossed ? access * pixel_step : 0);
      if constexpr (AHEAD) copy_async<sizeof(Access)>(place(access), data + (present ? offset : 0), present);
    }
  }

  __device__ static void take(Run (&runs)[RUNS]) {
    Access loaded[accesses];
#pragma unroll
    for (int access = 0; access < accesses; ++access) loaded[access] = load_shared<Access>(place(access));
    if constexpr (crossed) {
      Vector<T, WIDTH> turned[RUNS];
      transpose(loaded, turned);
#pragma unroll
      for (int run = 0; run < RUNS; ++run) runs[run] = {{turned[run]}};
    } else {
#pragma unroll
      for (int run = 0; run < RUNS; ++run) runs[run] = loaded[run];
    }
  }
};
// The teams exchange their sums below these.
using InputAhead = Ahead<input_slot, Element, team_spans_warps ? 4 * run_rows * threads * sizeof(Sum) : 0>;
using GradientAhead = Ahead<output_slot, Output, InputAhead::end>;

}  // namespace

extern "C" __global__ __launch_bounds__(threads, RESIDENT_BLOCKS) void layer_norm_backward(
    const __grid_constant__ Parameters parameters, const Element* input, const Parameter* weight,
    const Parameter* /*bias*/, const Output* output_gradient, Element* input_gradient, Parameter* weight_gradient,
    Parameter* bias_gradient, Sum* partial) {
  follow_earlier_kernels();
  const GradientsOf<Parameter> gradients{weight_gradient, bias_gradient, partial};
  const auto fetch = [&](Index tile) {
    if (!AHEAD || tile >= parameters.tiles) return;
    const Pixels pixels(parameters, tile);
    InputAhead::start(pixels, input);
    GradientAhead::start(pixels, output_gradient);
    commit_copies();
  };
  fetch(static_cast<Index>(block_index()));
  Totals totals;
  for (auto tile = static_cast<Index>(block_index()); tile < parameters.tiles; tile += block_count()) {
    const Pixels pixels(parameters, tile);
    matrix::Run<input_slot, Element> x[RUNS];
    matrix::Run<output_slot, Output> dy[RUNS];
    [[maybe_unused]] const auto load = [&](Index first) {
      pixels.load(x, input, first);
      pixels.load(dy, output_gradient, first);
    };
    if constexpr (AHEAD) {
      wait_copies<0>();
      InputAhead::take(x);
      GradientAhead::take(dy);
      fetch(tile + block_count());
    } else if constexpr (WHOLE) {
      load(0);
    }
    Normalizer normalizer(pixels, x, input);

    Sum sums[4][run_rows] = {};
    pixels.for_rounds([&](Index first) {
      if constexpr (!WHOLE) load(first);
#pragma unroll
      for (int run = 0; run < RUNS; ++run) {
        const auto weights = pixels.parameter<weight_slot, WEIGHT>(weight, first, run);
#pragma unroll
        for (int i = 0; i < WIDTH; ++i) {
          const Sum distance = normalizer.distance(x[run][i], i, pixels.has(first, run));
          const Sum g = WEIGHT ? dy[run][i] * weights[column_in_run(i)] : dy[run][i];
          sums[0][row_in_run(i)] += distance;
          sums[1][row_in_run(i)] += distance * distance;
          sums[2][row_in_run(i)] += g;
          sums[3][row_in_run(i)] += g * distance;
        }
      }
    });
    pixels.average(sums);
    normalizer.finish(pixels, sums[0], sums[1]);

    pixels.for_rounds([&](Index first) {
      if constexpr (!WHOLE) load(first);
#pragma unroll
      for (int run = 0; run < RUNS; ++run) {
        const auto weights = pixels.parameter<weight_slot, WEIGHT>(weight, first, run);
        Sum dx[WIDTH];
#pragma unroll
        for (int i = 0; i < WIDTH; ++i) {
          const int row = row_in_run(i), column = column_in_run(i);
          const Sum n = normalizer(x[run][i], i, pixels.has(first, run));
          const Sum g = WEIGHT ? dy[run][i] * weights[column] : dy[run][i];
          const Sum mean_gn = sums[3][row] * normalizer.scales[row] + sums[2][row] * normalizer.shifts[row];
          dx[i] = (g - sums[2][row] - n * mean_gn) * normalizer.scales[row];
          totals.of_weight[run][column] += dy[run][i] * n;
          totals.of_bias[run][column] += dy[run][i];
        }
        pixels.store<input_gradient_slot>(input_gradient, first, run, dx);
      }
      if constexpr (SUMS && !WHOLE) {
        totals.store(parameters, gradients, first, tile >= block_count());
        totals = {};
      }
    });
  }
  if constexpr (SUMS && WHOLE) totals.store(parameters, gradients, 0, false);
}

}  // namespace chanwise::layer_norm
