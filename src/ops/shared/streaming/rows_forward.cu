// The forward pass of a short one-dimensional filter whose steps are contiguous. filter.cuh has the formulas.
// Tiles:  block = a part of one channel; thread = DEPTH segments at a time, each one 16-byte run of outputs. A thread
//         loads its own halo, which its neighbour brings into the L1 cache, so threads exchange nothing.
// Limits: stride 1, at most 16 taps, padding shorter than the filter.
#include "ops/shared/streaming/row_window.cuh"

namespace chanwise::streaming {

struct Windows {
  Run at;
  TapWindow<Element, -PAD, history> input;
  TapWindow<Element, -PAD, history, INPUT_GATE> input_gate;
  RowWindow<TapMask, 0, run, MASKED> masks;
  RowWindow<Element, 0, run, FULL_BIAS> bias;
  RowWindow<Element, 0, run, RESIDUAL || LATE_RESIDUAL> residual;
  RowWindow<Element, 0, run, OUTPUT_GATE> output_gate;
};

extern "C" __global__ void __launch_bounds__(most_threads)
    stream_rows_forward(const __grid_constant__ Forward stream, const Element* input, const Weight* weight,
                        Element* output, const Weight* bias, const void* workspace, const Element* residual,
                        const Element* input_gate, const Element* output_gate) {
  follow_earlier_kernels();
  const WorkRange share = WorkRange::of(stream, 0);
  const Filter filter = Filter::load(stream.filters, weight, bias, share.group);
  const Rows inputs(input, stream.input, share.group);
  const Rows masks(masks_in(stream, workspace), stream.masks, 0);
  const Rows biases(reinterpret_cast<const Element*>(bias), stream.full_bias, share.group);
  const Rows residuals(residual, stream.residual, share.group);
  const Rows input_gates(input_gate, stream.input_gate, share.group);
  const Rows output_gates(output_gate, stream.output_gate, share.group);
  const Rows outputs(output, stream.output, share.group);

#pragma unroll 1
  for (int segment = share.first; segment < share.end; segment += DEPTH * share.stride) {
    Windows batch[DEPTH];
#pragma unroll
    for (int index = 0; index < DEPTH; ++index) {
      Windows& windows = batch[index];
      windows.at = Run::of(stream, segment + index * share.stride, outputs);
      windows.input.request(stream, inputs, windows.at);
      windows.input_gate.request(stream, input_gates, windows.at);
      windows.masks.request(masks, windows.at);
      windows.bias.request(biases, windows.at);
      windows.residual.request(residuals, windows.at);
      windows.output_gate.request(output_gates, windows.at);
    }
#pragma unroll
    for (int index = 0; index < DEPTH; ++index) {
      Windows& windows = batch[index];
      windows.input.settle();
      windows.input_gate.settle();
      windows.masks.settle();
      windows.bias.settle();
      windows.residual.settle();
      windows.output_gate.settle();
      float x[run + reach];
#pragma unroll
      for (int step = 0; step < run + reach; ++step) {
        x[step] = InputStage{}(windows.input.widened(step), windows.input_gate.widened(step));
      }
      float y[run];
#pragma unroll
      for (int step = 0; step < run; ++step) {
        const u32 mask = MASKED ? windows.masks[step] : all_taps;
        const float added = windows.residual.widened(step);
        const float result = filter.output(stream.scales, x + step, mask, windows.bias.widened(step), added);
        y[step] = gated_output(result, windows.output_gate.widened(step), added, windows.input.widened(reach + step));
      }
      if (segment + index * share.stride < share.end) store_run(outputs, windows.at, y);
    }
  }
}

}  // namespace chanwise::streaming
