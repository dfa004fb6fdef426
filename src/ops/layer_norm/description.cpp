// The description of a layer norm. docs/problem-lines.md explains its fields.
#include "core/fields.h"
#include "ops/draw.h"
#include "ops/layer_norm/problem.h"

namespace chanwise {
namespace {

void options(Fields& fields, LayerNorm& problem) {
  bool backward = problem.input_gradient.has_value();
  fields.choice("pass", backward, direction_names);
  fields.require("pass", backward || !problem.input_gradient, "takes no gradients");
  if (backward) made(problem.input_gradient);
  fields.real("epsilon", problem.epsilon, LayerNorm{}.epsilon);
}

void shapes(Fields& fields, LayerNorm& problem, Format format) {
  const Dims input = fields.sizes("input", problem.input.sizes);
  const View& known = layer_norm::first_parameter(problem);
  const DType parameters = fields.dtype("weight.dtype", &known == &problem.input ? View{} : known, format.dtype);
  const View channels = View::dense(parameters, {input.size() > 1 ? input[1] : 0});
  fields.view("input", problem.input, format.dense(input));
  fields.view("weight", problem.weight, channels);
  fields.view("bias", problem.bias, channels);
  fields.view("output", problem.output,
              View::dense(fields.dtype("output.dtype", problem.output, format.dtype), input, format.layout));
  if (problem.input_gradient) fields.view("grad_input", *problem.input_gradient, format.dense(input));
  fields.view("grad_weight", problem.weight_gradient, channels);
  fields.view("grad_bias", problem.bias_gradient, channels);
}

std::optional<LayerNorm> in_pass(const LayerNorm& forward, std::string_view /*pass*/) {
  LayerNorm backward = forward;
  backward.input_gradient = forward.input;
  backward.weight_gradient = forward.weight;
  backward.bias_gradient = std::exchange(backward.bias, std::nullopt);
  return backward;
}

void draw_layer_norm(Draw& draw) {
  if (draw.form.one_in(3)) {
    draw.text << " input=" << draw.images() << 'x' << draw.form.among({96, 255, 520, 1536, 4100, 20000}) << 'x'
              << draw.extent(8);
  } else {
    draw.input(static_cast<int>(draw.form.between(0, 3)));
  }
  draw.floating_type();
  draw.maybe(3, "weight.dtype=float32");
  if (draw.form.one_in(3)) draw.pick("output.dtype", {"float16", "bfloat16", "float32"});
  const bool backward = draw.maybe(2, "pass=backward");
  for (const char* operand : {"weight", backward ? "grad_bias" : "bias", backward ? "grad_weight" : nullptr}) {
    if (operand != nullptr) draw.pick(operand, {"yes", "yes", "no"});
  }
  draw.maybe(4, "epsilon=0.01");
}

}  // namespace

template <>
Description<LayerNorm> description_of() {
  return {.name = "layer_norm",
          .roles = layer_norm::roles,
          .keys = "pass input weight bias grad_weight grad_bias epsilon dtype layout",
          .options = options,
          .shapes = shapes,
          .gradients = "backward",
          .in_pass = in_pass,
          .draws = {draw_layer_norm}};
}

}  // namespace chanwise
