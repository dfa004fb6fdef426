// The formula of march.cu, for filters that do not fit in registers.
// Tiles:  thread = a patch of ROWS by COLUMNS outputs of one channel. It loads each input row once, and for each of its
//         output rows reads the row of taps that joins the two from shared memory. Rows of padding are skipped.
// Limits: one row of taps and the columns under it must fit in registers, and a lane's filter in shared memory.
//         It takes no stages.
#include "ops/depthwise/direct/filtering.cuh"
#include "ops/depthwise/direct/sink.cuh"

namespace chanwise::depthwise::direct {

static_assert(CHANNELS == 1 && FILTER_COLUMN == 1);

/// Adds one input row, filtered with one row of taps, to one output row.
__device__ __forceinline__ void add_filtered(Values<COLUMNS>& sums, const Window& window,
                                             const Taps<COLUMN_TAPS>& taps) {
#pragma unroll
  for (int i = 0; i < COLUMN_TAPS * COLUMNS; ++i) {
    const int input = window_column(i % COLUMNS, i / COLUMNS);
    if (input >= 0)
      add_product(sums.at[i % COLUMNS], window.at[input], taps.at[i / COLUMNS], window.labels[input],
                  sums.labels[i % COLUMNS]);
  }
}

/// Calls `use(row, tap)` for each output row that an input row meets. A comparison of labels takes 13 cycles to reach
/// its product, so regions need all seven predicates in flight. The assembler would spend them on testing every row
/// ahead of time, were each test not to depend on the row before.
template <class Use>
__device__ __forceinline__ void for_rows_that_meet(int input_row, const Use& use) {
  u32 left = 0;
  unrolled<ROWS>([&](auto row) { left |= u32{row_pace.tap_between(row, input_row) >= 0} << row; });
  unrolled<ROWS>([&](auto row) {
    const int tap = row_pace.tap_between(row, input_row);
    if (MASKED ? (left >> row & 1) == 0 : tap < 0) return;
    use(row, tap);
    left &= left - 1;
  });
}

extern "C" __global__ void __launch_bounds__(most_threads, 1)
    direct_patch(const __grid_constant__ FilterParameters p, const Element* input, const Element* weight,
                 Result* output, const Bias* bias, const Element* residual, const float* weight_scales,
                 const Label* input_labels, const Label* output_labels) {
  follow_earlier_kernels();
  int block = static_cast<int>(block_index());
  const ThreadPosition position(p.division, block);
  stage_filters(p.geometry, p.division, weight, position);
  const Piece piece(p.division, block * p.division.workers + position.worker);
  if (!position.is_taken(p.division) || !piece.has_outputs(p.geometry)) return;
  ThreadStages none({}, nullptr);
  const Source source(p.geometry, p.division, piece, none, input_labels);
  const OutputLabels labels(output_labels, p.geometry, piece);
  const Sink sink(p, piece, position.channel(), output, bias, residual, weight_scales, none);

  Values<COLUMNS> sums[ROWS];
  unrolled<ROWS>([&](auto row) {
    sums[row] = sink.fresh();
    labels.load(sums[row], opaque(row));  // or the stores would share its test, and keep the predicate till then
  });
#pragma unroll 1
  for (int layer = 0; layer < layers; ++layer) {
    const Source::Layer origin = source.layer<SUMMANDS>(input, position.channel(), layer);
    if (!origin.exists) continue;
    FetchedWindow fetched;
    Window window;
    source.fetch(fetched, origin, source.first_row);
    source.widen(fetched, window, origin, source.first_row);
#pragma unroll 1
    for (int input_row = source.first_row; input_row < source.end_row; ++input_row) {
      source.fetch(fetched, origin, input_row + 1);
      for_rows_that_meet(input_row, [&](auto row, int tap) {
        add_filtered(sums[row], window, Taps<COLUMN_TAPS>(position, layer * FILTER_LAYER + tap * FILTER_ROW));
      });
      source.widen(fetched, window, origin, input_row + 1);
    }
  }
  unrolled<ROWS>([&](auto row) { sink.store(row, sums[row]); });
}

}  // namespace chanwise::depthwise::direct
