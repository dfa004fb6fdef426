// The text form of a depthwise problem. docs/depthwise.md lists its keys.
#include <algorithm>
#include <array>

#include "core/checked.h"
#include "core/window.h"
#include "ops/depthwise/epilogue.h"
#include "ops/depthwise/quantization.h"

namespace chanwise {
namespace {

enum class Bias : std::uint8_t { none, per_channel, full };
constexpr std::array<std::string_view, 3> bias_names{"no", "yes", "full"};

using Scale = std::pair<std::string_view, double Epilogue::*>;
constexpr std::array scales{Scale{"alpha", &Epilogue::alpha}, Scale{"beta", &Epilogue::beta},
                            Scale{"gamma", &Epilogue::gamma}};

std::string transposed_words(const Depthwise& problem) {
  return " transposed=yes" + per_axis_word("output_padding", depthwise::output_padding_of(problem), "0");
}

std::string epilogue_words(const Depthwise& problem) {
  const Epilogue& epilogue = problem.epilogue;
  std::string words;
  if (problem.bias) words += depthwise::has_full_bias(problem) ? " bias=full" : " bias=yes";
  if (problem.residual) words += " residual=yes";
  if (epilogue.activation != Activation::identity) {
    words += " activation=" + name_of(epilogue.activation, activation_names);
  }
  if (epilogue.derivative) words += " derivative=yes";
  for (const auto& [key, scale] : scales) {
    if (epilogue.*scale != 1) words += " " + std::string(key) + "=" + real_text(epilogue.*scale);
  }
  return words;
}

std::string quantization_words(const Depthwise& problem) {
  std::string words = problem.output.dtype == DType::int32 ? " output.dtype=int32" : "";
  for (const auto& [key, scale] : depthwise::scale_fields) {
    if (problem.quantization.*scale != 1)
      words += " " + std::string(key) + "=" + real_text(problem.quantization.*scale);
  }
  return words + (problem.quantization.weight_scales ? " weight_scales=yes" : "");
}

Quantization take_quantization(Line& line, std::int64_t filters) {
  Quantization quantization;
  for (const auto& [key, scale] : depthwise::scale_fields) {
    if (const auto word = line.take(key)) quantization.*scale = word->real();
  }
  if (line.take_flag("weight_scales"))
    quantization.weight_scales = line.take_view("weight_scales", View::dense(DType::float32, {filters}));
  return quantization;
}

Window take_padded_window(Line& line, const Dims& input, const Dims& weight, bool transposed) {
  if (!line.take_if("padding", "same")) return take_window(line);
  if (transposed) Word{"padding", "same"}.fail("a transposed convolution needs its padding in numbers");
  return with_same_padding(input, weight, take_window(line));
}

Dims take_output_sizes(Line& line, const Dims& input, const Dims& weight, const Window& window, bool transposed) {
  const auto extra = line.take("output_padding");
  if (transposed) return depthwise_transposed_output_sizes(input, weight, window, extra ? extra->integers() : Dims{});
  if (extra) extra->fail("needs transposed=yes");
  return depthwise_output_sizes(input, weight, window);
}

Epilogue take_epilogue(Line& line) {
  Epilogue epilogue{.activation = line.take_choice("activation", activation_names, Activation::identity),
                    .derivative = line.take_flag("derivative")};
  for (const auto& [key, scale] : scales) {
    if (const auto word = line.take(key)) epilogue.*scale = word->real();
  }
  return epilogue;
}

}  // namespace

std::string line_of(const Depthwise& problem) {
  const DType dtype = problem.input.dtype;
  const Dims& input = problem.input.sizes;
  const Layout layout = layout_of(problem.input);
  const std::int64_t multiplier = input[1] == 0 ? 1 : problem.weight.sizes[0] / input[1];

  std::string line = "depthwise";
  if (problem.pass != Pass::forward) line += " pass=" + name_of(problem.pass, convolution_pass_names);
  line += " input=" + join(input);
  line += " filter=" + join(Dims(std::span(problem.weight.sizes).subspan(2)));
  line += window_words(expanded(problem.window, input.size() - 2));
  if (problem.padding_mode != PaddingMode::zeros) {
    line += " padding_mode=" + name_of(problem.padding_mode, padding_mode_names);
  }
  if (problem.transposed) line += transposed_words(problem);
  if (multiplier != 1) line += " multiplier=" + std::to_string(multiplier);
  if (problem.mode != Mode::correlation) line += " mode=" + name_of(problem.mode, convolution_mode_names);
  line += epilogue_words(problem) + quantization_words(problem);
  if (problem.regions) line += " labels=" + name_of(problem.regions->input.dtype, dtype_names);
  line += type_words(dtype, layout);
  for (const Operand& operand : operands_of(problem)) {
    if (problem.pass == Pass::backward && operand.written && operand.name != "bias") continue;  // it repeats a view
    const Layout own =
        operand.view->sizes.size() == input.size() && operand.view != &problem.weight ? layout : Layout::channels_first;
    line += view_words(operand.name, *operand.view, View::dense(operand.view->dtype, operand.view->sizes, own));
  }
  return line;
}

Depthwise depthwise::parse(Line& line) {
  line.expect_keys(
      "input filter pass stride dilation padding padding_mode multiplier mode transposed output_padding bias residual "
      "activation derivative alpha beta gamma labels input_scale weight_scale residual_scale output_scale "
      "weight_scales dtype layout");
  const Word sizes = line.take_required("input");
  const Dims input = sizes.integers();
  if (input.size() < 3) sizes.fail("expected batch x channels x one to three spatial sizes");
  const Word filter = line.take_required("filter");
  const auto multiplier = line.take("multiplier");
  if (multiplier && multiplier->integer() < 1) multiplier->fail("must be at least 1");
  Dims weight{checked_multiply_add(input[1], multiplier ? multiplier->integer() : 1, 0, "multiplier"), 1};
  if (filter.integers().size() + 2 != input.size()) filter.fail("needs one size for each spatial axis of the input");
  for (const std::int64_t taps : filter.integers()) weight.push_back(taps);

  const DType dtype = line.take_dtype();
  const Layout layout = line.take_layout();
  const bool transposed = line.take_flag("transposed");
  const Window window = take_padded_window(line, input, weight, transposed);
  const Dims output = take_output_sizes(line, input, weight, window, transposed);
  Depthwise problem{.pass = line.take_choice("pass", convolution_pass_names, Pass::forward),
                    .input = line.take_view("input", View::dense(dtype, input, layout)),
                    .weight = line.take_view("weight", View::dense(dtype, weight)),
                    .output = line.take_view(
                        "output", View::dense(line.take_choice("output.dtype", dtype_names, dtype), output, layout)),
                    .window = expanded(window, input.size() - 2),
                    .mode = line.take_choice("mode", convolution_mode_names, Mode::correlation),
                    .padding_mode = line.take_choice("padding_mode", padding_mode_names, PaddingMode::zeros),
                    .transposed = transposed,
                    .epilogue = take_epilogue(line),
                    .quantization = take_quantization(line, weight[0])};
  if (const Bias bias = line.take_choice("bias", bias_names, Bias::none); bias != Bias::none) {
    problem.bias = line.take_view("bias", View::dense(dtype == DType::int8 ? DType::int32 : dtype,
                                                      bias == Bias::full ? output : Dims{weight[0]}, layout));
  }
  if (line.take_flag("residual")) {
    problem.residual = line.take_view("residual", View::dense(dtype, output, layout));
  }
  if (const auto word = line.take("labels")) {
    const auto labels = word->one_of<DType>(dtype_names);
    problem.regions = {.input = line.take_view("input_labels", View::dense(labels, label_sizes(input))),
                       .output = line.take_view("output_labels", View::dense(labels, label_sizes(output)))};
  }
  return problem;
}

}  // namespace chanwise
