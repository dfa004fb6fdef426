// y[n,c,z,i,j] = epilogue(sum over m,q,r,s of x[n, c / M + m, z + q, i + r, j + s] * w[c + m, q, r, s]), each axis with
// its stride, spread, dilation and padding. That is the forward pass and the input gradient.
// Tiles:  thread = CHANNELS channels by COLUMNS columns, marching down a band of rows with the whole filter in
//         registers. Each input row is loaded once, AHEAD steps before its use, and added to every output row that is
//         open; each step completes the oldest of those. With regions, labels go along with the rows.
//         Stages act on a row as it is widened, and on the results as they are stored. With a gate, the two
//         halves are the summands, and each has open rows of its own.
// Limits: the filter and the open rows must fit in registers.
#include "ops/depthwise/direct/filtering.cuh"
#include "ops/depthwise/direct/sink.cuh"
#include "ops/depthwise/direct/workers.cuh"

namespace chanwise::depthwise::direct {

__device__ __forceinline__ void march(const Piece& piece, const Source& source, Feed<AHEAD, layers>& feed,
                                      int first_step, const Sum* taps, const OutputLabels& labels, const Sink& sink) {
  Addends addends[AHEAD][ROW_SPREAD];
  unrolled<AHEAD * ROW_SPREAD>(
      [&](auto i) { sink.fetch(addends[i / ROW_SPREAD][i % ROW_SPREAD], (first_step - lag) * ROW_SPREAD + i); });

  Values<COLUMNS> sums[halves][open_rows];
  unrolled<halves * open_rows>([&](auto i) { sums[i % halves][i / halves] = sink.fresh(i % halves); });
  FetchedLabels new_labels[AHEAD];
  unrolled<lag>([&](auto slot) { labels.load(sums[0][slot + 1], first_step - lag + slot); });
  unrolled<AHEAD>([&](auto turn) { labels.fetch(new_labels[turn], first_step + turn); });
  // Moving a row up costs nothing where the next instruction is its first multiply-add, which can write elsewhere.
  const auto move_up = [&](auto i) {
    constexpr int half = decltype(i)::value % halves, slot = decltype(i)::value / halves;
    if constexpr (slot + ROW_SPREAD < open_rows) {
      sums[half][slot] = sums[half][slot + ROW_SPREAD];
    } else {
      sums[half][slot] = sink.fresh(half);
    }
  };

  feed.begin(first_step);
  int step = first_step;
#pragma unroll 1
  while (step * ROW_STRIDE < source.end_row) {
    unrolled<AHEAD>([&](auto turn) {
      const int top_row = (step - lag) * ROW_SPREAD;
      unrolled<halves * open_rows>(move_up);
      new_labels[turn].widen_into(sums[0][lag].labels);
      labels.fetch(new_labels[turn], step + AHEAD);
      feed.take_step(turn, step, [&](const Window& window, int row, int layer, bool /*exists*/) {
        add_window(sums[GATED ? layer / DEPTH_TAPS : 0], window, row, taps + layer * FILTER_LAYER);
      });
      unrolled<ROW_SPREAD>([&](auto slot) {
        sink.store(top_row + slot, finished(sums, slot), addends[turn][slot]);
        sink.fetch(addends[turn][slot], top_row + AHEAD * ROW_SPREAD + slot);
      });
      ++step;
    });
  }

  // Below the image, the rows that are still open only pass out.
#pragma unroll 1
  for (int top_row = (step - lag) * ROW_SPREAD; top_row < piece.rows.outputs; top_row += ROW_SPREAD) {
    unrolled<halves * open_rows>(move_up);
    unrolled<ROW_SPREAD>([&](auto slot) { sink.store(top_row + slot, finished(sums, slot)); });
  }
}

extern "C" __global__ void __launch_bounds__(most_threads, 1)
    direct_march(const __grid_constant__ FilterParameters p, const Element* input, const Element* weight,
                 Result* output, const Bias* bias, const Element* residual, const float* weight_scales,
                 const Label* input_labels, const Label* output_labels, const Sum* before, const Sum* after,
                 const Element* saved_input, Sum* parts) {
  follow_earlier_kernels();
  int part = static_cast<int>(block_index());
  const ThreadPosition position(p.division, part);
  const Piece piece(p.division, part * p.division.workers + position.worker);
  const bool busy = position.is_taken(p.division) && piece.has_outputs(p.geometry);
  ThreadStages stages({.before = before, .after = after}, input);
  Source source(p.geometry, p.division, piece, stages, input_labels);
  if (!busy) source.end_row = 0;

  // Steps above the image add nothing, so only those that complete an output are taken.
  const int first_step = lesser(source.first_row / ROW_STRIDE, lag);
  Feed<AHEAD, layers> feed(source, first_step,
                           [&](int layer) { return source.layer<SUMMANDS>(input, position.channel(), layer); });
  if (busy) stages.read(p.stages, position.channel());
  stage_filters(p.geometry, p.division, weight, position);
  if (busy) {
    const Taps<filter_sums> taps(position, 0);
    const Sink sink(p, piece, position.channel(), output, bias, residual, weight_scales, stages, saved_input);
    march(piece, source, feed, first_step, taps.at, OutputLabels(output_labels, p.geometry, piece), sink);
  }
  if constexpr (SUMS) {
    store_sums(stages, busy ? piece.rows.outputs * piece.columns.outputs : 0, p.stages, p.division, position, part,
               parts);
  }
}

}  // namespace chanwise::depthwise::direct
