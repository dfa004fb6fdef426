// The definitions, in float64 on the CPU: what the kernels are tested against. Each channel of each sequence is laid
// out behind its history, and filtered there.
#include <algorithm>
#include <cmath>
#include <span>
#include <vector>

#include "core/element.h"
#include "ops/causal/problem.h"
#include "ops/shared/epilogue.h"

namespace chanwise::causal {
namespace {

using Values = std::vector<double>;

// The steps of one channel of one image of an operand. One that is absent holds zeros and ignores what it is given.
struct Row {
  DType dtype;
  void* data;
  i64 first;
  i64 stride;

  [[nodiscard]] double get(i64 step) const {
    return data != nullptr ? read_element(dtype, data, first + step * stride) : 0;
  }
  [[nodiscard]] i64 index(i64 step) const {
    return data != nullptr ? index_at(data, dtype == DType::int64, first + step * stride) : 0;
  }
  [[nodiscard]] double factor(i64 step) const { return data != nullptr ? get(step) : 1; }
  void set(i64 step, double value) const {
    if (data != nullptr) write_element(dtype, data, first + step * stride, value);
  }
  void append_to(Values& values, i64 count) const {
    for (i64 step = 0; step < count; ++step) values.push_back(get(step));
  }
};

// The memory of a problem's operands.
class Memory {
 public:
  Memory(const auto& problem, const Operands& addresses) : operands_(operands_of(problem)), addresses_(addresses) {}

  [[nodiscard]] Row row(Slot slot, i64 first, i64 stride) const {
    const View& view = *operands_[slot].view;
    return {view.dtype, &view != &absent_view() ? addresses_[slot] : nullptr, first, stride};
  }
  [[nodiscard]] Row row(Slot slot, const Signal& signal, i64 image = 0, i64 channel = 0, i64 step = 0) const {
    return row(slot, signal.offset(image, channel, step), signal.step);
  }

 private:
  std::vector<Operand> operands_;
  const Operands& addresses_;
};

// One channel's filter, or the sums of its gradient.
struct Filter {
  Values taps;
  double bias = 0;
  i64 dilation = 1;

  static Filter of(const Memory& memory, const Shape& shape, i64 channel) {
    Filter filter{.bias = memory.row(bias_slot, 0, shape.filters.bias).get(channel), .dilation = shape.dilation};
    memory.row(weight_slot, shape.filters.offset(channel, 0), shape.filters.tap).append_to(filter.taps, shape.taps);
    return filter;
  }

  [[nodiscard]] double at(const Values& signal, i64 first, auto counts) const {
    double sum = bias;
    for (i64 tap = 0; tap < std::ssize(taps); ++tap) {
      if (counts(tap)) sum += taps[tap] * signal[first + tap * dilation];
    }
    return sum;
  }
};

// What surrounds the convolution of one channel of one image.
struct Gates {
  Row input;
  Row input_gate;
  Row output_gate;
  Row residual;
  bool adds_input;

  static Gates of(const Memory& memory, const Shape& shape, GateSlots slots, i64 image, i64 channel, i64 begin = 0) {
    return {memory.row(input_slot, shape.input, image, channel, begin),
            memory.row(slots.input_gate, shape.input_gate, image, channel, begin),
            memory.row(slots.output_gate, shape.output_gate, image, channel, begin),
            memory.row(slots.residual, shape.residual, image, channel, begin), shape.adds_input};
  }

  void append_to(Values& signal, i64 count) const {
    for (i64 step = 0; step < count; ++step) signal.push_back(input.get(step) * input_gate.factor(step));
  }

  [[nodiscard]] double output(i64 step, double activated) const {
    double value = activated * output_gate.factor(step);
    if (residual.data != nullptr) value += residual.get(step);
    return adds_input ? value + input.get(step) : value;
  }
};

class Reference {
 public:
  Reference(const Causal& problem, const Operands& operands)
      : problem_(problem), shape_(shape_of(problem)), memory_(problem, operands), history_(shape_.history) {}

  void run() {
    for (i64 channel = 0; channel < shape_.channels; ++channel) {
      filter_ = Filter::of(memory_, shape_, channel);
      gradient_ = {.taps = Values(shape_.taps)};
      if (problem_.cu_seqlens) {
        const Values zeros(shape_.steps);
        write_steps(0, channel, 0, zeros, zeros);
      }
      for (i64 sequence = 0; sequence < shape_.sequences; ++sequence) run_sequence(sequence, channel);
      if (!problem_.gradients) continue;
      const Filters to = filters_of(problem_.gradients->weight, problem_.gradients->bias);
      const Row taps = memory_.row(grad_weight_slot, to.offset(channel, 0), to.tap);
      for (i64 tap = 0; tap < shape_.taps; ++tap) taps.set(tap, gradient_.taps[tap]);
      memory_.row(grad_bias_slot, 0, to.bias).set(channel, gradient_.bias);
    }
  }

 private:
  // From the convolution's results, and in the backward pass the gradient of what it filters.
  void write_steps(i64 image, i64 channel, i64 begin, const Values& activated, std::span<const double> grad_signal) {
    const auto row = [&](Slot slot, const Signal& signal) { return memory_.row(slot, signal, image, channel, begin); };
    const Gates gates = Gates::of(memory_, shape_, convolution_gates, image, channel, begin);
    const Row output = row(output_slot, shape_.output);
    const Row grad_input = row(grad_input_slot, shape_.grad_input);
    const Row grad_input_gate = row(grad_input_gate_slot, shape_.grad_input_gate);
    const Row grad_output_gate = row(grad_output_gate_slot, shape_.grad_output_gate);
    for (i64 step = 0; step < std::ssize(activated); ++step) {
      if (!problem_.gradients) {
        output.set(step, gates.output(step, activated[step]));
        continue;
      }
      grad_input.set(step,
                     grad_signal[step] * gates.input_gate.factor(step) + (gates.adds_input ? output.get(step) : 0));
      grad_input_gate.set(step, grad_signal[step] * gates.input.get(step));
      grad_output_gate.set(step, output.get(step) * activated[step]);
    }
  }

