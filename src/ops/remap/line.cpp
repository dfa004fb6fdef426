// The text forms of padding and sliding windows. docs/windows.md lists their keys.
#include <array>

#include "core/window.h"
#include "ops/remap/problem.h"

namespace chanwise {
namespace {

using remap::Innermost;

constexpr std::array<std::string_view, 2> innermost_names{"window", "positions"};

std::string first_words(const auto& problem) {
  return (problem.backward ? " pass=backward input=" : " input=") + join(problem.input.sizes);
}

std::string last_words(const auto& problem, const View& usual_output) {
  const View& input = problem.input;
  const Layout layout = layout_of(input);
  return type_words(input.dtype, layout) + view_words("input", input, View::dense(input.dtype, input.sizes, layout)) +
         view_words("output", problem.output, usual_output);
}

}  // namespace

std::string line_of(const Pad& problem) {
  const std::size_t rank = problem.input.sizes.size();
  std::string line = "pad" + first_words(problem);
  line += padding_word(signed_padding(problem.before, rank), signed_padding(problem.after, rank));
  if (problem.mode != PaddingMode::zeros) line += " mode=" + name_of(problem.mode, remap::mode_names);
  if (std::bit_cast<u64>(problem.value) != 0) line += " value=" + real_text(problem.value);
  return line + last_words(problem, View::dense(problem.input.dtype, problem.output.sizes, layout_of(problem.input)));
}

std::string line_of(const SlidingWindow& problem) {
  const View& output = problem.output;
  const auto dense = [&](Innermost innermost) {
    return remap::dense_windows(output.dtype, output.sizes, layout_of(problem.input), innermost);
  };
  const bool by_position = output.strides[3] < output.strides[5];
  return "sliding_window" + first_words(problem) + " window=" + join({output.sizes[4], output.sizes[5]}) +
         window_words(expanded(problem.window, 2)) + (by_position ? " innermost=positions" : "") +
         last_words(problem, dense(by_position ? Innermost::positions : Innermost::window));
}

Pad remap::parse_pad(Line& line) {
  line.expect_keys("input padding mode value pass dtype layout");
  const Dims input = line.take_required("input").integers();
  const DType dtype = line.take_dtype();
  const Layout layout = line.take_layout();
  const Window window = take_window(line);
  const auto value = line.take("value");
  const Dims output = pad_output_sizes(input, window.pad_before, window.pad_after);
  return {.backward = line.take_choice("pass", direction_names, false),
          .input = line.take_view("input", View::dense(dtype, input, layout)),
          .output = line.take_view("output", View::dense(dtype, output, layout)),
          .before = signed_padding(window.pad_before, input.size()),
          .after = signed_padding(window.pad_after, input.size()),
          .mode = line.take_choice("mode", mode_names, PaddingMode::zeros),
          .value = value ? value->real() : 0};
}

SlidingWindow remap::parse_sliding_window(Line& line) {
  line.expect_keys("input window stride dilation padding innermost pass dtype layout");
  const Dims input = line.take_required("input").integers();
  const DType dtype = line.take_dtype();
  const Layout layout = line.take_layout();
  const Window window = expanded(take_window(line), 2);
  const Dims output = sliding_window_output_sizes(input, line.take_required("window").integers(), window);
  const Innermost innermost = line.take_choice("innermost", innermost_names, Innermost::window);
  return {.backward = line.take_choice("pass", direction_names, false),
          .input = line.take_view("input", View::dense(dtype, input, layout)),
          .output = line.take_view("output", dense_windows(dtype, output, layout, innermost)),
          .window = window};
}

}  // namespace chanwise
