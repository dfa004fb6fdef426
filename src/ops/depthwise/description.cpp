// The description of depthwise convolution. docs/problem-lines.md explains its fields.
#include <algorithm>
#include <array>

#include "core/checked.h"
#include "core/fields.h"
#include "core/window.h"
#include "ops/depthwise/epilogue.h"
#include "ops/depthwise/quantization.h"
#include "ops/draw.h"

namespace chanwise {
namespace {

using namespace depthwise;

enum class Bias : std::uint8_t { none, per_channel, full };
constexpr std::array<std::string_view, 3> bias_names{"no", "yes", "full"};

void options(Fields& fields, Depthwise& problem) {
  fields.choice("pass", problem.pass, convolution_pass_names);
  fields.window(problem.window, /*allows_same=*/true);
  fields.choice("padding_mode", problem.padding_mode, padding_mode_names);
  fields.flag("transposed", problem.transposed);
  fields.choice("mode", problem.mode, convolution_mode_names);
  fields.choice("activation", problem.epilogue.activation, activation_names);
  fields.flag("derivative", problem.epilogue.derivative);
  fields.real("alpha", problem.epilogue.alpha, 1);
  fields.real("beta", problem.epilogue.beta, 1);
  fields.real("gamma", problem.epilogue.gamma, 1);
  for (const auto& [key, scale] : scale_fields) fields.real(key, problem.quantization.*scale, 1);
}

Dims weight_sizes(Fields& fields, const Dims& known, const Dims& input) {
  if (fields.has_view("weight")) return known;
  const Dims taps = fields.sizes("filter", sizes_from(known, 2));
  fields.require("filter", taps.size() + 2 == input.size(), "needs one size for each spatial axis of the input");
  const auto multiplier = fields.count(
      "multiplier", known[0] > std::max<i64>(input[1], 0) ? std::optional(known[0] / input[1]) : std::nullopt, 1);
  Dims sizes{checked_multiply_add(input[1], multiplier.value_or(1), 0, "multiplier"), 1};
  for (const std::int64_t count : taps) sizes.push_back(count);
  return sizes;
}

// Settles the window, too.
Dims output_sizes(Fields& fields, Depthwise& problem, const Dims& input, const Dims& weight) {
  if (const Field* padding = fields.find("padding"); padding != nullptr && padding->value == "same") {
    fields.require("padding", !problem.transposed, "a transposed convolution needs its padding in numbers");
    problem.window = with_same_padding(input, weight, problem.window);
  }
  Dims extra = fields.is_writing() ? output_padding_of(problem) : Dims{};
  fields.per_axis("output_padding", extra, 0);
  fields.require("output_padding", problem.transposed, "needs transposed=yes");
  const Dims output = problem.transposed ? depthwise_transposed_output_sizes(input, weight, problem.window, extra)
                                         : depthwise_output_sizes(input, weight, problem.window);
  problem.window = expanded(problem.window, input.size() - 2);
  // The problem keeps no output padding, so validation would let any pass.
  if (problem.transposed && fields.has_view("output"))
    expect({"output", &problem.output}, problem.output.dtype, output);
  return output;
}

void shapes(Fields& fields, Depthwise& problem, Format format) { list_operands(fields, problem, format, false, false); }

std::optional<Depthwise> in_named_pass(const Depthwise& forward, std::string_view name) {
  const auto pass = Field{"pass", std::string(name)}.one_of<Pass>(convolution_pass_names);
  if (pass == Pass::backward && !can_join_gradients(forward) && !can_pair_gradients(forward)) return std::nullopt;
  return in_pass(forward, pass);
}

void draw_filtering(Draw& draw, int rank) {
  draw.input(rank);
  draw.padding(rank == 3 ? draw.per_axis("filter", rank, {1, 2, 3, 3, 5, 7})
                         : draw.per_axis("filter", rank, {1, 2, 3, 3, 4, 5, 7, 7, 9, 13, 16, 21, 31, 51}));
  draw.steps("dilation", rank);
  if (draw.form.one_in(5)) draw.pick("multiplier", {"2", "3", "9", "17"});
  draw.maybe(6, "mode=convolution");
}

void draw_strided_filtering(Draw& draw) {
  const int rank = draw.form.among({1, 2, 2, 2, 3});
  draw_filtering(draw, rank);
  draw.steps("stride", rank);
  if (draw.maybe(6, "transposed=yes")) {
    draw.maybe(4, "output_padding=1");
  } else if (draw.form.one_in(5)) {
    draw.pick("padding_mode", {"reflect", "replicate", "circular"});
  }
}

void draw_pass_and_epilogue(Draw& draw) {
  draw.floating_type();
  const std::string_view pass = draw.pick("pass", {"forward", "forward", "grad_input", "grad_weight", "backward"});
  if (pass != "forward" || draw.form.one_in(2)) {
    if (pass != "grad_input") draw.maybe(2, "bias=yes");
    return;
  }
  draw.pick("bias", {"no", "yes", "full"});
  draw.maybe(2, "residual=yes");
  draw.maybe(3, "alpha=0.5 beta=-2 gamma=1.25");
  if (is_smooth(draw.pick_activation([](Activation) { return true; }))) draw.maybe(3, "derivative=yes");
}

void draw_depthwise(Draw& draw) {
  draw_strided_filtering(draw);
  draw_pass_and_epilogue(draw);
}

void draw_regions(Draw& draw) {
  draw_filtering(draw, 2);
  draw.pick("labels", {"uint8", "int32"});
  draw_pass_and_epilogue(draw);
}

void draw_quantized(Draw& draw) {
  draw_strided_filtering(draw);
  draw.text << " dtype=int8";
  draw.maybe(2, "bias=yes");
  if (draw.maybe(4, "output.dtype=int32")) return;
  draw.text << " input_scale=0.0625 weight_scale=0.015625";
  draw.pick("output_scale", {"0.25", "1"});
  draw.pick_activation(takes_int8);
  draw.maybe(2, "weight_scales=yes");
  draw.maybe(3, "residual=yes residual_scale=0.125");
}

}  // namespace

void depthwise::list_operands(Fields& fields, Depthwise& problem, Format format, bool halves_input,
                              bool halves_output) {
  const Dims input = fields.sizes("input", problem.input.sizes);
  fields.require("input", input.size() >= 3, "expected batch x channels x one to three spatial sizes");
  Dims filtered = input;
  if (halves_input) filtered[1] /= 2;
  const Dims weight = weight_sizes(fields, problem.weight.sizes, filtered);
  Dims output = output_sizes(fields, problem, filtered, weight);
  if (halves_output) output[1] /= 2;
  fields.view("input", problem.input, format.dense(input));
  fields.view("weight", problem.weight, View::dense(format.dtype, weight));
  fields.view("output", problem.output,
              View::dense(fields.dtype("output.dtype", problem.output, format.dtype), output, format.layout));

  Bias bias = has_full_bias(problem) ? Bias::full : problem.bias ? Bias::per_channel : Bias::none;
  fields.choice("bias", bias, bias_names);
  if (bias != Bias::none) {
    fields.view("bias", made(problem.bias),
                View::dense(format.dtype == DType::int8 ? DType::int32 : format.dtype,
                            bias == Bias::full ? output : Dims{weight[0]}, format.layout));
  }
  fields.view("residual", problem.residual, format.dense(output));
  fields.view("weight_scales", problem.quantization.weight_scales, View::dense(DType::float32, {weight[0]}));
  if (problem.regions || fields.find("labels") != nullptr) {
    Regions& regions = made(problem.regions);
    fields.choice("labels", regions.input.dtype, dtype_names, std::nullopt);
    fields.view("input_labels", regions.input, View::dense(regions.input.dtype, label_sizes(input)));
    fields.view("output_labels", regions.output, View::dense(regions.input.dtype, label_sizes(output)));
  }
}

template <>
Description<Depthwise> description_of() {
  return {.name = "depthwise",
          .roles = roles,
          .keys =
              "pass input filter stride dilation padding padding_mode transposed output_padding multiplier mode bias "
              "residual activation derivative alpha beta gamma output.dtype input_scale weight_scale residual_scale "
              "output_scale weight_scales labels dtype layout",
          .options = options,
          .shapes = shapes,
          .gradients = "grad_input grad_weight backward",
          .in_pass = in_named_pass,
          .draws = {draw_depthwise, draw_depthwise, draw_depthwise, draw_depthwise, draw_depthwise, draw_depthwise,
                    draw_quantized, draw_regions}};
}

}  // namespace chanwise