  void run_sequence(i64 sequence, i64 channel) {
    const Row bounds = memory_.row(cu_seqlens_slot, shape_.cu_seqlens);
    const i64 image = problem_.cu_seqlens ? 0 : sequence;
    const i64 begin = std::clamp<i64>(bounds.index(sequence), 0, shape_.steps);
    const i64 end = problem_.cu_seqlens ? std::clamp(bounds.index(sequence + 1), begin, shape_.steps) : shape_.steps;
    const i64 length = end - begin;
    const Row ids = memory_.row(seq_idx_slot, shape_.seq_idx, image);
    const Row output = memory_.row(output_slot, shape_.output, image, channel, begin);
    const Row final_states = memory_.row(final_states_slot, shape_.final_states, sequence, channel);
    Values signal;
    memory_.row(initial_states_slot, shape_.initial_states, sequence, channel).append_to(signal, history_);
    const Gates gates = Gates::of(memory_, shape_, convolution_gates, image, channel, begin);
    gates.append_to(signal, length);

    const i64 dilation = shape_.dilation;
    Values activated(length);
    Values grad_signal(signal.size());
    for (i64 step = 0; step < length; ++step) {
      const auto same_id = [&](i64 tap) {
        return ids.index(std::max<i64>(step - history_ + tap * dilation, 0)) == ids.index(step);
      };
      const auto counts = [&](i64 tap) {
        return same_id(tap) && (step + tap * dilation >= history_ || problem_.initial_states);
      };
      const bool padding = ids.index(step) < 0;
      const double sum = filter_.at(signal, step, counts);
      activated[step] = padding ? 0 : activate(problem_.activation, sum);
      if (problem_.gradients && !padding) {
        const double gradient =
            output.get(step) * gates.output_gate.factor(step) * derivative_of(problem_.activation, sum);
        gradient_.bias += gradient;
        for (i64 tap = 0; tap < shape_.taps; ++tap) {
          if (counts(tap)) gradient_.taps[tap] += gradient * signal[step + tap * dilation];
          if (same_id(tap)) grad_signal[step + tap * dilation] += gradient * filter_.taps[tap];
        }
      }
    }

    const Row grad_states = memory_.row(grad_initial_states_slot, shape_.grad_initial_states, sequence, channel);
    for (i64 slot = 0; slot < history_; ++slot) {
      if (problem_.gradients) {
        grad_signal[length + slot] += final_states.get(slot);
      } else {
        final_states.set(slot, signal[length + slot]);
      }
    }
    for (i64 slot = 0; slot < history_; ++slot) grad_states.set(slot, grad_signal[slot]);
    write_steps(image, channel, begin, activated, std::span(grad_signal).subspan(history_));
  }

  const Causal& problem_;
  Convolution shape_;
  Memory memory_;
  i64 history_;
  Filter filter_;
  Filter gradient_;
};

void update(const CausalUpdate& problem, const Operands& operands) {
  const Update shape = shape_of(problem);
  const Memory memory(problem, operands);
  for (i64 channel = 0; channel < shape.channels; ++channel) {
    const Filter filter = Filter::of(memory, shape, channel);
    for (i64 image = 0; image < shape.images; ++image) {
      const Row output = memory.row(output_slot, shape.output, image, channel);
      const Gates gates = Gates::of(memory, shape, update_gates, image, channel);
      const i64 row = problem.state_indices ? memory.row(state_indices_slot, shape.state_indices).index(image) : image;
      if (row < 0 || row >= shape.rows) {
        for (i64 step = 0; step < shape.steps; ++step) output.set(step, gates.output(step, 0));
        continue;
      }
      const Row state = memory.row(state_slot, shape.state, row, channel);
      const i64 position = memory.row(cache_seqlens_slot, shape.cache_seqlens).index(image);
      const i64 oldest = shape.slots > 0 ? slot_of(position, shape.slots) : 0;
      Values signal;
      for (i64 age = 0; age < shape.slots; ++age) signal.push_back(state.get(slot_of(oldest + age, shape.slots)));
      gates.append_to(signal, shape.steps);

      for (i64 step = 0; step < shape.steps; ++step) {
        const double sum = filter.at(signal, shape.slots + step - shape.history, [](i64 /*tap*/) { return true; });
        output.set(step, gates.output(step, activate(problem.activation, sum)));
      }
      const i64 new_oldest = problem.cache_seqlens ? oldest + shape.steps : 0;
      for (i64 age = 0; age < shape.slots; ++age) {
        state.set(slot_of(new_oldest + age, shape.slots), signal[shape.steps + age]);
      }
    }
  }
}

Verdict on_host(const auto& problem, auto run) {
  constexpr double multiply_adds_per_us = 200;  // one scalar core, roughly
  return std::vector{Schedule{.on_host = [=](const Operands& operands) { run(problem, operands); },
                              .estimate_us = work_of(problem).multiply_adds / multiply_adds_per_us}};
}

}  // namespace

Verdict plan_reference(const Causal& problem, const Request& /*request*/) {
  return on_host(problem, [](const Causal& valid, const Operands& operands) { Reference(valid, operands).run(); });
}

Verdict plan_reference(const CausalUpdate& problem, const Request& /*request*/) { return on_host(problem, update); }

}  // namespace chanwise::causal
