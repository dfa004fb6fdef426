// The gradients of the weight, the bias and, with WRITES_STEPS, the input of a short one-dimensional filter, from one
// reading of x and dy. Best with channels last. filter.cuh has the formulas.
// Tiles:  as in columns_forward.cu. The input's gradient trails by `history` steps, so a thread walks that much
//         further.
// Limits: stride 1, at most 16 taps, padding shorter than the filter. Any strides, if CHANNELS is 1.
#include "ops/shared/streaming/column.cuh"

namespace chanwise::streaming {

inline constexpr int overrun = WRITES_STEPS ? history : 0;

// Without a least number of blocks, the assembler spills to stay within 128 registers.
extern "C" __global__ void __launch_bounds__(most_threads, 1)
    stream_columns_backward(const __grid_constant__ Backward stream, const Element* input, const Weight* weight,
                            const Element* grad_output, const Weight* bias, Element* grad_input, Weight* grad_weight,
                            Weight* grad_bias, float* workspace, const Element* input_gate, const Element* output_gate,
                            Element* grad_input_gate, Element* grad_output_gate) {
  follow_earlier_kernels();
  const WorkRange share = WorkRange::of(stream, stream.lane_bits);
  const int channel = first_channel(stream, share);
  const bool idle = channel >= stream.channels;
  Filter filters[CHANNELS] = {};
  FilterGradient gradients[CHANNELS];
#pragma unroll
  for (int index = 0; index < CHANNELS; ++index) {
    if (WRITES_STEPS) filters[index] = Filter::load(stream.filters, weight, bias, idle ? 0 : channel + index);
  }

#pragma unroll 1
  for (int segment = idle ? share.end : share.first; segment < share.end; segment += share.stride) {
    int image = segment;
    const int begin = stream.segments_per_image.take_from(image) * stream.segment_steps;
    const Phase phase = Phase::of(stream, image);
    const int end = lesser(begin + stream.segment_steps, phase.steps_of(stream.output) + lag);
    InputWindow window(stream, input, input_gate, phase, channel, begin - history);
    Cursor grad_output_cursor(grad_output, stream.output, phase, channel, begin - lag);
    Cursor mask_cursor(masks_in(stream, workspace), stream.masks, phase, 0, begin - lag);
    Cursor grad_input_cursor(grad_input, stream.grad_input, phase, channel, begin - history);
    Cursor gate_cursor(output_gate, stream.output_gate, phase, channel, begin);
    Cursor grad_input_gate_cursor(grad_input_gate, stream.grad_input_gate, phase, channel, begin - history);
    Cursor grad_output_gate_cursor(grad_output_gate, stream.grad_output_gate, phase, channel, begin);
    float g[CHANNELS][history + DEPTH] = {};
    u32 masks[history + DEPTH] = {};
    Channels dy[history + DEPTH] = {};  // only ADDS_INPUT needs its history
    Channels gates[DEPTH] = {};

    const auto load = [&] {
      window.load_batch();
#pragma unroll
      for (int step = 0; step < DEPTH; ++step) {
        dy[history + step] = grad_output_cursor.load();
        if (OUTPUT_GATE) gates[step] = gate_cursor.load();
        masks[history + step] = next_mask(mask_cursor);
      }
    };
    walk(begin, end + overrun, load, [&](int first) {
      const u32 outputs = steps_between(first - lag, stream.first_output, phase.steps_of(stream.output));
      const u32 inputs = steps_between(first - history, 0, phase.steps_of(stream.input));

#pragma unroll
      for (int step = 0; step < DEPTH; ++step) {
        const u32 mask = masks[history + step];
        const bool counts = has_bit(outputs, step) && mask != 0;
        const bool own = counts && first + step < end;
        float dx[CHANNELS], input_gate_gradient[CHANNELS], output_gate_gradient[CHANNELS];
#pragma unroll
        for (int index = 0; index < CHANNELS; ++index) {
          float x[TAPS];
          window.widen_into(x, step, index);
          const float change = dy[history + step].widened(index);
          const float newest =
              filters[index].gradient(OutputStage{}.result_gradient(change, gates[step].widened(index)), x, mask);
          output_gate_gradient[index] = filters[index].gate_gradient(change, x, mask);
          gradients[index].add_taps(newest, x, own ? mask & inputs >> step : 0);
          if (own) gradients[index].add_bias(newest);
          g[index][history + step] = counts ? newest : 0;
          const float oldest = filters[index].input_gradient(g[index] + step, masks + step);
          const float ungated = window.input.widened(step, index);
          dx[index] = gated_gradient(oldest, ungated, window.gate.widened(step, index), dy[step].widened(index));
          input_gate_gradient[index] = InputStage{}.gate_gradient(oldest, ungated);
        }
        if (WRITES_STEPS) grad_input_cursor.store(dx, begin, end);
        if (INPUT_GATE) grad_input_gate_cursor.store(input_gate_gradient, begin, end);
        if (OUTPUT_GATE) grad_output_gate_cursor.store(output_gate_gradient, begin, end);
      }

#pragma unroll
      for (int step = 0; step < history; ++step) {
        masks[step] = masks[DEPTH + step];
        dy[step] = dy[DEPTH + step];
#pragma unroll
        for (int index = 0; index < CHANNELS; ++index) g[index][step] = g[index][DEPTH + step];
      }
    });
  }
  store_gradients(stream, share, stream.lane_bits, gradients, {grad_weight, grad_bias, workspace});
}

}  // namespace chanwise::streaming
