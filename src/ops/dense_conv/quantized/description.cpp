// The description of a quantised convolution. docs/problem-lines.md explains its fields.
#include "chanwise/depthwise.h"
#include "core/fields.h"
#include "core/window.h"
#include "ops/dense_conv/quantized/problem.h"
#include "ops/draw.h"

namespace chanwise {
namespace {

using namespace dense_conv::quantized;

void options(Fields& fields, QuantizedConv& problem) {
  fields.window(problem.window, /*allows_same=*/true);
  fields.choice("padding_mode", problem.padding_mode, padding_mode_names);
  fields.choice("activation", problem.activation, activation_names);
}

Dims weight_sizes(Fields& fields, const Dims& known, const Dims& input) {
  if (fields.has_view("weight")) return known;
  const i64 outputs = fields.required_count("outputs", known.empty() ? std::nullopt : std::optional(known[0]), 0);
  const Dims taps = per_axis(fields.sizes("filter", sizes_from(known, 2)), 2, 1, "filter");
  const bool is_grouped = !known.empty() && known[1] != input[1];
  const i64 groups =
      fields.count("groups", is_grouped ? std::optional(input[1] / known[1]) : std::nullopt, 1).value_or(1);
  fields.require("groups", input[1] % groups == 0 && outputs % groups == 0,
                 "must divide the input's channels and the outputs");
  return {outputs, input[1] / groups, taps[0], taps[1]};
}

void shapes(Fields& fields, QuantizedConv& problem, Format format) {
  const Dims input = fields.sizes("input", problem.input.sizes);
  fields.require("input", input.size() == 4, "expected batch x channels x height x width");
  const Dims weight = weight_sizes(fields, problem.weight.sizes, input);
  if (const Field* padding = fields.find("padding"); padding != nullptr && padding->value == "same") {
    problem.window = with_same_padding(input, {input[1], 1, weight[2], weight[3]}, problem.window);
  }
  const Dims output = output_sizes(input, weight, problem.window);
  problem.window = expanded(problem.window, 2);
  fields.view("input", problem.input, format.dense(input));
  // A depthwise layer's lanes lie along its filters.
  const bool is_across = weight[1] == 1 && format.layout == Layout::channels_last;
  fields.view("weight", problem.weight,
              is_across ? dense_in_order(format.dtype, weight, {1, 2, 3, 0}) : format.dense(weight));
  fields.view("output", problem.output,
              View::dense(fields.dtype("output.dtype", problem.output, format.dtype), output, format.layout));
  if (problem.residual || fields.find("residual") != nullptr) {
    const DType dtype = fields.dtype("residual.dtype", problem.residual.value_or(View{}), DType::float32);
    fields.view("residual", problem.residual, View::dense(dtype, output, format.layout));
  }
  fields.view("padding_values", problem.padding_values, View::dense(format.dtype, {input[1]}));
  const View affine = View::dense(DType::float32, {2, weight[0]});
  fields.view("affine", problem.affine, affine);
  fields.view("rounded_affine", problem.rounded_affine, affine);
  fields.view("output_affine", problem.output_affine, affine);
}

void draw_layer(Draw& draw) {
  const bool is_depthwise = draw.form.one_in(3);
  const i64 groups = is_depthwise ? draw.channels() : draw.form.among({1, 1, 2, 3});
  draw.text << " groups=" << groups << " outputs=" << groups * (is_depthwise ? 1 : draw.channels());
  draw.text << " input=" << draw.images() << 'x' << groups * (is_depthwise ? 1 : draw.channels());
  for (int axis = 0; axis < 2; ++axis) draw.text << 'x' << draw.extent(20);
  draw.padding(draw.per_axis("filter", 2, {1, 1, 2, 3, 3, 5}));
  draw.steps("stride", 2);
  draw.steps("dilation", 2);
  if (!draw.maybe(2, "padding_values=yes")) draw.pick("padding_mode", {"zeros", "reflect", "replicate", "circular"});
  const bool is_int8 = draw.pick("dtype", {"int8", "int8", "int8", "float16", "bfloat16", "float32"}) == "int8";
  if (is_int8 && draw.maybe(4, "output.dtype=int32")) return;
  draw.pick("output.dtype", {"int8", "int8", "float16", "bfloat16", "float32"});
  if (!draw.form.one_in(8)) draw.text << " affine=yes";
  draw.maybe(3, "rounded_affine=yes");
  if (draw.maybe(3, "residual=yes")) draw.pick("residual.dtype", {"float16", "bfloat16", "float32"});
  draw.pick_activation([](Activation) { return true; });
  draw.maybe(2, "output_affine=yes");
}

}  // namespace

template <>
Description<QuantizedConv> description_of() {
  return {.name = "quantized_conv",
          .roles = roles,
          .keys =
              "input outputs filter groups stride dilation padding padding_mode padding_values affine rounded_affine "
              "residual activation output_affine output.dtype dtype layout",
          .options = options,
          .shapes = shapes,
          .draws = {draw_layer}};
}

}  // namespace chanwise
