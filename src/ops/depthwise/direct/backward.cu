// The gradients of the input, the weight and the bias from one reading of x and dy.
// Tiles:  the blocks of gradient.cu and the march of march.cu, in the input gradient's terms: the windows hold dy,
//         and x has the output's shape. Wherever a value of dy times a tap goes to an open row of dx, that value times
//         the same place of x goes to the tap's gradient.
// Limits: a plane or a signal, multiplier 1, dilation 1, less padding than taps and no more outputs than strides fit in
//         the input. The filter, its gradient and the open rows of x and dx must fit in registers.
#include "ops/depthwise/direct/backward.cuh"

namespace chanwise::depthwise::direct {

__device__ __forceinline__ void take_piece(Totals& totals, const GradientParameters& p, const Piece& piece, int channel,
                                           ThreadStages& stages, const Sum* taps, const Element* input,
                                           const Element* gradient, Element* grad_input) {
  const Geometry& geometry = p.sums.geometry;
  stages.enter_image(p.stages, piece.image, channel);
  const Source source(geometry, p.division, piece, stages);
  const OutputRows<const Element, OUTPUT_PITCH> input_rows(input, geometry.output, piece, channel);
  const OutputRows<Element, OUTPUT_PITCH> result_rows(grad_input, geometry.output, piece, channel);
  Feed<AHEAD, 1> feed(source, 0, [&](int /*layer*/) { return source.layer(gradient, channel, 0); });
  StagedRow<InputLoads> fetched[AHEAD][ROW_SPREAD];
  unrolled<AHEAD * ROW_SPREAD>(
      [&](auto row) { input_rows.fetch(fetched[row / ROW_SPREAD][row % ROW_SPREAD], stages.inputs, row); });

  Values<COLUMNS> sums[open_rows] = {};
  Values<COLUMNS> inputs[open_rows] = {};
  FetchedRow saved_inputs[open_rows] = {};  // as they were before the prologue
  const int first_own_step = piece.rows.first_output / ROW_SPREAD - piece.rows.first_input;
  const int own_steps = ceil_div(piece.rows.outputs, ROW_SPREAD);
  feed.begin(0);
  int step = 0;
#pragma unroll 1
  while (step < own_steps + lag) {
    unrolled<AHEAD>([&](auto turn) {
      const int top_row = (step - lag) * ROW_SPREAD;
      unrolled<lag * ROW_SPREAD>([&](auto slot) {
        sums[slot] = sums[slot + ROW_SPREAD];
        inputs[slot] = inputs[slot + ROW_SPREAD];
        saved_inputs[slot] = saved_inputs[slot + ROW_SPREAD];
      });
      unrolled<ROW_SPREAD>([&](auto row) {
        sums[lag * ROW_SPREAD + row] = {};
        saved_inputs[lag * ROW_SPREAD + row] = fetched[turn][row].values;
        input_rows.widen(fetched[turn][row], inputs[lag * ROW_SPREAD + row].at, stages.inputs, step * ROW_SPREAD + row);
        input_rows.fetch(fetched[turn][row], stages.inputs, (step + AHEAD) * ROW_SPREAD + row);
      });
      feed.take_step(turn, step, [&](const Window& window, int /*row*/, int /*layer*/, bool exists) {
        add_window(sums, window, 0, taps);
        if (SUMS_BIAS && static_cast<u32>(step - first_own_step) < own_steps) add_to_bias(totals, window);
        unrolled<open_rows>([&](auto slot) {
          constexpr int tap = row_pace.tap_between(decltype(slot)::value - lag * ROW_SPREAD, 0);
          if constexpr (tap >= 0) {
            add_products(totals, tap, window, source.columns().in_row(exists && input_rows.has(top_row + slot)),
                         inputs[slot].at);
          }
        });
      });
      unrolled<ROW_SPREAD>([&](auto slot) {
        const int row = top_row + slot;
        result_rows.store(row, sums[slot].at);
        if constexpr (SUMS) stages.add(row, result_rows.columns_in(row), sums[slot].at, saved_inputs[slot]);
      });
      ++step;
    });
  }
}

extern "C" __global__ void __launch_bounds__(RESIDENT_THREADS, 1)
    direct_backward(const __grid_constant__ GradientParameters p, const Element* input, const Element* weight,
                    const Element* gradient, Element* grad_input, Element* grad_weight, Element* grad_bias,
                    Sum* partial, const Element* saved_output, const Element* mean_gradient, const Sum* before,
                    const Sum* after, const Sum* correction, Sum* parts) {
  follow_earlier_kernels();
  int part = static_cast<int>(block_index());
  const ThreadPosition position(p.division, part);
  ThreadStages stages({saved_output, mean_gradient, before, after, correction}, gradient);
  if (position.is_taken(p.division)) stages.read(p.stages, position.channel());
  stage_filters(p.sums.geometry, p.division, weight, position);
  Totals totals = {};
  if (position.is_taken(p.division)) {
    const Taps<filter_sums> taps(position, 0);
    for_each_piece(p, position, part, [&](const Piece& piece) {
      take_piece(totals, p, piece, position.channel(), stages, taps.at, input, gradient, grad_input);
    });
  }
  sync_block();  // the totals take the filters' place
  store_totals(totals, p, position, {}, part, {grad_weight, grad_bias, partial});
  if constexpr (SUMS) store_sums(stages, 0, p.stages, p.division, position, part, parts);
}

}  // namespace chanwise::depthwise::direct
