// The decoding update, for any valid problem. docs/operators/causal.md has the formulas.
// Tiles:  thread = one channel of one row, whose outputs it computes before it changes the state.
// Limits: none. TAPS is the filter's width if that is short enough to unroll, so that its loads overlap, and else 0.
#include "ops/causal/common.cuh"

namespace chanwise::causal {

/// A value of the input or of the state. If they have one type, it is one load, with no branch to keep loads apart.
template <class T>
__device__ inline Sum either(bool is_new, const Element* input, i64 in_input, const T* state, i64 in_state) {
  if constexpr (is_same<T, Element>) {
    return value_at(is_new ? input : state, is_new ? in_input : in_state);
  } else {
    return is_new ? value_at(input, in_input) : value_at(state, in_state);
  }
}

extern "C" __global__ void causal_update(const __grid_constant__ Update p, const Element* input, const Weight* weight,
                                         Element* output, const Weight* bias, State* state, const void* cache_seqlens,
                                         const void* state_indices, const Element* input_gate,
                                         const Element* output_gate, const Element* residual) {
  follow_earlier_kernels();
  const i64 taps = TAPS > 0 ? TAPS : p.taps;
  const i64 steps = ONE_STEP ? 1 : p.steps;
  for (i64 next = first_thread(); next < p.images * p.channels; next += grid_threads()) {
    i64 image = next;
    const i64 channel = take_from(image, p.channels);
    const Element* x = input + p.input.offset(image, channel);
    Element* y = output + p.output.offset(image, channel);
    const auto write = [&](i64 step, Sum activated) {
      Sum value =
          OutputStage{}(activated, value_if<OUTPUT_GATE>(output_gate, p.output_gate.offset(image, channel, step)));
      if (LATE_RESIDUAL) value += value_at(residual, p.residual.offset(image, channel, step));
      store_global(y + step * p.output.step, narrow<Element>(value));
    };
    const i64 row = p.state_indices.present
                        ? load_index(state_indices, p.state_indices.is_int64, image * p.state_indices.step)
                        : image;
    if (row < 0 || row >= p.rows || (INPUT_GATE && steps == 0)) {
#pragma unroll 1
      for (i64 step = 0; step < steps; ++step) write(step, 0);
      continue;
    }

    // The slot that step 0 follows on. A state that is no ring is read as one that starts at slot 0.
    const i64 now =
        RING ? slot_of(load_index(cache_seqlens, p.cache_seqlens.is_int64, image * p.cache_seqlens.step), p.slots) : 0;
    State* slots = state + p.state.offset(row, channel);
    const auto value_of = [&](i64 step) {  // for a step from -slots on
      const i64 slot = now + step + (now + step < 0 ? p.slots : 0);
      const Sum value = either(step >= 0, x, step * p.input.step, slots, slot * p.state.step);
      const Sum gate = value_if<INPUT_GATE>(input_gate, p.input_gate.offset(image, channel, greater<i64>(step, 0)));
      return InputStage{}(value, step >= 0 ? gate : 1);
    };

#pragma unroll 1
    for (i64 step = 0; step < steps; ++step) {
      Sum sum = bias_of(p.filters, bias, channel);
#pragma unroll(TAPS > 0 ? TAPS : 4)
      for (i64 tap = 0; tap < taps; ++tap) {
        sum += value_at(weight, p.filters.offset(channel, tap)) * value_of(step - (taps - 1 - tap) * dilation_of(p));
      }
      write(step, activate(sum));
    }

    // The last `slots` steps stay. In a ring the old ones among them are in place already.
    const i64 oldest = RING ? greater<i64>(steps - p.slots, 0) : steps - p.slots;
    i64 slot = RING ? (oldest > 0 ? (now + oldest) % p.slots : now) : 0;
#pragma unroll 1
    for (i64 step = oldest; step < steps; ++step) {
      store_global(slots + slot * p.state.step, narrow<State>(value_of(step)));
      slot = RING && slot + 1 == p.slots ? 0 : slot + 1;
    }
  }
}

}  // namespace chanwise::causal
