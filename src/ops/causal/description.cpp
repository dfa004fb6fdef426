// The descriptions of causal convolution and its decoding step. docs/problem-lines.md explains their fields.
#include "core/fields.h"
#include "ops/causal/problem.h"
#include "ops/draw.h"

namespace chanwise {
namespace {

using namespace causal;

void filtering_options(Fields& fields, auto& problem) {
  fields.choice("activation", problem.activation, activation_names);
  Dims dilation{problem.dilation};
  fields.per_axis("dilation", dilation, 1);
  fields.require("dilation", dilation.size() == 1, "expected one number");
  if (dilation[0] != problem.dilation) problem.dilation = dilation[0];
}

void convolution_options(Fields& fields, Causal& problem) {
  bool backward = problem.gradients.has_value();
  fields.choice("pass", backward, direction_names);
  fields.require("pass", backward || !problem.gradients, "takes no gradients");
  if (backward) made(problem.gradients);
  filtering_options(fields, problem);
  fields.flag("adds_input", problem.adds_input);
}

// The operands that both problems have.
void filtering_shapes(Fields& fields, auto& problem, Format format) {
  const Dims input = fields.sizes("input", problem.input.sizes);
  fields.require("input", input.size() == 3, "expected batch x channels x steps");
  const i64 taps = fields.required_count("filter", size_on(problem.weight, 1), 1);
  const DType dtype = fields.dtype("weight.dtype", problem.weight, format.dtype);
  fields.view("input", problem.input, format.dense(input));
  fields.view("weight", problem.weight, View::dense(dtype, {input[1], taps}));
  fields.view("output", problem.output, format.dense(input));
  fields.view("bias", problem.bias, View::dense(dtype, {input[1]}));
  fields.view("input_gate", problem.input_gate, format.dense(input));
  fields.view("output_gate", problem.output_gate, format.dense(input));
  fields.view("residual", problem.residual, format.dense(input));
}

void indices(Fields& fields, const std::string& name, std::optional<View>& view, const Dims& sizes) {
  fields.view(name, made(view), View::dense(fields.dtype(name + ".dtype", made(view), DType::int32), sizes));
}

void flagged_indices(Fields& fields, const std::string& name, std::optional<View>& view, const Dims& sizes) {
  bool present = view.has_value();
  fields.flag(name, present);
  if (present) indices(fields, name, view, sizes);
}

void convolution_shapes(Fields& fields, Causal& problem, Format format) {
  filtering_shapes(fields, problem, format);
  const Dims& input = problem.input.sizes;
  const View& weight = problem.weight;
  const auto sequences =
      fields.count("sequences", problem.cu_seqlens ? std::optional(problem.cu_seqlens->sizes[0] - 1) : std::nullopt, 0);
  if (sequences) indices(fields, "cu_seqlens", problem.cu_seqlens, {*sequences + 1});
  flagged_indices(fields, "seq_idx", problem.seq_idx, {input[0], input[2]});

  DType dtype = state_dtype_of(problem);
  fields.choice("state.dtype", dtype, dtype_names, format.dtype);
  const i64 history = history_of(weight.sizes[1], problem.dilation);
  const View states = View::dense(dtype, {sequences.value_or(input[0]), input[1], history}, format.layout);
  fields.view("initial_states", problem.initial_states, states);
  fields.view("final_states", problem.final_states, states);
  if (auto& gradients = problem.gradients) {
    fields.view("grad_input", gradients->input, format.dense(input));
    fields.view("grad_weight", gradients->weight, View::dense(weight.dtype, weight.sizes));
    if (problem.bias) fields.view("grad_bias", made(gradients->bias), View::dense(weight.dtype, {input[1]}));
    fields.view("grad_initial_states", gradients->initial_states, states);
    if (problem.input_gate) fields.view("grad_input_gate", made(gradients->input_gate), format.dense(input));
    if (problem.output_gate) fields.view("grad_output_gate", made(gradients->output_gate), format.dense(input));
  }
}

void update_shapes(Fields& fields, CausalUpdate& problem, Format format) {
  filtering_shapes(fields, problem, format);
  const Dims& input = problem.input.sizes;
  const i64 slots = fields.required_count("slots", size_on(problem.state, 2), 0);
  const auto rows = fields.count("rows", problem.state_indices ? size_on(problem.state, 0) : std::nullopt, 0);
  format.dtype = fields.dtype("state.dtype", problem.state, format.dtype);
  fields.view("state", problem.state, format.dense({rows.value_or(input[0]), input[1], slots}));
  flagged_indices(fields, "cache_seqlens", problem.cache_seqlens, {input[0]});
  if (rows) indices(fields, "state_indices", problem.state_indices, {input[0]});
}

// Returns the history.
std::int64_t draw_causal_filter(Draw& draw) {
  draw.floating_type();
  draw.maybe(4, "weight.dtype=float32");
  draw.maybe(2, "bias=yes");
  draw.pick_activation(is_smooth);
  for (const char* operand : {"input_gate=yes", "output_gate=yes", "residual=yes"}) draw.maybe(4, operand);
  const std::int64_t taps = draw.per_axis("filter", 1, {1, 2, 3, 4, 4, 4, 7, 16, 19})[0];
  return history_of(taps, draw.form.one_in(3) ? draw.per_axis("dilation", 1, {2, 3, 4, 8, 9, 32})[0] : 1);
}

// What the depthwise kernels take.
void draw_long_filter(Draw& draw) {
  draw.input(1);
  draw.floating_type();
  draw.per_axis("filter", 1, {17, 19, 32, 51});
  draw.steps("dilation", 1);
  draw.maybe(2, "bias=yes");
  draw.maybe(2, "final_states=yes");
  if (draw.maybe(2, "pass=backward")) return;
  draw.maybe(2, "initial_states=yes");
  draw.pick_activation(is_smooth);
}

void draw_causal(Draw& draw) {
  if (draw.form.one_in(5)) return draw_long_filter(draw);
  const bool packed = draw.form.one_in(4);
  draw.text << " input=" << (packed ? 1 : draw.images()) << 'x' << draw.channels() << 'x' << draw.extent(700);
  if (packed) draw.text << " sequences=" << draw.size.between(1, 12);
  draw_causal_filter(draw);
  draw.maybe(4, "adds_input=yes");
  const bool backward = draw.maybe(2, "pass=backward");
  const bool has_ids = !packed && draw.maybe(4, "seq_idx=yes");
  if (has_ids || packed) draw.maybe(3, has_ids ? "seq_idx.dtype=int64" : "cu_seqlens.dtype=int64");
  if (draw.maybe(2, "initial_states=yes")) {
    if (backward) draw.maybe(2, "grad_initial_states=yes");
    draw.maybe(4, "state.dtype=float32");
  }
  if (!has_ids) draw.maybe(2, "final_states=yes");
}

void draw_causal_update(Draw& draw) {
  const std::int64_t batch = draw.images();
  draw.text << " input=" << batch << 'x' << draw.channels() << 'x' << draw.size.among({1, 1, 2, 7});
  const std::int64_t history = draw_causal_filter(draw);
  draw.text << " slots=" << history + draw.form.between(0, 4);
  draw.maybe(4, "state.dtype=float32");
  if (draw.maybe(2, "cache_seqlens=yes")) draw.maybe(3, "cache_seqlens.dtype=int64");
  if (draw.form.one_in(2)) {
    draw.text << " rows=" << batch + draw.size.between(0, 9);
    draw.maybe(3, "state_indices.dtype=int64");
  }
}

}  // namespace

template <>
Description<Causal> description_of() {
  return {.name = "causal",
          .roles = convolution_roles,
          .keys =
              "pass input filter dilation bias activation input_gate output_gate residual adds_input "
              "seq_idx sequences initial_states final_states grad_initial_states "
              "dtype weight.dtype state.dtype layout",
          .options = convolution_options,
          .shapes = convolution_shapes,
          .gradients = "backward",
          .draws = {draw_causal}};
}

template <>
Description<CausalUpdate> description_of() {
  return {.name = "causal_update",
          .roles = update_roles,
          .keys =
              "input filter dilation bias activation input_gate output_gate residual "
              "slots cache_seqlens rows dtype weight.dtype state.dtype layout",
          .options = filtering_options,
          .shapes = update_shapes,
          .draws = {draw_causal_update}};
}

}  // namespace chanwise
