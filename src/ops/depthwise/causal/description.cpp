// The descriptions of causal convolution and its decoding step. docs/causal.md explains their words.
#include "core/words.h"
#include "ops/depthwise/causal/problem.h"
#include "ops/draw.h"

namespace chanwise {
namespace {

using namespace depthwise::causal;

void convolution_options(Words& words, Causal& problem) {
  bool backward = problem.gradients.has_value();
  words.choice("pass", backward, direction_names);
  words.require("pass", backward || !problem.gradients, "takes no gradients");
  if (backward) made(problem.gradients);
  words.choice("activation", problem.activation, activation_names);
}

void update_options(Words& words, CausalUpdate& problem) {
  words.choice("activation", problem.activation, activation_names);
}

// The operands that both problems have.
void filtering_shapes(Words& words, auto& problem, Format format) {
  const Dims input = words.sizes("input", problem.input.sizes);
  words.require("input", input.size() == 3, "expected batch x channels x steps");
  const i64 taps = words.required_count("filter", size_on(problem.weight, 1), 1);
  const DType dtype = words.dtype("weight.dtype", problem.weight, format.dtype);
  words.view("input", problem.input, format.dense(input));
  words.view("weight", problem.weight, View::dense(dtype, {input[1], taps}));
  words.view("output", problem.output, format.dense(input));
  words.view("bias", problem.bias, View::dense(dtype, {input[1]}));
}

void indices(Words& words, const std::string& name, std::optional<View>& view, const Dims& sizes) {
  words.view(name, made(view), View::dense(words.dtype(name + ".dtype", made(view), DType::int32), sizes));
}

void flagged_indices(Words& words, const std::string& name, std::optional<View>& view, const Dims& sizes) {
  bool present = view.has_value();
  words.flag(name, present);
  if (present) indices(words, name, view, sizes);
}

void convolution_shapes(Words& words, Causal& problem, Format format) {
  filtering_shapes(words, problem, format);
  const Dims& input = problem.input.sizes;
  const View& weight = problem.weight;
  const auto sequences =
      words.count("sequences", problem.cu_seqlens ? std::optional(problem.cu_seqlens->sizes[0] - 1) : std::nullopt, 0);
  if (sequences) indices(words, "cu_seqlens", problem.cu_seqlens, {*sequences + 1});
  flagged_indices(words, "seq_idx", problem.seq_idx, {input[0], input[2]});

  DType dtype = state_dtype_of(problem);
  words.choice("state.dtype", dtype, dtype_names, format.dtype);
  const View states = View::dense(dtype, {sequences.value_or(input[0]), input[1], weight.sizes[1] - 1}, format.layout);
  words.view("initial_states", problem.initial_states, states);
  words.view("final_states", problem.final_states, states);
  if (auto& gradients = problem.gradients) {
    words.view("grad_input", gradients->input, format.dense(input));
    words.view("grad_weight", gradients->weight, View::dense(weight.dtype, weight.sizes));
    if (problem.bias) words.view("grad_bias", made(gradients->bias), View::dense(weight.dtype, {input[1]}));
    words.view("grad_initial_states", gradients->initial_states, states);
  }
}

void update_shapes(Words& words, CausalUpdate& problem, Format format) {
  filtering_shapes(words, problem, format);
  const Dims& input = problem.input.sizes;
  const i64 slots = words.required_count("slots", size_on(problem.state, 2), 0);
  const auto rows = words.count("rows", problem.state_indices ? size_on(problem.state, 0) : std::nullopt, 0);
  format.dtype = words.dtype("state.dtype", problem.state, format.dtype);
  words.view("state", problem.state, format.dense({rows.value_or(input[0]), input[1], slots}));
  flagged_indices(words, "cache_seqlens", problem.cache_seqlens, {input[0]});
  if (rows) indices(words, "state_indices", problem.state_indices, {input[0]});
}

// Returns the taps.
std::int64_t draw_causal_filter(Draw& draw) {
  draw.floating_type();
  draw.maybe(4, "weight.dtype=float32");
  draw.maybe(2, "bias=yes");
  draw.pick_activation(is_smooth);
  return draw.per_axis("filter", 1, {1, 2, 3, 4, 4, 4, 7, 16, 19})[0];
}

void draw_causal(Draw& draw) {
  const bool packed = draw.form.one_in(4);
  draw.text << " input=" << (packed ? 1 : draw.images()) << 'x' << draw.channels() << 'x' << draw.extent(700);
  if (packed) draw.text << " sequences=" << draw.size.between(1, 12);
  draw_causal_filter(draw);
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
  const std::int64_t taps = draw_causal_filter(draw);
  draw.text << " slots=" << taps + draw.form.between(-1, 3);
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
              "pass input filter bias activation seq_idx sequences initial_states final_states grad_initial_states "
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
          .keys = "input filter bias activation slots cache_seqlens rows dtype weight.dtype state.dtype layout",
          .options = update_options,
          .shapes = update_shapes,
          .draws = {draw_causal_update}};
}

}  // namespace chanwise
