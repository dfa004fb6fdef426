// dw[c,q,r,s] = sum over n,z,i,j of dy[n, c / F, z, i, j] * x[n, c / M, z + q, i + r, j + s], each axis with its
// stride, dilation and padding, and dbias[c] = the sum of dy[n,c,z,i,j]. F is FILTERS_PER_OUTPUT.
// Tiles:  block = one part of the sums of a section of its filters: DEPTH_TAPS by ROW_TAPS by COLUMN_TAPS.
//         thread = CHANNELS channels by COLUMNS columns, marching down bands of rows with the section's sums in
//         registers. Each row of x is loaded once, AHEAD steps before its use, and meets the latest rows of dy.
//         With ROWS, a piece has so many rows and is taken in one shot, like those of one_shot.cu.
// Limits: one row of a section and the columns under it must fit in registers. With stages there is one section.
#include "ops/depthwise/direct/shot.cuh"
#include "ops/depthwise/direct/totals.cuh"

namespace chanwise::depthwise::direct {

/// Adds the products of a row of x and a row of dy to a row of taps. Columns past the image's edge are left out rather
/// than taken as zeros, which would carry a NaN in x to taps that never meet it.
__device__ __forceinline__ void add_products(Totals& totals, int first_tap, const Window& window,
                                             const Values<COLUMNS>& gradients, const OutputColumns& columns) {
  unrolled<COLUMNS>([&](auto column) {
    if (RAGGED && column >= OUTPUT_GRAIN && !columns.has(column)) return;
#pragma unroll
    for (int i = 0; i < COLUMN_TAPS * CHANNELS; ++i) {
      // With regions, a tap's channels follow each other, and so share a comparison.
      const int tap = MASKED ? i / CHANNELS : i % COLUMN_TAPS;
      const int channel = MASKED ? i % CHANNELS : i / COLUMN_TAPS;
      const int input = window_column(column, tap);
      add_product(totals[channel][first_tap + tap], window.at[input * CHANNELS + channel],
                  gradients.at[column * CHANNELS + channel], window.labels[input], gradients.labels[column]);
    }
  });
}

__device__ __forceinline__ void add_to_bias(Totals& totals, const Values<COLUMNS>& gradients) {
#pragma unroll
  for (int i = 0; SUMS_BIAS && i < COLUMNS * CHANNELS; ++i) totals[i % CHANNELS][section_taps] += gradients.at[i];
}

/// A piece's rows of dy.
class GradientRows : public OutputRows<const Element, OUTPUT_PITCH> {
 public:
  __device__ GradientRows(const Element* gradient, Element* kept_gradient, const Strides& strides, const Piece& piece,
                          int channel, const ThreadStages& stages)
      : OutputRows(gradient, strides, piece, channel),
        kept_(kept_gradient, strides, piece, channel),
        loads_(stages.gradients) {}

  __device__ __forceinline__ void start(StagedRow<GradientLoads>& fetched, int row) const {
    fetch(fetched, loads_, row);
  }
  __device__ __forceinline__ void finish(const StagedRow<GradientLoads>& fetched, Values<COLUMNS>& values,
                                         int row) const {
    widen(fetched, values.at, loads_, row);
    if constexpr (NORM_GRADIENT) kept_.store(row, values.at);
  }

