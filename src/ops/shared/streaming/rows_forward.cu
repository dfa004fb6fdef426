// The forward pass of a short one-dimensional filter whose steps are contiguous. filter.cuh has the formulas.
// Tiles:  block = a part of one channel; thread = DEPTH segments at a time, each one 16-byte run of outputs. A thread
//         loads its own halo, which its neighbour brings into the L1 cache, so threads exchange nothing.
// Limits: stride 1, dilation 1, at most 16 taps, padding shorter than the filter.
#include "ops/shared/streaming/row_window.cuh"

namespace chanwise::streaming {

struct Windows {
  Run at;
  RowWindow<Element, -PAD, run + history> input;
  RowWindow<TapMask, 0, run, MASKED> masks;
  RowWindow<Element, 0, run, FULL_BIAS> bias;
  RowWindow<Element, 0, run, RESIDUAL> residual;
};

extern "C" __global__ void __launch_bounds__(most_threads)
    stream_rows_forward(const __grid_constant__ Forward stream, const Element* input, const Weight* weight,
                        Element* output, const Weight* bias, const void* workspace, const Element* residual) {
  const WorkRange share = WorkRange::of(stream, 0);
  const Filter filter = Filter::load(stream.filters, weight, bias, share.group);
  const Rows inputs(input, stream.input, share.group);
  const Rows masks(masks_in(stream, workspace), stream.masks, 0);
  const Rows biases(reinterpret_cast<const Element*>(bias), stream.full_bias, share.group);
  const Rows residuals(residual, stream.residual, share.group);
  const Rows outputs(output, stream.output, share.group);

#pragma unroll 1
  for (int segment = share.first; segment < share.end; segment += DEPTH * share.stride) {
    Windows batch[DEPTH];
#pragma unroll
    for (int index = 0; index < DEPTH; ++index) {
      Windows& windows = batch[index];
      windows.at = Run::of(stream, share, segment + index * share.stride, outputs);
      windows.input.request(inputs, windows.at);
      windows.masks.request(masks, windows.at);
      windows.bias.request(biases, windows.at);
      windows.residual.request(residuals, windows.at);
    }
#pragma unroll
    for (int index = 0; index < DEPTH; ++index) {
      Windows& windows = batch[index];
      windows.input.settle();
      windows.masks.settle();
      windows.bias.settle();
      windows.residual.settle();
      float x[run + history];
      windows.input.widen_into(x);
      float y[run];
#pragma unroll
      for (int step = 0; step < run; ++step) {
        y[step] = filter.output(stream.scales, x + step, MASKED ? windows.masks[step] : all_taps,
                                windows.bias.widened(step), windows.residual.widened(step));
      }
      if (segment + index * share.stride < share.end) store_run(outputs, windows.at, y);
    }
  }
}

}  // namespace chanwise::streaming
