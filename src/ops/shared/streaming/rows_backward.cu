// The gradients of the weight, the bias and, with WRITES_STEPS, the input of a short one-dimensional filter whose steps
// are contiguous, from one reading of x and dy. filter.cuh has the formulas.
// Tiles:  as in rows_forward.cu. The input's gradient needs g beyond the run. A thread computes that for itself or,
//         with LENDERS, takes it from the next lanes. So many lanes at the end of a warp then have runs of the next
//         warp, and keep no results.
// Limits: stride 1, at most 16 taps, padding shorter than the filter.
#include "device/pipeline.cuh"
#include "ops/shared/streaming/row_window.cuh"

namespace chanwise::streaming {

// In dilations, how far a thread's own g and x go on after the run's first steps.
inline constexpr int g_further = WRITES_STEPS && LENDERS == 0 ? history : 0;
inline constexpr int x_further = (has_activation ? g_further : 0) + history;
inline constexpr int own_g_steps = run + g_further * SPACING;
inline constexpr int g_steps = WRITES_STEPS ? run + reach : run;
inline constexpr int x_steps = run + x_further * SPACING;
static_assert(LENDERS == 0 || (LENDERS * run >= reach && !MASKED && !DILATED));

struct Windows {
  Run at;
  bool exists;  // or it repeats the last run, for a lane that has to take part
  TapWindow<Element, -history, x_further> input;
  TapWindow<Element, -history, x_further, INPUT_GATE> input_gate;
  TapWindow<Element, -lag, g_further> grad_output;
  TapWindow<Element, -lag, g_further, OUTPUT_GATE> output_gate;
  TapWindow<TapMask, -lag, g_further, MASKED> masks;
};

/// Near an end of its row: which of a run's outputs count, and which of their taps meet the input.
class Edge {
 public:
  __device__ Edge(const Backward& stream, int start)
      : stream_(stream),
        start_(start),
        outputs_(steps_between(start - lag, stream.first_output, stream.output.steps)),
        inputs_(steps_between(start - history, 0, stream.input.steps)) {}

  [[nodiscard]] __device__ bool has_output(int index) const {
    if constexpr (SPACING == 1) return has_bit(outputs_, index);
    const int step = start_ + distance_of(stream_, index);
    return step >= stream_.first_output && step < stream_.output.steps;
  }

  [[nodiscard]] __device__ u32 taps_inside(int index) const {
    if constexpr (SPACING == 1) return inputs_ >> index;
    u32 taps = 0;
#pragma unroll
    for (int tap = 0; tap < TAPS; ++tap)
      taps |= start_ + index >= (history - tap) * dilation_of(stream_) ? 1U << tap : 0;
    return taps;
  }

