// The text forms of both problems. docs/local-share.md and docs/fused-wgrad.md list their keys.
#include "core/window.h"
#include "ops/mixing/problem.h"

namespace chanwise {
namespace {

// A local-share weight has one usual order, whatever the images' layout.
std::string operand_words(const std::vector<Operand>& operands) {
  const View& input = *operands[mixing::input_slot].view;
  const Layout layout = layout_of(input);
  std::string words = type_words(input.dtype, layout);
  for (const auto& [name, view, written] : operands) {
    if (view == &absent_view()) continue;
    if (view->dtype != input.dtype && (name == "weight" || name == "scale")) {
      words += " " + std::string(name) + ".dtype=" + name_of(view->dtype, dtype_names);
    }
    const Layout own = view->sizes.size() == input.sizes.size() ? layout : Layout::channels_first;
    words += view_words(name, *view, View::dense(view->dtype, view->sizes, own));
  }
  return words;
}

Dims take_image(Line& line) {
  const Word word = line.take_required("input");
  if (word.integers().size() != 4) word.fail("expected batch x channels x height x width");
  return word.integers();
}

Dims take_filter(Line& line) { return per_axis(line.take_required("filter").integers(), 2, 1, "filter"); }

}  // namespace

std::string line_of(const LocalShare& problem) {
  const mixing::Mixing full = mixing::mixing_of(problem);
  const Dims& weight = full.weight.sizes;
  std::string line = "local_share";
  if (problem.pass != Pass::forward) line += " pass=" + name_of(problem.pass, convolution_pass_names);
  line += " input=" + join(problem.input.sizes) + " outputs=" + std::to_string(problem.output.sizes[1]);
  line += " filter=" + join({weight[4], weight[5]}) + per_axis_word("tiles", {weight[1], weight[2]}, "1");
  if (problem.weight.sizes.size() == weight.size()) line += " groups=" + std::to_string(weight[0]);
  line += window_words(full.window);
  if (problem.mode != Mode::correlation) line += " mode=" + name_of(problem.mode, convolution_mode_names);
  return line + operand_words(operands_of(problem));
}

std::string line_of(const FusedWgrad& problem) {
  const Dims& weight = problem.weight.sizes;
  std::string line = "fused_wgrad input=" + join(problem.input.sizes) + " outputs=" + std::to_string(weight[0]);
  line += " filter=" + join({weight[2], weight[3]}) + window_words(expanded(problem.window, 2));
  if (problem.alpha != 1) line += " alpha=" + real_text(problem.alpha);
  if (problem.beta != 0) line += " beta=" + real_text(problem.beta);
  if (problem.previous) line += " previous=yes";
  return line + operand_words(operands_of(problem));
}

LocalShare mixing::parse_local_share(Line& line) {
  line.expect_keys("input outputs filter tiles groups stride padding mode pass dtype layout");
  const Dims input = take_image(line);
  const std::int64_t outputs = line.take_required("outputs").integer();
  const Dims taps = take_filter(line);
  const Dims tiles = per_axis(line.take_integers("tiles"), 2, 1, "tiles");
  const auto grouped = line.take("groups");
  const std::int64_t groups = grouped ? grouped->integer() : 1;
  if (grouped && (groups < 1 || input[1] % groups != 0 || outputs % groups != 0)) {
    grouped->fail("must divide the input's channels and the outputs");
  }
  Dims weight = grouped ? Dims{groups} : Dims{};
  for (const std::int64_t size : {tiles[0], tiles[1], input[1] / groups, taps[0], taps[1], outputs / groups}) {
    weight.push_back(size);
  }
  const Window window = expanded(take_window(line), 2);
  const Dims output = local_share_output_sizes(input, weight, window);
  const DType dtype = line.take_dtype();
  const Layout layout = line.take_layout();
  return {.pass = line.take_choice("pass", convolution_pass_names, Pass::forward),
          .input = line.take_view("input", View::dense(dtype, input, layout)),
          .weight = line.take_view("weight", View::dense(dtype, weight)),
          .output = line.take_view("output", View::dense(dtype, output, layout)),
          .window = window,
          .mode = line.take_choice("mode", convolution_mode_names, Mode::correlation)};
}

FusedWgrad mixing::parse_fused_wgrad(Line& line) {
  line.expect_keys("input outputs filter stride dilation padding alpha beta previous dtype layout");
  const Dims input = take_image(line);
  const std::int64_t outputs = line.take_required("outputs").integer();
  const Dims taps = take_filter(line);
  const Dims sizes{outputs, input[1], taps[0], taps[1]};
  const Window window = expanded(take_window(line), 2);
  const DType dtype = line.take_dtype();
  const Layout layout = line.take_layout();
  const View weight = View::dense(line.take_choice("weight.dtype", dtype_names, dtype), sizes, layout);
  const View factors = View::dense(line.take_choice("scale.dtype", dtype_names, dtype), {input[1]});
  FusedWgrad problem{
      .input = line.take_view("input", View::dense(dtype, input, layout)),
      .weight = line.take_view("weight", weight),
      .output = line.take_view("output", View::dense(dtype, convolution_output_sizes(input, sizes, window), layout)),
      .scale = line.take_view("scale", factors),
      .bias = line.take_view("bias", factors),
      .window = window};
  if (line.take_flag("previous")) problem.previous = line.take_view("previous", weight);
  if (const auto word = line.take("alpha")) problem.alpha = word->real();
  if (const auto word = line.take("beta")) problem.beta = word->real();
  return problem;
}

}  // namespace chanwise
