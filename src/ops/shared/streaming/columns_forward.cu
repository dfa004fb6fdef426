// The forward pass of a short one-dimensional filter, best with channels last. filter.cuh has the formulas.
// Tiles:  block = a part of a group of channels; thread = CHANNELS channels, walking along a segment of outputs with
//         the filter's history in registers and the loads of DEPTH steps in flight.
// Limits: stride 1, at most 16 taps, padding shorter than the filter. Any strides, if CHANNELS is 1.
#include "ops/shared/streaming/column.cuh"

namespace chanwise::streaming {

extern "C" __global__ void __launch_bounds__(most_threads)
    stream_columns_forward(const __grid_constant__ Forward stream, const Element* input, const Weight* weight,
                           Element* output, const Weight* bias, const void* workspace, const Element* residual,
                           const Element* input_gate, const Element* output_gate) {
  follow_earlier_kernels();
  const WorkRange share = WorkRange::of(stream, stream.lane_bits);
  const int channel = first_channel(stream, share);
  if (channel >= stream.channels) return;
  Filter filters[CHANNELS];
#pragma unroll
  for (int index = 0; index < CHANNELS; ++index)
    filters[index] = Filter::load(stream.filters, weight, bias, channel + index);

#pragma unroll 1
  for (int segment = share.first; segment < share.end; segment += share.stride) {
    int image = segment;
    const int begin = stream.segments_per_image.take_from(image) * stream.segment_steps;
    const Phase phase = Phase::of(stream, image);
    const int end = lesser(begin + stream.segment_steps, phase.steps_of(stream.output));
    InputWindow window(stream, input, input_gate, phase, channel, begin - PAD);
    Cursor mask_cursor(masks_in(stream, workspace), stream.masks, phase, 0, begin);
    Cursor bias_cursor(reinterpret_cast<const Element*>(bias), stream.full_bias, phase, channel, begin);
    Cursor residual_cursor(residual, stream.residual, phase, channel, begin);
    Cursor gate_cursor(output_gate, stream.output_gate, phase, channel, begin);
    Cursor output_cursor(output, stream.output, phase, channel, begin);

    u32 masks[DEPTH];
    Channels biases[DEPTH] = {};
    Channels residuals[DEPTH] = {};
    Channels gates[DEPTH] = {};
    const auto load = [&] {
      window.load_batch();
#pragma unroll
      for (int step = 0; step < DEPTH; ++step) {
        masks[step] = next_mask(mask_cursor);
        if (FULL_BIAS) biases[step] = bias_cursor.load();
        if (RESIDUAL || LATE_RESIDUAL) residuals[step] = residual_cursor.load();
        if (OUTPUT_GATE) gates[step] = gate_cursor.load();
      }
    };
    walk(begin, end, load, [&](int /*first*/) {
#pragma unroll
      for (int step = 0; step < DEPTH; ++step) {
        float y[CHANNELS];
#pragma unroll
        for (int index = 0; index < CHANNELS; ++index) {
          float x[TAPS];
          window.widen_into(x, step, index);
          const float added = residuals[step].widened(index);
          const float result = filters[index].output(stream.scales, x, masks[step], biases[step].widened(index), added);
          y[index] =
              gated_output(result, gates[step].widened(index), added, window.input.widened(history + step, index));
        }
        output_cursor.store(y, 0, end);
      }
    });
  }
}

}  // namespace chanwise::streaming
