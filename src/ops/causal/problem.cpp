#include "ops/causal/problem.h"

#include <cstdlib>

#include "core/window.h"

namespace chanwise {
namespace {

using namespace causal;

constexpr i64 largest_dilation = 1 << 30;

void validate_mixing(DType input, const std::string& name, DType other) {
  if (!is_floating(input) || !is_floating(other) || (input == DType::float64) != (other == DType::float64)) {
    throw InvalidArgument("input has dtype " + name_of(input, dtype_names) + " and " + name + " " +
                          name_of(other, dtype_names) +
                          ", but they must be floating-point types, of which float64 mixes with no other");
  }
}

void validate_indices(const std::string& name, const std::optional<View>& view) {
  if (view && view->dtype != DType::int32 && view->dtype != DType::int64) {
    throw InvalidArgument(name + " has dtype " + name_of(view->dtype, dtype_names) + ", but must have int32 or int64");
  }
}

void validate_gradient(const std::string& name, const std::optional<View>& view, const std::optional<View>& gradient) {
  if (view.has_value() != gradient.has_value()) {
    throw InvalidArgument("grad_" + name + " must be given exactly if " + name + " is");
  }
}

void validate_filtering(const auto& problem) {
  const View& input = problem.input;
  const View& weight = problem.weight;
  chanwise::validate(problem.activation);
  if (input.sizes.size() != 3) {
    throw InvalidArgument("input (" + join(input.sizes) + ") must be batch x channels x steps");
  }
  if (weight.sizes.size() != 2 || weight.sizes[0] != input.sizes[1] || weight.sizes[1] < 1) {
    throw InvalidArgument("weight (" + join(weight.sizes) + ") must be " + std::to_string(input.sizes[1]) +
                          " channels x (at least 1 tap)");
  }
  history_of(weight.sizes[1], problem.dilation);
  validate_mixing(input.dtype, "weight", weight.dtype);
  validate_mixing(input.dtype, "the state", state_dtype_of(problem));
}

i64 sequences_of(const Causal& problem) {
  return problem.cu_seqlens ? problem.cu_seqlens->sizes[0] - 1 : problem.input.sizes[0];
}

void validate_sequences(const Causal& problem) {
  if (problem.seq_idx && (problem.cu_seqlens || problem.final_states)) {
    throw InvalidArgument(
        "seq_idx goes with neither final states nor cu_seqlens; for a state per sequence, use cu_seqlens");
  }
  if (!problem.cu_seqlens) return;
  if (const Dims& sizes = problem.cu_seqlens->sizes; sizes.size() != 1 || sizes[0] < 1) {
    throw InvalidArgument("cu_seqlens (" + join(sizes) + ") must hold the start of each sequence, then the last's end");
  }
  if (problem.input.sizes[0] != 1) {
    throw InvalidArgument("with cu_seqlens, input (" + join(problem.input.sizes) + ") must have a batch of 1");
  }
}

int gates_of(const auto& problem) { return int{problem.input_gate.has_value()} + int{problem.output_gate.has_value()}; }

Work work_of_passes(const auto& problem, int signals, int products) {
  const auto elements = static_cast<double>(element_count(problem.input.sizes));
  return {.bytes = signals * elements * size_of(problem.input.dtype),
          .multiply_adds = products * elements * static_cast<double>(problem.weight.sizes[1])};
}

Work forward_work_of(const auto& problem) {
  return work_of_passes(problem, 2 + gates_of(problem) + int{problem.residual.has_value()}, 1);
}

Optional signal_of(const View* view) {
  if (view == &absent_view()) return {};
  const std::size_t rank = view->sizes.size();
  return {{.image = rank > 1 ? step_of(*view, 0) : 0,
           .channel = rank > 2 ? step_of(*view, 1) : 0,
           .step = step_of(*view, rank - 1)},
          true,
          view->dtype == DType::int64};
}

Shape filtering_shape_of(const auto& problem) {
  const Signal input = signal_of(&problem.input);
  return {.images = problem.input.sizes[0],
          .channels = problem.input.sizes[1],
          .steps = problem.input.sizes[2],
          .taps = problem.weight.sizes[1],
          .dilation = problem.dilation,
          .history = history_of(problem.weight.sizes[1], problem.dilation),
          .input = input,
          .output = signal_of(&problem.output),
          .input_gate = signal_of(view_in(problem.input_gate)),
          .output_gate = signal_of(view_in(problem.output_gate)),
          .residual = signal_of(view_in(problem.residual)),
          .filters = filters_of(problem.weight, problem.bias),
          .channels_last = std::abs(input.channel) < std::abs(input.step)};
}

}  // namespace

void validate(const Causal& problem) {
  validate_filtering(problem);
  validate_sequences(problem);
  validate_indices("seq_idx", problem.seq_idx);
  validate_indices("cu_seqlens", problem.cu_seqlens);
  if (!problem.gradients) return;
  validate_gradient("bias", problem.bias, problem.gradients->bias);
  validate_gradient("input_gate", problem.input_gate, problem.gradients->input_gate);
  validate_gradient("output_gate", problem.output_gate, problem.gradients->output_gate);
}

void validate(const CausalUpdate& problem) {
  validate_filtering(problem);
  const Dims& state = problem.state.sizes;
  const i64 history = history_of(problem.weight.sizes[1], problem.dilation);
  if (state.size() != 3 || state[2] < history) {
    throw InvalidArgument("state (" + join(state) + ") must be rows x channels x (at least " + std::to_string(history) +
                          " slots)");
  }
  validate_indices("cache_seqlens", problem.cache_seqlens);
  validate_indices("state_indices", problem.state_indices);
}

Work work_of(const Causal& problem) {
  return problem.gradients ? work_of_passes(problem, 3 + 2 * gates_of(problem), 2) : forward_work_of(problem);
}
Work work_of(const CausalUpdate& problem) { return forward_work_of(problem); }

namespace causal {

i64 history_of(i64 taps, i64 dilation) {
  if (dilation < 1 || dilation > largest_dilation) {
    throw InvalidArgument("dilation must be from 1 to 2^30, but is " + std::to_string(dilation));
  }
  return span_of(taps, dilation) - 1;
}

Filters filters_of(const View& weight, const std::optional<View>& bias) {
  return {.channel = step_of(weight, 0),
          .tap = step_of(weight, 1),
          .bias = bias ? step_of(*bias, 0) : 0,
          .has_bias = bias.has_value()};
}

DType state_dtype_of(const Causal& problem) {
  if (problem.initial_states) return problem.initial_states->dtype;
  if (problem.final_states) return problem.final_states->dtype;
  if (problem.gradients && problem.gradients->initial_states) return problem.gradients->initial_states->dtype;
  return problem.input.dtype;
}

DType state_dtype_of(const CausalUpdate& problem) { return problem.state.dtype; }

Convolution shape_of(const Causal& problem) {
  Convolution shape{filtering_shape_of(problem)};
  shape.adds_input = problem.adds_input;
  shape.sequences = sequences_of(problem);
  shape.initial_states = signal_of(view_in(problem.initial_states));
  shape.final_states = signal_of(view_in(problem.final_states));
  shape.seq_idx = signal_of(view_in(problem.seq_idx));
  shape.cu_seqlens = signal_of(view_in(problem.cu_seqlens));
  if (problem.gradients) {
    shape.grad_input = signal_of(&problem.gradients->input);
    shape.grad_initial_states = signal_of(view_in(problem.gradients->initial_states));
    shape.grad_input_gate = signal_of(view_in(problem.gradients->input_gate));
    shape.grad_output_gate = signal_of(view_in(problem.gradients->output_gate));
    shape.residual = {};
  }
  return shape;
}

Update shape_of(const CausalUpdate& problem) {
  Update shape{filtering_shape_of(problem)};
  shape.rows = problem.state.sizes[0];
  shape.slots = problem.state.sizes[2];
  shape.state = signal_of(&problem.state);
  shape.cache_seqlens = signal_of(view_in(problem.cache_seqlens));
  shape.state_indices = signal_of(view_in(problem.state_indices));
  return shape;
}

}  // namespace causal
}  // namespace chanwise
