// Both passes of a causal convolution from the definition, whole or only at the ends of its sequences.
// Tiles:  steps: thread = one step or state of one channel. Weight gradient: warp = one part of one tap or bias.
// Limits: none.
#include "ops/causal/common.cuh"
#include "ops/causal/sequences.cuh"
#include "ops/shared/partial_sums.cuh"

namespace chanwise::causal {

/// One channel of the operands. In the backward pass `output` and `final_states` hold their gradients.
struct Channel : Sequences {
  const Element* input;
  const Weight* weight;
  const Element* output;
  const Weight* bias;
  const State* initial_states;
  const State* final_states;
  const Element* input_gate;
  const Element* output_gate;
  i64 channel;

  [[nodiscard]] __device__ i64 history() const { return shape.history; }
  [[nodiscard]] __device__ Sum tap(i64 index) const { return value_at(weight, shape.filters.offset(channel, index)); }

  /// How many steps before an output a tap lies.
  [[nodiscard]] __device__ i64 lag_of(i64 tap) const { return history() - tap * dilation_of(shape); }

  template <bool Present = true>
  [[nodiscard]] __device__ Sum read(const Element* tensor, const Signal& signal, const Place& place) const {
    return value_if<Present>(tensor, place.offset_in(signal, channel));
  }
  __device__ void write(Element* tensor, const Signal& signal, const Place& place, Sum value) const {
    store_global(tensor + place.offset_in(signal, channel), narrow<Element>(value));
  }

  /// What the filter meets.
  [[nodiscard]] __device__ Sum x(const Place& place) const {
    if (place.step >= 0) {
      return InputStage{}(read(input, shape.input, place), read<INPUT_GATE>(input_gate, shape.input_gate, place));
    }
    if (!shape.initial_states.present) return 0;
    return value_at(initial_states, shape.initial_states.offset(place.sequence, channel, history() + place.step));
  }

  [[nodiscard]] __device__ Sum before_activation(const Place& place) const {
    Sum sum = bias_of(shape.filters, bias, channel);
#pragma unroll 1
    for (i64 index = 0; index < shape.taps; ++index) {
      const i64 source = place.step - lag_of(index);
      if (sees(place, source)) sum += tap(index) * x(place.at(source));
    }
    return sum;
  }

  /// The gradient of that.
  [[nodiscard]] __device__ Sum g(const Place& place) const {
    const Sum dy = OutputStage{}.result_gradient(read(output, shape.output, place),
                                                 read<OUTPUT_GATE>(output_gate, shape.output_gate, place));
    return has_activation ? dy * activation_derivative(before_activation(place)) : dy;
  }

  [[nodiscard]] __device__ Sum activated(const Place& place) const {
    return has_output(place) ? activate(before_activation(place)) : 0;
  }

  [[nodiscard]] __device__ Sum y(const Place& place, const Element* residual) const {
    Sum value = OutputStage{}(activated(place), read<OUTPUT_GATE>(output_gate, shape.output_gate, place));
    if (LATE_RESIDUAL) value += read(residual, shape.residual, place);
    return ADDS_INPUT ? value + read(input, shape.input, place) : value;
  }

  __device__ void write_gradients(const Place& place, Element* grad_input, Element* grad_input_gate,
                                  Element* grad_output_gate) const {
    const Sum change = has_output(place) ? dx(place) : 0;
    const Sum own = read<INPUT_GATE>(input, shape.input, place);
    [[maybe_unused]] const Sum dy = read<(ADDS_INPUT || OUTPUT_GATE)>(output, shape.output, place);
    const Sum through =
        InputStage{}.argument_gradient(change, own, read<INPUT_GATE>(input_gate, shape.input_gate, place));
    write(grad_input, shape.grad_input, place, ADDS_INPUT ? through + dy : through);
    if (INPUT_GATE) write(grad_input_gate, shape.grad_input_gate, place, InputStage{}.gate_gradient(change, own));
    if (OUTPUT_GATE)
      write(grad_output_gate, shape.grad_output_gate, place, OutputStage{}.gate_gradient(dy, activated(place)));
  }

  /// The gradient of what the filter meets, at a step or an initial state.
  [[nodiscard]] __device__ Sum dx(const Place& place) const {
    const i64 slot = place.step - (place.length - history());
    Sum sum = shape.final_states.present && slot >= 0
                  ? value_at(final_states, shape.final_states.offset(place.sequence, channel, slot))
                  : 0;
#pragma unroll 1
    for (i64 index = 0; index < shape.taps; ++index) {
      const Place reader = place.at(place.step + lag_of(index));
      if (has_output(reader) && shares_id(reader, place.step)) sum += tap(index) * g(reader);
    }
    return sum;
  }

