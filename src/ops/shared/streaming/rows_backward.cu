// The gradients of the weight, the bias and, with WRITES_STEPS, the input of a short one-dimensional filter whose steps
// are contiguous, from one reading of x and dy. filter.cuh has the formulas.
// Tiles:  as in rows_forward.cu. The input's gradient needs g beyond the run, which the thread computes for itself.
// Limits: stride 1, dilation 1, at most 16 taps, padding shorter than the filter.
#include "ops/shared/streaming/row_window.cuh"

namespace chanwise::streaming {

inline constexpr int g_steps = run + (WRITES_STEPS ? history : 0);
inline constexpr int x_steps = (has_activation ? g_steps : run) + history;

struct Windows {
  Run at;
  RowWindow<Element, -history, x_steps> input;
  RowWindow<Element, -lag, g_steps> grad_output;
  RowWindow<TapMask, -lag, g_steps, MASKED> masks;
};

// Computes g for the windows' run, and adds the run's share to the filter's gradient.
__device__ inline void take_run(const Backward& stream, const Filter& filter, const Windows& windows,
                                const u32 (&masks)[g_steps], float (&g)[g_steps], FilterGradient& gradient) {
  float x[g_steps + history] = {};
#pragma unroll
  for (int step = 0; step < x_steps; ++step) x[step] = windows.input.widened(step);
#pragma unroll
  for (int step = 0; step < g_steps; ++step) {
    g[step] = filter.gradient(windows.grad_output.widened(step), x + step, masks[step]);
  }

  const int start = windows.at.start;
  const bool inner = start >= greater(history, stream.first_output + lag) && start + run <= stream.input.steps &&
                     start + g_steps <= stream.output.steps + lag;
  if (inner && !MASKED) {
#pragma unroll
    for (int step = 0; step < run; ++step) gradient.add_taps(g[step], x + step, all_taps);
  } else {
    const u32 outputs = steps_between(start - lag, stream.first_output, stream.output.steps);
    const u32 inputs = steps_between(start - history, 0, stream.input.steps);
#pragma unroll
    for (int step = 0; step < g_steps; ++step) {
      const u32 mask = has_bit(outputs, step) ? masks[step] : 0;
      if (mask == 0) g[step] = 0;
      if (step < run) gradient.add_taps(g[step], x + step, mask & inputs >> step);
    }
  }
#pragma unroll
  for (int step = 0; step < run; ++step) gradient.add_bias(g[step]);
}

extern "C" __global__ void __launch_bounds__(most_threads)
    stream_rows_backward(const __grid_constant__ Backward stream, const Element* input, const Weight* weight,
                         const Element* grad_output, const Weight* bias, Element* grad_input, Weight* grad_weight,
                         Weight* grad_bias, float* workspace) {
  const WorkRange share = WorkRange::of(stream, 0);
  const Filter filter = WRITES_STEPS ? Filter::load(stream.filters, weight, bias, share.group) : Filter{};
  FilterGradient gradient[1];
  const Rows inputs(input, stream.input, share.group);
  const Rows grad_outputs(grad_output, stream.output, share.group);
  const Rows mask_rows(masks_in(stream, workspace), stream.masks, 0);
  const Rows grad_inputs(grad_input, stream.grad_input, share.group);

#pragma unroll 1
  for (int segment = share.first; segment < share.end; segment += DEPTH * share.stride) {
    Windows batch[DEPTH];
#pragma unroll
    for (int index = 0; index < DEPTH; ++index) {
      Windows& windows = batch[index];
      windows.at = Run::of(stream, share, segment + index * share.stride, grad_inputs);
      windows.input.request(inputs, windows.at);
      windows.grad_output.request(grad_outputs, windows.at);
      windows.masks.request(mask_rows, windows.at);
    }
#pragma unroll
    for (int index = 0; index < DEPTH; ++index) {
      if (segment + index * share.stride >= share.end) break;
      Windows& windows = batch[index];
      windows.input.settle();
      windows.grad_output.settle();
      windows.masks.settle();
      u32 masks[g_steps];
#pragma unroll
      for (int step = 0; step < g_steps; ++step) masks[step] = MASKED ? windows.masks[step] : all_taps;
      float g[g_steps];
      take_run(stream, filter, windows, masks, g, gradient[0]);
      if constexpr (WRITES_STEPS) {
        float dx[run];
#pragma unroll
        for (int step = 0; step < run; ++step) dx[step] = filter.input_gradient(g + step, masks + step);
        store_run(grad_inputs, windows.at, dx);
      }
    }
  }
  store_gradients(stream, share, 0, gradient, {grad_weight, grad_bias, workspace});
}

}  // namespace chanwise::streaming
