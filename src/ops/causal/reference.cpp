// The definitions, in float64 on the CPU: what the kernels are tested against. Each channel of each sequence is laid
// out behind its history, and filtered there.
#include <algorithm>
#include <cmath>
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

  static Filter of(const Memory& memory, const Shape& shape, i64 channel) {
    Filter filter{.bias = memory.row(bias_slot, 0, shape.filters.bias).get(channel)};
    memory.row(weight_slot, shape.filters.offset(channel, 0), shape.filters.tap).append_to(filter.taps, shape.taps);
    return filter;
  }

  [[nodiscard]] double at(const Values& signal, i64 first, auto counts) const {
    double sum = bias;
    for (i64 tap = 0; tap < std::ssize(taps); ++tap) {
      if (counts(tap)) sum += taps[tap] * signal[first + tap];
    }
    return sum;
  }
};

class Reference {
 public:
  Reference(const Causal& problem, const Operands& operands)
      : problem_(problem), shape_(shape_of(problem)), memory_(problem, operands), history_(shape_.taps - 1) {}

  void run() {
    for (i64 channel = 0; channel < shape_.channels; ++channel) {
      filter_ = Filter::of(memory_, shape_, channel);
      gradient_ = {.taps = Values(shape_.taps)};
      if (problem_.cu_seqlens) {
        const Row result = result_row(0, channel, 0);
        for (i64 step = 0; step < shape_.steps; ++step) result.set(step, 0);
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
  [[nodiscard]] Row result_row(i64 image, i64 channel, i64 begin) const {
    return problem_.gradients ? memory_.row(grad_input_slot, shape_.grad_input, image, channel, begin)
                              : memory_.row(output_slot, shape_.output, image, channel, begin);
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
    memory_.row(input_slot, shape_.input, image, channel, begin).append_to(signal, length);

    Values grad_signal(signal.size());
    for (i64 step = 0; step < length; ++step) {
      const auto same_id = [&](i64 tap) {
        return ids.index(std::max<i64>(step - history_ + tap, 0)) == ids.index(step);
      };
      const auto counts = [&](i64 tap) { return same_id(tap) && (step + tap >= history_ || problem_.initial_states); };
      const bool padding = ids.index(step) < 0;
      const double sum = filter_.at(signal, step, counts);
      if (!problem_.gradients) {
        output.set(step, padding ? 0 : activate(problem_.activation, sum));
      } else if (!padding) {
        const double gradient = output.get(step) * derivative_of(problem_.activation, sum);
        gradient_.bias += gradient;
        for (i64 tap = 0; tap < shape_.taps; ++tap) {
          if (counts(tap)) gradient_.taps[tap] += gradient * signal[step + tap];
          if (same_id(tap)) grad_signal[step + tap] += gradient * filter_.taps[tap];
        }
      }
    }

    if (!problem_.gradients) {
      for (i64 slot = 0; slot < history_; ++slot) final_states.set(slot, signal[length + slot]);
      return;
    }
    const Row grad_input = result_row(image, channel, begin);
    const Row grad_states = memory_.row(grad_initial_states_slot, shape_.grad_initial_states, sequence, channel);
    for (i64 slot = 0; slot < history_; ++slot) grad_signal[length + slot] += final_states.get(slot);
    for (i64 slot = 0; slot < history_; ++slot) grad_states.set(slot, grad_signal[slot]);
    for (i64 step = 0; step < length; ++step) grad_input.set(step, grad_signal[history_ + step]);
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
      const i64 row = problem.state_indices ? memory.row(state_indices_slot, shape.state_indices).index(image) : image;
      if (row < 0 || row >= shape.rows) {
        for (i64 step = 0; step < shape.steps; ++step) output.set(step, 0);
        continue;
      }
      const Row state = memory.row(state_slot, shape.state, row, channel);
      const i64 position = memory.row(cache_seqlens_slot, shape.cache_seqlens).index(image);
      const i64 oldest = shape.slots > 0 ? slot_of(position, shape.slots) : 0;
      Values signal;
      for (i64 age = 0; age < shape.slots; ++age) signal.push_back(state.get(slot_of(oldest + age, shape.slots)));
      memory.row(input_slot, shape.input, image, channel).append_to(signal, shape.steps);

      for (i64 step = 0; step < shape.steps; ++step) {
        const double sum = filter.at(signal, shape.slots + step - (shape.taps - 1), [](i64 /*tap*/) { return true; });
        output.set(step, activate(problem.activation, sum));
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