  /// What an output adds to the gradient of a tap, or of the bias that follows them.
  [[nodiscard]] __device__ Sum term(const Place& place, i64 result) const {
    if (!has_output(place)) return 0;
    if (result == shape.taps) return g(place);
    const i64 source = place.step - lag_of(result);
    return sees(place, source) ? g(place) * x(place.at(source)) : 0;
  }

  /// Position `index` among all steps or, with `ends_only`, among the first `head` and last `tail` of each sequence.
  /// Where those overlap, or the sequence is too short for one, the place is not inside.
  [[nodiscard]] __device__ Place place_of(i64 index, i64 head, i64 tail) const {
    const i64 step = take_from(index, shape.ends_only ? head + tail : shape.steps);
    if (!shape.ends_only) return locate(index, step);
    const Place start = start_of(index);
    const i64 from_end = start.length - (head + tail - step);
    return start.at(step < head ? step : from_end >= head ? from_end : -1);
  }
};

// Writes the output and the final states or, with BACKWARD, the gradients of all signals and the initial states.
extern "C" __global__ void causal_steps(const __grid_constant__ Convolution shape, const Element* input,
                                        const Weight* weight, Element* output, const Weight* bias,
                                        const State* initial_states, State* final_states, const void* seq_idx,
                                        const void* cu_seqlens, Element* grad_input, State* grad_initial_states,
                                        const Element* input_gate, const Element* output_gate, const Element* residual,
                                        Element* grad_input_gate, Element* grad_output_gate) {
  follow_earlier_kernels();
  const i64 positions = shape.positions() + shape.state_positions();
  for (i64 next = first_thread(); next < positions * shape.channels; next += grid_threads()) {
    i64 index = next;
    const i64 channel = take_channel(shape, index, positions);
    const Channel operands{{shape, seq_idx, cu_seqlens},
                           input,
                           weight,
                           output,
                           bias,
                           initial_states,
                           final_states,
                           input_gate,
                           output_gate,
                           channel};
    if (index < shape.positions()) {
      const Place place = operands.place_of(index, shape.head(), shape.tail());
      if (shape.ends_only && !place.is_inside()) continue;
      if constexpr (BACKWARD) {
        operands.write_gradients(place, grad_input, grad_input_gate, grad_output_gate);
      } else {
        operands.write(output, shape.output, place, operands.y(place, residual));
      }
    } else {
      i64 sequence = index - shape.positions();
      const i64 slot = take_from(sequence, operands.history());
      const Place start = operands.start_of(sequence);
      const i64 step = slot - operands.history();
      store_global(BACKWARD ? grad_initial_states + shape.grad_initial_states.offset(sequence, channel, slot)
                            : final_states + shape.final_states.offset(sequence, channel, slot),
                   narrow<State>(BACKWARD ? operands.dx(start.at(step)) : operands.x(start.at(start.length + step))));
    }
  }
}

extern "C" __global__ void causal_weight_gradient(const __grid_constant__ WeightGradient p, const Element* input,
                                                  const Weight* weight, const Element* grad_output, const Weight* bias,
                                                  const State* initial_states, const void* seq_idx,
                                                  const void* cu_seqlens, Weight* grad_weight, Weight* grad_bias,
                                                  Sum* partial, const Element* input_gate, const Element* output_gate) {
  follow_earlier_kernels();
  const Convolution& shape = p.convolution;
  const FilterSums& sums = p.sums;
  const i64 parts = sums.parts - p.first_part;
  for (i64 job = first_thread() / 32; job < parts * sums.filters * sums.results; job += grid_threads() / 32) {
    i64 part = job;
    const i64 result = take_from(part, sums.results);
    const i64 channel = take_from(part, sums.filters);
    const Channel operands{{shape, seq_idx, cu_seqlens},
                           input,
                           weight,
                           grad_output,
                           bias,
                           initial_states,
                           nullptr,
                           input_gate,
                           output_gate,
                           channel};

    // Sums of short runs keep the rounding error small however many terms a thread has.
    constexpr int run = 256;
    Sum total = 0;
    for (i64 index = part * 32 + thread_index() % 32; index < shape.terms();) {
      Sum sum = 0;
#pragma unroll 1
      for (int term = 0; term < run && index < shape.terms(); ++term, index += parts * 32) {
        sum += operands.term(operands.place_of(index, shape.head(), 0), result);
      }
      total += sum;
    }
    for (int distance = 16; distance > 0; distance /= 2) total += exchange_lanes(total, distance);
    if (thread_index() % 32 == 0) {
      store_part(sums, GradientsOf<Weight>{grad_weight, grad_bias, partial}, p.first_part + static_cast<int>(part),
                 channel, result, total);
    }
  }
}

}  // namespace chanwise::causal