 private:
  OutputRows<Element, OUTPUT_PITCH> kept_;
  const GradientLoads& loads_;
};

template <int Rows, class LayerOf>
__device__ __forceinline__ void add_in_one_shot(Totals& totals, const Source& source, const LayerOf& layer_of,
                                                const GradientRows& gradient_rows) {
  StagedRow<GradientLoads> fetched[Rows];
  unrolled<Rows>([&](auto row) { gradient_rows.start(fetched[row], row); });
  Shot<Rows, DEPTH_TAPS> shot(source, layer_of);
  Values<COLUMNS> gradients[Rows];
  unrolled<Rows>([&](auto row) {
    gradient_rows.finish(fetched[row], gradients[row], row);
    add_to_bias(totals, gradients[row]);
  });
  shot.take([&](const Window& window, int row, int tap, int depth_tap) {
    if (!gradient_rows.has(row)) return;
    add_products(totals, (depth_tap * ROW_TAPS + tap) * COLUMN_TAPS, window, gradients[row],
                 gradient_rows.columns_in(0));
  });
}

template <class LayerOf>
__device__ __forceinline__ void add_by_marching(Totals& totals, const Source& source, const LayerOf& layer_of,
                                                const GradientRows& gradient_rows, const OutputLabels& labels,
                                                int rows) {
  Feed<AHEAD, DEPTH_TAPS> feed(source, 0, layer_of);
  StagedRow<GradientLoads> fetched[AHEAD];
  FetchedLabels fetched_labels[AHEAD];
  const auto fetch = [&](int turn, int row) {
    gradient_rows.start(fetched[turn], row);
    labels.fetch(fetched_labels[turn], row);
  };
  unrolled<AHEAD>([&](auto turn) { fetch(turn, turn); });

  Values<COLUMNS> gradients[lag + 1] = {};  // the latest rows, the oldest first
  const auto widen_newest = [&](int turn, int row) {
    gradient_rows.finish(fetched[turn], gradients[lag], row);
    fetched_labels[turn].widen_into(gradients[lag].labels);
  };
  widen_newest(0, 0);
  feed.begin(0);
  const int end_step = greater(rows, ceil_div(source.end_row, ROW_STRIDE));
  int step = 0;
#pragma unroll 1
  while (step < end_step) {
    unrolled<AHEAD>([&](auto turn) {
      fetch(turn, step + AHEAD);
      add_to_bias(totals, gradients[lag]);
      feed.take_step(turn, step, [&](const Window& window, auto row, auto depth_tap, bool exists) {
        if (!exists) return;
        unrolled<lag + 1>([&](auto slot) {
          constexpr int tap = row_pace.tap_between(decltype(slot)::value - lag, decltype(row)::value);
          if (tap < 0 || !gradient_rows.has(step - lag + slot)) return;
          add_products(totals, (depth_tap * ROW_TAPS + tap) * COLUMN_TAPS, window, gradients[slot],
                       gradient_rows.columns_in(step - lag + slot));
        });
      });
      unrolled<lag>([&](auto slot) { gradients[slot] = gradients[slot + 1]; });
      widen_newest((turn + 1) % AHEAD, step + 1);
      ++step;
    });
  }
}

extern "C" __global__ void __launch_bounds__(RESIDENT_THREADS, 1)
    direct_gradient(const __grid_constant__ GradientParameters p, const Element* input, const Element* gradient,
                    Element* weight, Element* bias, Sum* partial, const Label* input_labels, const Label* output_labels,
                    const Element* saved_output, const Element* mean_gradient, const Sum* before, const Sum* after,
                    const Sum* correction, Element* kept_gradient) {
  follow_earlier_kernels();
  const Division& division = p.division;
  int part = static_cast<int>(block_index());
  const Section section{.first_column = p.column_sections.take_from(part) * COLUMN_TAPS,
                        .first_row = p.row_sections.take_from(part) * ROW_TAPS,
                        .first_depth = p.depth_sections.take_from(part) * DEPTH_TAPS};
  const ThreadPosition position(division, part);
  Totals totals = {};
  if (position.is_taken(division)) {
    ThreadStages stages({saved_output, mean_gradient, before, after, correction}, gradient);
    stages.read(p.stages, position.channel());
    for_each_piece(p, position, part, [&](Piece piece) {
      piece.columns.first_input += section.first_column * COLUMN_DILATION * COLUMN_PHASES;
      piece.rows.first_input += section.first_row * ROW_PHASES;
      const Geometry& geometry = p.sums.geometry;
      const int channel = position.channel();
      stages.enter_image(p.stages, piece.image, channel);
      const Source source(geometry, division, piece, stages, input_labels);
      const auto layer_of = [&](int tap) {
        return source.layer(input, channel / MULTIPLIER, section.first_depth + tap);
      };
      const GradientRows gradient_rows(gradient, kept_gradient, geometry.output, piece, channel / FILTERS_PER_OUTPUT,
                                       stages);
      if constexpr (ROWS > 0) {
        add_in_one_shot<greater(ROWS, 1)>(totals, source, layer_of, gradient_rows);
      } else {
        add_by_marching(totals, source, layer_of, gradient_rows, {output_labels, geometry, piece}, piece.rows.outputs);
      }
    });
  }
  store_totals(totals, p, position, section, part, {weight, bias, partial});
}

}  // namespace chanwise::depthwise::direct
