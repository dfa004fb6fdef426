// The descriptions of the gates. docs/problem-lines.md explains their fields.
#include "core/fields.h"
#include "ops/draw.h"
#include "ops/gate/problem.h"

namespace chanwise {
namespace {

void pass_field(Fields& fields, auto& problem) {
  bool backward = problem.input_gradient.has_value();
  fields.choice("pass", backward, direction_names);
  fields.require("pass", backward || !problem.input_gradient, "takes no gradients");
  if (backward) made(problem.input_gradient);
}

void gate_options(Fields& fields, Gate& problem) {
  pass_field(fields, problem);
  if (problem.input_gradient) made(problem.gate_gradient);
  fields.choice("activation", problem.activation, activation_names);
}

void gate_shapes(Fields& fields, Gate& problem, Format format) {
  const Dims input = fields.sizes("input", problem.input.sizes);
  const bool is_usual = fields.is_writing() ? problem.gate.sizes == input : fields.find("gate") == nullptr;
  const Dims& known = problem.gate.sizes;
  const Dims gate_sizes = !is_usual ? fields.sizes("gate", known) : known.empty() ? input : known;
  const View gate = View::dense(fields.dtype("gate.dtype", problem.gate, format.dtype), gate_sizes, format.layout);
  const DType residual = fields.dtype("residual.dtype", problem.residual.value_or(View{}), format.dtype);
  const DType common = gate.dtype == format.dtype && residual == format.dtype ? format.dtype : DType::float32;
  fields.view("input", problem.input, format.dense(input));
  fields.view("gate", problem.gate, gate);
  fields.view("residual", problem.residual, View::dense(residual, input, format.layout));
  fields.view("output", problem.output,
              View::dense(fields.dtype("output.dtype", problem.output, common), input, format.layout));
  if (problem.input_gradient) fields.view("grad_input", *problem.input_gradient, format.dense(input));
  if (problem.gate_gradient) fields.view("grad_gate", *problem.gate_gradient, gate);
}

std::optional<Gate> gate_in_pass(const Gate& forward, std::string_view /*pass*/) {
  Gate backward = forward;
  backward.residual.reset();
  backward.input_gradient = forward.input;
  backward.gate_gradient = forward.gate;
  return backward;
}

void glu_options(Fields& fields, Glu& problem) {
  pass_field(fields, problem);
  fields.choice("activation", problem.activation, activation_names, Glu{}.activation);
  fields.flag("gate_first", problem.gate_first);
}

void glu_shapes(Fields& fields, Glu& problem, Format format) {
  const Dims input = fields.sizes("input", problem.input.sizes);
  Dims output = input;
  output[1] /= 2;
  fields.view("input", problem.input, format.dense(input));
  fields.view("output", problem.output, format.dense(output));
  if (problem.input_gradient) fields.view("grad_input", *problem.input_gradient, format.dense(input));
}

// The gate is an exact operand, so its slope is certain even at a kink.
void draw_activation(Draw& draw) {
  draw.pick_activation([](Activation /*activation*/) { return true; });
  draw.floating_type();
}

Dims draw_sizes(Draw& draw, std::int64_t channels) {
  Dims sizes{draw.images(), channels};
  const std::int64_t rank = draw.form.between(0, 3);
  for (int axis = 0; axis < rank; ++axis) sizes.push_back(draw.extent(rank == 1 ? 700 : 48 / rank));
  draw.text << " input=" << join(sizes);
  return sizes;
}

void draw_gate(Draw& draw) {
  Dims gate = draw_sizes(draw, draw.channels());
  const unsigned shared = draw.form.among({0U, ~3U, ~3U, ~2U, 2U, 9U});  // a bit for each axis
  for (std::size_t axis = 0; axis < gate.size(); ++axis) gate[axis] = (shared >> axis & 1) != 0 ? 1 : gate[axis];
  draw.text << " gate=" << join(gate);
  draw_activation(draw);
  draw.maybe(4, "gate.dtype=float32");
  if (!draw.maybe(2, "pass=backward") && draw.maybe(2, "residual=yes")) draw.maybe(3, "residual.dtype=float32");
}

void draw_glu(Draw& draw) {
  draw_sizes(draw, 2 * draw.channels());
  draw_activation(draw);
  draw.maybe(2, "gate_first=yes");
  draw.maybe(2, "pass=backward");
}

}  // namespace

template <>
Description<Gate> description_of() {
  return {.name = "gate",
          .roles = gate::roles,
          .keys = "pass input gate residual activation dtype layout",
          .options = gate_options,
          .shapes = gate_shapes,
          .gradients = "backward",
          .in_pass = gate_in_pass,
          .draws = {draw_gate}};
}

template <>
Description<Glu> description_of() {
  return {.name = "glu",
          .roles = gate::glu_roles,
          .keys = "pass input activation gate_first dtype layout",
          .options = glu_options,
          .shapes = glu_shapes,
          .gradients = "backward",
          .draws = {draw_glu}};
}

}  // namespace chanwise
