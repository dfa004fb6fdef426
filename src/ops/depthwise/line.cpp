// The text form of a depthwise problem. docs/depthwise.md lists its keys.
#include <algorithm>
#include <array>

#include "core/checked.h"
#include "core/window.h"
#include "ops/depthwise/epilogue.h"
#include "ops/depthwise/problem.h"

namespace chanwise {
namespace {

constexpr std::array<std::string_view, 4> pass_names{"forward", "grad_input", "grad_weight", "backward"};
constexpr std::array<std::string_view, 2> mode_names{"correlation", "convolution"};
constexpr std::array<std::string_view, 2> flag_names{"no", "yes"};

enum class Bias : std::uint8_t { none, per_channel, full };
constexpr std::array<std::string_view, 3> bias_names{"no", "yes", "full"};

using Scale = std::pair<std::string_view, double Epilogue::*>;
constexpr std::array scales{Scale{"alpha", &Epilogue::alpha}, Scale{"beta", &Epilogue::beta},
                            Scale{"gamma", &Epilogue::gamma}};

// One item per axis, joined by 'x'. Equal items are written once, and not at all if they are `usual`.
std::string per_axis_word(std::string_view key, const std::vector<std::string>& items, std::string_view usual) {
  const bool equal = std::ranges::count(items, items[0]) == std::ssize(items);
  if (equal && items[0] == usual) return "";
  std::string word = " " + std::string(key) + "=" + items[0];
  for (std::size_t axis = 1; axis < items.size() && !equal; ++axis) word += "x" + items[axis];
  return word;
}

std::string window_words(const Window& window) {
  std::vector<std::string> strides;
  std::vector<std::string> dilations;
  std::vector<std::string> pads;
  for (std::size_t axis = 0; axis < window.stride.size(); ++axis) {
    strides.push_back(std::to_string(window.stride[axis]));
    dilations.push_back(std::to_string(window.dilation[axis]));
    const std::int64_t before = window.pad_before[axis];
    const std::int64_t after = window.pad_after[axis];
    pads.push_back(before == after ? std::to_string(before) : join({before, after}, ':'));
  }
  return per_axis_word("stride", strides, "1") + per_axis_word("dilation", dilations, "1") +
         per_axis_word("padding", pads, "0");
}

std::string transposed_words(const Depthwise& problem) {
  std::vector<std::string> extras;
  for (const std::int64_t extra : depthwise::output_padding_of(problem)) extras.push_back(std::to_string(extra));
  return " transposed=yes" + per_axis_word("output_padding", extras, "0");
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

Window take_window(Line& line, const Dims& input, const Dims& weight, bool transposed) {
  Window window;
  if (const auto word = line.take("stride")) window.stride = word->integers();
  if (const auto word = line.take("dilation")) window.dilation = word->integers();
  if (const auto word = line.take("padding"); word && word->value != "valid") {
    if (word->value == "same" && transposed) word->fail("a transposed convolution needs its padding in numbers");
    if (word->value == "same") return with_same_padding(input, weight, window);
    for (const std::string_view item : split(word->value, 'x')) {
      const Dims ends = word->integers(item, ':');
      if (ends.size() > 2) word->fail("expected before:after on each axis");
      window.pad_before.push_back(ends[0]);
      window.pad_after.push_back(ends[ends.size() - 1]);
    }
  }
  return window;
}

template <class Enum>
Enum take_choice(Line& line, std::string_view key, Names names, Enum usual) {
  const auto word = line.take(key);
  return word ? word->one_of<Enum>(names) : usual;
}

Dims take_output_sizes(Line& line, const Dims& input, const Dims& weight, const Window& window, bool transposed) {
  const auto extra = line.take("output_padding");
  if (transposed) return depthwise_transposed_output_sizes(input, weight, window, extra ? extra->integers() : Dims{});
  if (extra) extra->fail("needs transposed=yes");
  return depthwise_output_sizes(input, weight, window);
}

Epilogue take_epilogue(Line& line) {
  Epilogue epilogue{.activation = take_choice(line, "activation", activation_names, Activation::identity),
                    .derivative = take_choice(line, "derivative", flag_names, false)};
  for (const auto& [key, scale] : scales) {
    if (const auto word = line.take(key)) epilogue.*scale = word->real();
  }
  return epilogue;
}

}  // namespace

std::string line_of(const Depthwise& problem) {
  const DType dtype = problem.input.dtype;
  const Dims& input = problem.input.sizes;
  const auto is_dense = [&](Layout layout) {
    return problem.input.strides == View::dense(dtype, input, layout).strides;
  };
  const bool last = is_dense(Layout::channels_last) && !is_dense(Layout::channels_first);
  const std::int64_t multiplier = input[1] == 0 ? 1 : problem.weight.sizes[0] / input[1];

  std::string line = "depthwise";
  if (problem.pass != Pass::forward) line += " pass=" + name_of(problem.pass, pass_names);
  line += " input=" + join(input);
  line += " filter=" + join(Dims(std::span(problem.weight.sizes).subspan(2)));
  line += window_words(expanded(problem.window, input.size() - 2));
  if (problem.padding_mode != PaddingMode::zeros) {
    line += " padding_mode=" + name_of(problem.padding_mode, padding_mode_names);
  }
  if (problem.transposed) line += transposed_words(problem);
  if (multiplier != 1) line += " multiplier=" + std::to_string(multiplier);
  if (problem.mode != Mode::correlation) line += " mode=" + name_of(problem.mode, mode_names);
  line += epilogue_words(problem);
  line += " dtype=" + name_of(dtype, dtype_names);
  if (last) line += " layout=last";
  std::vector<Operand> operands = operands_of(problem);
  if (problem.pass == Pass::backward) operands.resize(depthwise::input_gradient_slot);  // the rest repeat two views
  for (const Operand& operand : operands) {
    const Layout layout = last && operand.view != &problem.weight ? Layout::channels_last : Layout::channels_first;
    line += view_words(operand.name, *operand.view, View::dense(dtype, operand.view->sizes, layout));
  }
  return line;
}

Depthwise depthwise::parse(Line& line) {
  line.expect_keys(
      "input filter pass stride dilation padding padding_mode multiplier mode transposed output_padding bias residual "
      "activation derivative alpha beta gamma dtype layout");
  const Word sizes = line.take_required("input");
  const Dims input = sizes.integers();
  if (input.size() < 3) sizes.fail("expected batch x channels x one to three spatial sizes");
  const Word filter = line.take_required("filter");
  const auto multiplier = line.take("multiplier");
  if (multiplier && multiplier->integer() < 1) multiplier->fail("must be at least 1");
  Dims weight{checked_multiply_add(input[1], multiplier ? multiplier->integer() : 1, 0, "multiplier"), 1};
  if (filter.integers().size() + 2 != input.size()) filter.fail("needs one size for each spatial axis of the input");
  for (const std::int64_t taps : filter.integers()) weight.push_back(taps);

  const DType dtype = take_choice(line, "dtype", dtype_names, DType::float32);
  const Layout layout = take_choice(line, "layout", layout_names, Layout::channels_first);
  const bool transposed = take_choice(line, "transposed", flag_names, false);
  const Window window = take_window(line, input, weight, transposed);
  const Dims output = take_output_sizes(line, input, weight, window, transposed);
  Depthwise problem{.pass = take_choice(line, "pass", pass_names, Pass::forward),
                    .input = line.take_view("input", View::dense(dtype, input, layout)),
                    .weight = line.take_view("weight", View::dense(dtype, weight)),
                    .output = line.take_view("output", View::dense(dtype, output, layout)),
                    .window = expanded(window, input.size() - 2),
                    .mode = take_choice(line, "mode", mode_names, Mode::correlation),
                    .padding_mode = take_choice(line, "padding_mode", padding_mode_names, PaddingMode::zeros),
                    .transposed = transposed,
                    .epilogue = take_epilogue(line)};
  if (const Bias bias = take_choice(line, "bias", bias_names, Bias::none); bias != Bias::none) {
    problem.bias = line.take_view("bias", View::dense(dtype, bias == Bias::full ? output : Dims{weight[0]}, layout));
  }
  if (take_choice(line, "residual", flag_names, false)) {
    problem.residual = line.take_view("residual", View::dense(dtype, output, layout));
  }
  return problem;
}

}  // namespace chanwise
