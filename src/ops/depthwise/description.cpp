// The description of depthwise convolution. docs/depthwise.md explains its words.
#include <algorithm>
#include <array>

#include "core/checked.h"
#include "core/window.h"
#include "core/words.h"
#include "ops/depthwise/epilogue.h"
#include "ops/depthwise/quantization.h"
#include "ops/draw.h"

namespace chanwise {
namespace {

using namespace depthwise;

enum class Bias : std::uint8_t { none, per_channel, full };
constexpr std::array<std::string_view, 3> bias_names{"no", "yes", "full"};

void options(Words& words, Depthwise& problem) {
  words.choice("pass", problem.pass, convolution_pass_names);
  words.window(problem.window, /*allows_same=*/true);
  words.choice("padding_mode", problem.padding_mode, padding_mode_names);
  words.flag("transposed", problem.transposed);
  words.choice("mode", problem.mode, convolution_mode_names);
  words.choice("activation", problem.epilogue.activation, activation_names);
  words.flag("derivative", problem.epilogue.derivative);
  words.real("alpha", problem.epilogue.alpha, 1);
  words.real("beta", problem.epilogue.beta, 1);
  words.real("gamma", problem.epilogue.gamma, 1);
  for (const auto& [key, scale] : scale_fields) words.real(key, problem.quantization.*scale, 1);
}

Dims weight_sizes(Words& words, const Dims& known, const Dims& input) {
  if (words.has_view("weight")) return known;
  const Dims taps = words.sizes("filter", sizes_from(known, 2));
  words.require("filter", taps.size() + 2 == input.size(), "needs one size for each spatial axis of the input");
  const auto multiplier = words.count(
      "multiplier", known[0] > std::max<i64>(input[1], 0) ? std::optional(known[0] / input[1]) : std::nullopt, 1);
  Dims sizes{checked_multiply_add(input[1], multiplier.value_or(1), 0, "multiplier"), 1};
  for (const std::int64_t count : taps) sizes.push_back(count);
  return sizes;
}

// Settles the window, too.
Dims output_sizes(Words& words, Depthwise& problem, const Dims& input, const Dims& weight) {
  if (const Word* padding = words.find("padding"); padding != nullptr && padding->value == "same") {
    words.require("padding", !problem.transposed, "a transposed convolution needs its padding in numbers");
    problem.window = with_same_padding(input, weight, problem.window);
  }
  Dims extra = words.is_writing() ? output_padding_of(problem) : Dims{};
  words.per_axis("output_padding", extra, 0);
  words.require("output_padding", problem.transposed, "needs transposed=yes");
  const Dims output = problem.transposed ? depthwise_transposed_output_sizes(input, weight, problem.window, extra)
                                         : depthwise_output_sizes(input, weight, problem.window);
  problem.window = expanded(problem.window, input.size() - 2);
  // The problem keeps no output padding, so validation would let any pass.
  if (problem.transposed && words.has_view("output")) expect({"output", &problem.output}, problem.output.dtype, output);
  return output;
}

void shapes(Words& words, Depthwise& problem, Format format) {
  const Dims input = words.sizes("input", problem.input.sizes);
  words.require("input", input.size() >= 3, "expected batch x channels x one to three spatial sizes");
  const Dims weight = weight_sizes(words, problem.weight.sizes, input);
  const Dims output = output_sizes(words, problem, input, weight);
  words.view("input", problem.input, format.dense(input));
  words.view("weight", problem.weight, View::dense(format.dtype, weight));
  words.view("output", problem.output,
             View::dense(words.dtype("output.dtype", problem.output, format.dtype), output, format.layout));

  Bias bias = has_full_bias(problem) ? Bias::full : problem.bias ? Bias::per_channel : Bias::none;
  words.choice("bias", bias, bias_names);
  if (bias != Bias::none) {
    words.view("bias", made(problem.bias),
               View::dense(format.dtype == DType::int8 ? DType::int32 : format.dtype,
                           bias == Bias::full ? output : Dims{weight[0]}, format.layout));
  }
  words.view("residual", problem.residual, format.dense(output));
  words.view("weight_scales", problem.quantization.weight_scales, View::dense(DType::float32, {weight[0]}));
  if (problem.regions || words.find("labels") != nullptr) {
    Regions& regions = made(problem.regions);
    words.choice("labels", regions.input.dtype, dtype_names, std::nullopt);
    words.view("input_labels", regions.input, View::dense(regions.input.dtype, label_sizes(input)));
    words.view("output_labels", regions.output, View::dense(regions.input.dtype, label_sizes(output)));
  }
}

std::optional<Depthwise> in_named_pass(const Depthwise& forward, std::string_view name) {
  const auto pass = Word{"pass", std::string(name)}.one_of<Pass>(convolution_pass_names);
  if (pass == Pass::backward && !can_join_gradients(forward)) return std::nullopt;
  return in_pass(forward, pass);
}

void draw_filtering(Draw& draw, int rank) {
  draw.input(rank);
  draw.padding(rank == 3 ? draw.per_axis("filter", rank, {1, 2, 3, 3, 5, 7})
                         : draw.per_axis("filter", rank, {1, 2, 3, 3, 4, 5, 7, 7, 9, 13, 16, 21, 31, 51}));
  draw.steps("dilation", rank);
  if (draw.form.one_in(5)) draw.pick("multiplier", {"2", "3", "9"});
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
