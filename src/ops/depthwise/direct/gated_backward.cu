// backward.cu for a convolution whose two halves [a, b] become y = activation(a) * b. It reads x and dy, and convolves
// again to get the gradients of a and b, which costs less than to write those two and read them back.
// Tiles:  as in backward.cu, for the same channels of both halves. The rows of x that are open are those that the
//         convolution needs for a step's row of dy. They are wider than dx by the filter's reach on each side.
//         A step's loads start in the middle of the one before, and the L2 cache has been asked for them earlier.
// Limits: those of backward.cu, and stride 1. It takes no other stage.
#include "ops/depthwise/direct/backward.cuh"

namespace chanwise::depthwise::direct {

static_assert(GATED && ROW_SPREAD == 1 && COLUMN_SPREAD == 1);

// A row of x starts on a grain, so many columns before dx.
constexpr int reach = COLUMN_TAPS - 1;
constexpr int margin = round_up(reach, OUTPUT_GRAIN);
constexpr int wide_columns = margin + COLUMNS + reach;

using WideRow = Values<wide_columns>;
using FetchedWideRow = Fetched<Elements, OUTPUT_GRAIN, margin - reach, wide_columns>;

/// The rows of x in both halves that a piece needs. Row 0 is the first of dx.
class WideRows {
  using Columns = Presence<wide_columns, OUTPUT_GRAIN>;

 public:
  __device__ WideRows(const Element* input, const GradientParameters& p, const Piece& piece, int channel)
      : strides_(p.sums.geometry.output),
        division_(p.division),
        origin_(opaque(input + piece.offset_in<OUTPUT_PITCH>(strides_, channel) - i64{margin} * OUTPUT_PITCH)),
        first_row_(-piece.rows.first_output),
        end_row_(lesser(piece.rows.outputs + lag, division_.rows.output - piece.rows.first_output)),
        columns_(Columns::between(margin - piece.columns.first_output,
                                  margin - piece.columns.first_output + division_.columns.output)),
        ahead_(margin, margin + piece.columns.outputs, PREFETCH * strides_.spatial[1]) {}

  __device__ __forceinline__ void fetch(FetchedWideRow (&fetched)[halves], int row) const {
    const auto row_pitch = static_cast<int>(strides_.spatial[1]);
    const Columns columns = columns_.in_row(row >= first_row_ && row < end_row_);
    unrolled<halves>([&](auto half) {
      const Element* start =
          opaque(origin_ + i64{row} * row_pitch + summand_channel<halves>(division_, 0, half) * strides_.channel);
      fetched[half].fetch(columns, [&](int column) { return start + i64{column} * OUTPUT_PITCH; });
      ahead_.ask(start, row + PREFETCH >= first_row_ && row + PREFETCH < end_row_);
    });
  }

