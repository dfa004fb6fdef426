// All gradients of a causal convolution with any number of taps, from one reading of x and dy. run.cuh has the
// formulas.
// Tiles:  as in forward.cu. A second ring keeps g, unrounded, so each is computed once: the later tiles that dx needs
//         have come first. For dw a thread takes a few chunks of lags, and the runs of as many threads as have others.
// Limits: the rings must fit in shared memory. With cu_seqlens, no states.
#include "ops/causal/tiled/run.cuh"

namespace chanwise::causal::tiled {

using Changes = Ring<tile.gradient_offset(), tile_steps + reach>;  // dy, which then becomes g
using Activations = Ring<tile.activation_offset(), tile_steps>;

inline constexpr int teams = tile.teams();
inline constexpr int team_chunks = tile.team_chunks();
inline constexpr int thread_sums = tile.thread_sums();  // the last is the bias's
inline constexpr bool revises_changes = has_activation || OUTPUT_GATE || MASKED;

__device__ inline int own_team() { return thread_index() / (LINES * SPACING) % teams; }

__device__ inline void pass_through_activation(const Run& own, float bias) {
  float v[run];
  float g[run];
  filter<Inputs, false>(v, bias, own);
  own.read<Changes>(g);
#pragma unroll
  for (int step = 0; step < run; ++step) {
    g[step] *= activation_derivative(v[step]);
    v[step] = activate(v[step]);
  }
  const u32 outputs = own.outputs();
  keep_only(outputs, g);
  own.write<Changes>(g);
  if constexpr (OUTPUT_GATE) {
    keep_only(outputs, v);
    own.write<Activations>(v);
  }
}

/// Adds what a run of outputs gives the thread's sums.
__device__ __forceinline__ void add_run(float (&sums)[thread_sums], const Run& at, int first_chunk) {
  const u32 outputs = bits_below(ceil_div(at.segment.steps - at.first_step(), SPACING));
  const bool has_history = STATES && at.segment.march.shape.initial_states.present;
  float g[run];
  float x[2 * run];
  at.read<Changes>(g);
  at.later(-first_chunk).read<Inputs>(x + run);
#pragma unroll
  for (int step = 0; step < run; ++step) sums[thread_sums - 1] += g[step];
#pragma unroll
  for (int index = 0; index < team_chunks; ++index) {
    const int chunk = first_chunk + index;
    if (chunk >= chunks) break;
    const int lags = teams == 1 ? TAPS - index * run : run;
    float* const own = sums + index * run;
    at.later(-chunk - 1).read<Inputs>(x);
    const Masks masks = at.masks(chunk);
    if (masks.has_all() && outputs == whole_run && (has_history || at.number > chunk)) {
#pragma unroll
      for (int product = 0; product < run * run; ++product) {
        const int lag = product % run, step = product / run;
        if (lag < lags) own[lag] += g[step] * x[run + step - lag];
      }
    } else if (has_history || at.number >= chunk) {
      const bool has_earlier = has_history || at.number > chunk;
#pragma unroll
      for (int product = 0; product < run * run; ++product) {
        const int lag = product % run, step = product / run;
        const bool counts = (outputs >> step & 1) != 0 && masks.has(step, lag) && (lag <= step || has_earlier);
        if (lag < lags) multiply_add_if(counts, own[lag], g[step], x[run + step - lag], own[lag]);
      }
    }
#pragma unroll
    for (int step = 0; step < run; ++step) x[run + step] = x[step];
  }
}

/// Adds the final states' gradient to the last steps of a row, and stores the initial states' from those before it.
__device__ inline void exchange_with_states(float (&dx)[run], const Run& own, const State* grad_final_states,
                                            State* grad_initial_states) {
  const Segment& segment = own.segment;
  const Convolution& shape = segment.march.shape;
  const bool is_inner = own.number >= 0 && own.later(chunks + 1).first_step() < segment.steps;
  if (is_inner || own.channel() >= shape.channels) return;
#pragma unroll
  for (int step = 0; step < run; ++step) {
    const i64 slot = shape.history + segment.image_step(own.first_step() + step * SPACING);
    if (const i64 last = slot - shape.steps; shape.final_states.present && last >= 0 && last < shape.history) {
      dx[step] += value_at(grad_final_states, shape.final_states.offset(segment.image, own.channel(), last));
    }
    if (own.number < 0 && slot >= 0) {
      store_global(grad_initial_states + shape.grad_initial_states.offset(segment.image, own.channel(), slot),
                   narrow<State>(dx[step]));
    }
  }
}

/// Adds up the threads' sums in a fixed order, and stores them as the block's part.
__device__ inline void store_sums(const March& march, int group, int part, const float (&sums)[thread_sums],
                                  const GradientsOf<Weight>& to) {
  sync_block();
#pragma unroll
  for (int index = 0; index < thread_sums; ++index)
    store_shared((thread_index() * thread_sums + index) * 4, sums[index]);
  sync_block();
#pragma unroll 1
  for (int index = thread_index(); index < LINES * (TAPS + 1); index += tile_threads) {
    const int line = index / (TAPS + 1);
    const int result = index % (TAPS + 1);
    const int channel = group * LINES + channel_of(line);
    if (channel >= march.shape.channels || result >= march.sums.results) continue;
    const int lag = greater(TAPS - 1 - result, 0);
    const int team = lag / (team_chunks * run);
    const int place = result == TAPS ? thread_sums - 1 : lag % (team_chunks * run);
    float total = 0;
#pragma unroll 4
    for (int member = 0; member < RUNS / teams * SPACING; ++member) {
      const int thread = ((member / SPACING * teams + team) * SPACING + member % SPACING) * LINES + line;
      total += load_shared<float>((thread * thread_sums + place) * 4);
    }
    store_part(march.sums, to, part, channel, result, total);
  }
}

extern "C" __global__ void __launch_bounds__(tile_threads, BLOCKS)
    causal_tiled_backward(const __grid_constant__ March march, const Element* input, const Weight* weight,
                          const Element* grad_output, const Weight* bias, const State* initial_states,
                          const Masks::Half* masks, const Element* input_gate, const Element* output_gate,
                          const State* grad_final_states, Element* grad_input, Weight* grad_weight, Weight* grad_bias,
                          State* grad_initial_states, Element* grad_input_gate, Element* grad_output_gate,
                          float* partial) {
  follow_earlier_kernels();
  const Convolution& shape = march.shape;
  auto part = static_cast<int>(block_index());
  const int group = march.groups.take_from(part);
  write_taps(shape, group, weight);
  const float start = own_bias(shape, group, bias);
  float sums[thread_sums] = {};

#pragma unroll 1
  for (int number = part; number < march.segments; number += march.parts) {
    const Segment segment(march, group, number);
    const int end_of_g = revises_changes ? lesser(segment.end_tile + neighbours, march.row_tiles) : segment.end_tile;
    const bool has_states = STATES && segment.first_tile == 0 && shape.grad_initial_states.present;
#pragma unroll 1
    for (int at = end_of_g + neighbours - 1; at >= (has_states ? -neighbours : segment.first_tile); --at) {
      const int first_step = at * tile_steps;
      const Incoming<INPUT_GATE> x(segment, first_step - reach, input, shape.input, input_gate, shape.input_gate);
      const Incoming<OUTPUT_GATE> dy(segment, first_step, grad_output, shape.output, output_gate, shape.output_gate);
      x.write<Inputs>();
      dy.write<Changes>();
      write_states(segment, first_step - reach, initial_states);
      sync_block();
      const Run own = Run::of(segment, masks, at);
      if (revises_changes && at < end_of_g && at >= 0) {
        pass_through_activation(own, start);
        sync_block();
      }
      if (at >= segment.end_tile) continue;

      float dx[run];
      filter<Changes, true>(dx, 0, own);
      if (STATES) exchange_with_states(dx, own, grad_final_states, grad_initial_states);
      if (at >= 0) {
        own.write<Results>(dx);
#pragma unroll 1
        for (int turn = 0; turn < teams && own_team() * team_chunks < chunks; ++turn) {
          add_run(sums, own.later(turn - own_team()), own_team() * team_chunks);
        }
      }
      sync_block();
      if (at < 0) continue;

#pragma unroll
      for (int index = 0; index < patches; ++index) {
        const Patch patch(segment, first_step, index);
        const auto inputs = patch.load<INPUT_GATE>(input, shape.input);
        const auto gates = patch.load<INPUT_GATE>(input_gate, shape.input_gate);
        const auto changes = patch.load<(ADDS_INPUT || OUTPUT_GATE)>(grad_output, shape.output);
        float values[patch_size];
        patch.read<Results>(values);
        patch.store(grad_input, shape.grad_input, [&](int i) {
          const float through = InputStage{}.argument_gradient(values[i], inputs[i], gates[i]);
          return ADDS_INPUT ? through + changes[i] : through;
        });
        if constexpr (INPUT_GATE) {
          patch.store(grad_input_gate, shape.grad_input_gate,
                      [&](int i) { return InputStage{}.gate_gradient(values[i], inputs[i]); });
        }
        if constexpr (OUTPUT_GATE) {
          patch.read<Activations>(values);
          patch.store(grad_output_gate, shape.grad_output_gate,
                      [&](int i) { return OutputStage{}.gate_gradient(changes[i], values[i]); });
        }
      }
    }
  }
  store_sums(march, group, part, sums, {grad_weight, grad_bias, partial});
}

}  // namespace chanwise::causal::tiled