 private:
  const Backward& stream_;
  int start_;
  u32 outputs_;
  u32 inputs_;
};

// Computes g for the windows' run, and adds the run's share to the filter's gradient.
__device__ inline void take_run(const Backward& stream, const Filter& filter, const Windows& windows, const float* x,
                                const u32 (&masks)[g_steps], float (&g)[g_steps], FilterGradient& gradient) {
#pragma unroll
  for (int step = 0; step < own_g_steps; ++step) {
    const float dy =
        OutputStage{}.result_gradient(windows.grad_output.widened(step), windows.output_gate.widened(step));
    g[step] = filter.gradient(dy, x + step, masks[step]);
  }

  const int start = windows.at.start;
  const int dilation = dilation_of(stream);
  const bool inner = start >= greater(history * dilation, stream.first_output + lag) &&
                     start + run <= stream.input.steps &&
                     start + run + g_further * dilation <= stream.output.steps + lag;
  if (inner && windows.exists && !MASKED) {
#pragma unroll
    for (int step = 0; step < run; ++step) gradient.add_taps(g[step], x + step, all_taps);
  } else {
    const Edge edge(stream, start);
#pragma unroll
    for (int step = 0; step < own_g_steps; ++step) {
      const u32 mask = windows.exists && edge.has_output(step) ? masks[step] : 0;
      if (mask == 0) g[step] = 0;
      if (step < run) gradient.add_taps(g[step], x + step, mask & edge.taps_inside(step));
    }
  }
#pragma unroll
  for (int step = 0; step < run; ++step) gradient.add_bias(g[step]);
}

// Completes g from the lanes that have the next runs. After an image's last run there are no outputs.
__device__ inline void borrow(int image, float (&g)[g_steps]) {
#pragma unroll
  for (int first = run; first < g_steps; first += run) {
    const int lender = (thread_index() + first / run) % 32;
    const bool goes_on = read_lane(image, lender) == static_cast<u32>(image);
#pragma unroll
    for (int step = first; step < lesser(first + run, g_steps); ++step) {
      const float lent = float_of_bits(read_lane(bits_of_float(g[step - first]), lender));
      g[step] = goes_on ? lent : 0;
    }
  }
}

extern "C" __global__ void __launch_bounds__(most_threads)
    stream_rows_backward(const __grid_constant__ Backward stream, const Element* input, const Weight* weight,
                         const Element* grad_output, const Weight* bias, Element* grad_input, Weight* grad_weight,
                         Weight* grad_bias, float* workspace, const Element* input_gate, const Element* output_gate,
                         Element* grad_input_gate, Element* grad_output_gate) {
  follow_earlier_kernels();
  const WorkRange share = WorkRange::of(stream, 0).overlapped_by(LENDERS);
  const int lane = LENDERS > 0 ? thread_index() % 32 : 0;  // lanes that exchange g stay together
  const bool lends = lane >= 32 - LENDERS;
  const Filter filter = WRITES_STEPS ? Filter::load(stream.filters, weight, bias, share.group) : Filter{};
  FilterGradient gradient[1];
  const Rows inputs(input, stream.input, share.group);
  const Rows grad_outputs(grad_output, stream.output, share.group);
  const Rows mask_rows(masks_in(stream, workspace), stream.masks, 0);
  const Rows grad_inputs(grad_input, stream.grad_input, share.group);
  const Rows input_gates(input_gate, stream.input_gate, share.group);
  const Rows output_gates(output_gate, stream.output_gate, share.group);
  const Rows grad_input_gates(grad_input_gate, stream.grad_input_gate, share.group);
  const Rows grad_output_gates(grad_output_gate, stream.grad_output_gate, share.group);

#pragma unroll 1
  for (int segment = share.first; segment - lane < share.end; segment += DEPTH * share.stride) {
    Windows batch[DEPTH];
#pragma unroll
    for (int index = 0; index < DEPTH; ++index) {
      Windows& windows = batch[index];
      windows.at = Run::of(stream, segment + index * share.stride, grad_inputs);
      windows.exists = LENDERS == 0 || segment + index * share.stride < stream.segments;
      windows.input.request(stream, inputs, windows.at);
      windows.grad_output.request(stream, grad_outputs, windows.at);
      windows.input_gate.request(stream, input_gates, windows.at);
      windows.output_gate.request(stream, output_gates, windows.at);
      windows.masks.request(stream, mask_rows, windows.at);
    }
#pragma unroll
    for (int index = 0; index < DEPTH; ++index) {
      if (segment - lane + index * share.stride >= share.end) break;
      Windows& windows = batch[index];
      windows.input.settle();
      windows.grad_output.settle();
      windows.input_gate.settle();
      windows.output_gate.settle();
      windows.masks.settle();
      u32 masks[g_steps];
#pragma unroll
      for (int step = 0; step < g_steps; ++step) masks[step] = MASKED ? windows.masks[step] : all_taps;
      float x[g_steps + reach] = {};
#pragma unroll
      for (int step = 0; step < x_steps; ++step) {
        x[step] = InputStage{}(windows.input.widened(step), windows.input_gate.widened(step));
      }
      float g[g_steps];
      take_run(stream, filter, windows, x, masks, g, gradient[0]);
      if constexpr (LENDERS > 0) borrow(windows.at.image, g);
      if (WRITES_STEPS && windows.exists && !lends) {
        float dx[run], input_gate_gradient[run], output_gate_gradient[run];
#pragma unroll
        for (int step = 0; step < run; ++step) {
          const float change = filter.input_gradient(g + step, masks + step);
          const float ungated = windows.input.widened(reach + step);
          const float dy = windows.grad_output.widened(step);
          dx[step] = gated_gradient(change, ungated, windows.input_gate.widened(reach + step), dy);
          input_gate_gradient[step] = InputStage{}.gate_gradient(change, ungated);
          output_gate_gradient[step] = filter.gate_gradient(dy, x + step, masks[step]);
        }
        store_run(grad_inputs, windows.at, dx);
        if (INPUT_GATE) store_run<false>(grad_input_gates, windows.at, input_gate_gradient);
        if (OUTPUT_GATE) store_run<false>(grad_output_gates, windows.at, output_gate_gradient);
      }
    }
  }
  if (lends) gradient[0] = {};
  store_gradients(stream, share, 0, gradient, {grad_weight, grad_bias, workspace});
}

}  // namespace chanwise::streaming