 private:
  const Strides& strides_;
  const Division& division_;
  const Element* origin_;
  int first_row_;
  int end_row_;
  Columns columns_;
  Prefetcher<COLUMNS, OUTPUT_PITCH> ahead_;
};

/// A thread's filters and biases.
struct Filters {
  const Sum* taps;
  Sum biases[halves][CHANNELS];
};

/// The gradients of both halves at the places of a window of dy. They are zero where that is absent.
__device__ __forceinline__ void through_gate(Window (&gradients)[halves], const Window& window,
                                             const Source::Columns& present, const WideRow (&inputs)[halves][open_rows],
                                             const Filters& filters) {
#pragma unroll
  for (int i = column_pace.first_input() * CHANNELS; i < window_columns * CHANNELS; ++i) {
    const int column = i / CHANNELS, channel = i % CHANNELS;
    Gate convolved{filters.biases[0][channel], filters.biases[1][channel]};
#pragma unroll
    for (int term = 0; term < halves * ROW_TAPS * COLUMN_TAPS; ++term) {
      const int half = term % halves, tap = term / halves % COLUMN_TAPS, slot = term / halves / COLUMN_TAPS;
      convolved.of[half] +=
          inputs[half][slot].at[(margin + column - column_pace.lead - tap) * CHANNELS + channel] *
          filters.taps[half * FILTER_LAYER + staged_place(row_pace.tap_between(slot - lag, 0), tap, channel)];
    }
    const Gate found = convolved.gradients(window.at[i]);
#pragma unroll
    for (int half = 0; half < halves; ++half) gradients[half].at[i] = present.has(column) ? found.of[half] : 0;
  }
}

__device__ __forceinline__ void take_piece(Totals (&totals)[halves], const GradientParameters& p, const Piece& piece,
                                           int channel, const Filters& filters, const Element* input,
                                           const Element* gradient, Element* grad_input) {
  const Geometry& geometry = p.sums.geometry;
  const ThreadStages none({}, nullptr);
  const Source source(geometry, p.division, piece, none);
  const WideRows input_rows(input, p, piece, channel);
  const OutputRows<Element, OUTPUT_PITCH> result_rows[] = {
      {grad_input, geometry.output, piece, channel},
      {grad_input, geometry.output, piece, summand_channel<halves>(p.division, channel, 1)}};
  const Source::Layer layer = source.layer(gradient, channel, 0);
  FetchedWideRow above[open_rows][halves], fetched[halves];
  FetchedWindow changes;
  const auto fetch = [&](int step) {
    input_rows.fetch(fetched, step);
    source.fetch(changes, layer, step);
  };
  unrolled<lag>([&](auto slot) { input_rows.fetch(above[slot], slot - lag); });
  fetch(0);

  Values<COLUMNS> sums[halves][open_rows] = {};
  WideRow inputs[halves][open_rows] = {};
  unrolled<halves * lag>(
      [&](auto i) { above[i / halves][i % halves].widen_into(inputs[i % halves][i / halves + 1].at); });
  const int first_own_step = piece.rows.first_output - piece.rows.first_input;
#pragma unroll 1
  for (int step = 0; step < piece.rows.outputs + lag; ++step) {
    const int top_row = step - lag;
    unrolled<halves>([&](auto half) {
      unrolled<lag>([&](auto slot) {
        sums[half][slot] = sums[half][slot + 1];
        inputs[half][slot] = inputs[half][slot + 1];
      });
      sums[half][lag] = {};
      fetched[half].widen_into(inputs[half][lag].at);
    });
    const bool exists = source.has(layer, step);
    Window gradients[halves] = {};
    if (exists) {
      Window window;
      source.widen(changes, window, layer, step);
      through_gate(gradients, window, source.columns().in_row(exists), inputs, filters);
    }
    // Any earlier, the assembler may start these loads before it has waited for the last ones, and then waits for both.
    fetch(step + 1);
    unrolled<halves>([&](auto half) {
      add_window(sums[half], gradients[half], 0, filters.taps + half * FILTER_LAYER);
      if (SUMS_BIAS && static_cast<u32>(step - first_own_step) < piece.rows.outputs)
        add_to_bias(totals[half], gradients[half]);
    });
    unrolled<open_rows>([&](auto slot) {
      const Source::Columns present = source.columns().in_row(exists && result_rows[0].has(top_row + slot));
      unrolled<halves>([&](auto half) {
        add_products(totals[half], row_pace.tap_between(slot - lag, 0), gradients[half], present,
                     inputs[half][slot].at + margin * CHANNELS);
      });
    });
    unrolled<halves>([&](auto half) { result_rows[half].store(top_row, sums[half][0].at); });
  }
}

extern "C" __global__ void __launch_bounds__(RESIDENT_THREADS, 1)
    direct_gated_backward(const __grid_constant__ GradientParameters p, const Element* input, const Element* weight,
                          const Element* gradient, Element* grad_input, Element* grad_weight, Element* grad_bias,
                          Sum* partial, const Element* bias) {
  follow_earlier_kernels();
  int part = static_cast<int>(block_index());
  const ThreadPosition position(p.division, part);
  stage_filters(p.sums.geometry, p.division, weight, position);
  Totals totals[halves] = {};
  if (position.is_taken(p.division)) {
    const Taps<filter_sums> taps(position, 0);
    Filters filters{.taps = taps.at};
    unrolled<halves * CHANNELS>([&](auto i) {
      const int channel = summand_channel<halves>(p.division, position.channel() + i % CHANNELS, i / CHANNELS);
      if (p.stages.has_gate_bias)
        filters.biases[i / CHANNELS][i % CHANNELS] = widen(load_global(bias + channel * p.stages.gate_bias_stride));
    });
    for_each_piece(p, position, part, [&](const Piece& piece) {
      take_piece(totals, p, piece, position.channel(), filters, input, gradient, grad_input);
    });
  }
  unrolled<halves>([&](auto half) {
    sync_block();  // the totals take the place of what was in shared memory
    store_totals(totals[half], p, position, {}, part, {grad_weight, grad_bias, partial}, half);
  });
}

}  // namespace chanwise::depthwise::direct
