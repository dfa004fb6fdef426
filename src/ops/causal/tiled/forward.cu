// The forward pass of a causal convolution with any number of taps. run.cuh has the formulas.
// Tiles:  block = LINES channels, marching backwards along segments with x in a ring; thread = one run of a tile.
// Limits: the ring must fit in shared memory. With cu_seqlens, it knows nothing of states.
#include "ops/causal/tiled/run.cuh"

namespace chanwise::causal::tiled {

extern "C" __global__ void __launch_bounds__(tile_threads, BLOCKS)
    causal_tiled_forward(const __grid_constant__ March march, const Element* input, const Weight* weight,
                         Element* output, const Weight* bias, const State* initial_states, const Masks::Half* masks,
                         const Element* input_gate, const Element* output_gate, const Element* residual) {
  follow_earlier_kernels();
  const Convolution& shape = march.shape;
  auto part = static_cast<int>(block_index());
  const int group = march.groups.take_from(part);
  write_taps(shape, group, weight);
  const float start = own_bias(shape, group, bias);

#pragma unroll 1
  for (int number = part; number < march.segments; number += march.parts) {
    const Segment segment(march, group, number);
#pragma unroll 1
    for (int at = segment.end_tile + neighbours - 1; at >= segment.first_tile; --at) {
      const int first_step = at * tile_steps;
      Incoming<INPUT_GATE>(segment, first_step - reach, input, shape.input, input_gate, shape.input_gate)
          .write<Inputs>();
      write_states(segment, first_step - reach, initial_states);
      sync_block();
      if (at >= segment.end_tile) continue;

      const Run own = Run::of(segment, masks, at);
      float results[run];
      filter<Inputs, false>(results, start, own);
#pragma unroll
      for (float& result : results) result = activate(result);
      if (MASKED) keep_only(own.outputs(), results);
      own.write<Results>(results);
      sync_block();

#pragma unroll
      for (int index = 0; index < patches; ++index) {
        const Patch patch(segment, first_step, index);
        const auto gates = patch.load<OUTPUT_GATE>(output_gate, shape.output_gate);
        const auto residuals = patch.load<LATE_RESIDUAL>(residual, shape.residual);
        const auto inputs = patch.load<ADDS_INPUT>(input, shape.input);
        float values[patch_size];
        patch.read<Results>(values);
        patch.store(output, shape.output, [&](int i) {
          float y = OutputStage{}(values[i], gates[i]);
          if (LATE_RESIDUAL) y += residuals[i];
          return ADDS_INPUT ? y + inputs[i] : y;
        });
      }
    }
  }
}

}  // namespace chanwise::causal::tiled
