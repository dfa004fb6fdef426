// The descriptions of padding and sliding windows. docs/problem-lines.md explains their fields.
#include <array>
#include <cmath>

#include "core/fields.h"
#include "core/window.h"
#include "ops/draw.h"
#include "ops/gather/problem.h"

namespace chanwise {
namespace {

constexpr std::array<std::string_view, 4> mode_names{"constant", "reflect", "replicate", "circular"};
// Which axes of a sliding window's output vary faster. With the channels last, those vary fastest of all.
constexpr std::array<std::string_view, 2> innermost_names{"window", "positions"};

void pad_options(Fields& fields, Pad& problem) {
  fields.choice("pass", problem.backward, direction_names);
  fields.padding(problem.before, problem.after);
  fields.choice("mode", problem.mode, mode_names);
  fields.real("value", problem.value, std::signbit(problem.value) ? 1 : 0);  // -0 is not the usual 0
}

void window_options(Fields& fields, SlidingWindow& problem) {
  fields.choice("pass", problem.backward, direction_names);
  fields.window(problem.window);
}

// The input's sizes, from the output's.
Dims unpadded_sizes(const Pad& problem) {
  const Dims& output = problem.output.sizes;
  Dims before = signed_padding(problem.before, output.size()), after = signed_padding(problem.after, output.size());
  for (std::size_t axis = 0; axis < output.size(); ++axis) before[axis] *= -1, after[axis] *= -1;
  return pad_output_sizes(output, before, after);
}

void pad_shapes(Fields& fields, Pad& problem, Format format) {
  const bool from_output = fields.has_view("output") && !fields.has_view("input");
  const Dims input = fields.sizes("input", from_output ? unpadded_sizes(problem) : problem.input.sizes);
  fields.view("input", problem.input, format.dense(input));
  fields.view("output", problem.output, format.dense(pad_output_sizes(input, problem.before, problem.after)));
  problem.before = signed_padding(problem.before, input.size());
  problem.after = signed_padding(problem.after, input.size());
}

void window_shapes(Fields& fields, SlidingWindow& problem, Format format) {
  const Dims input = fields.sizes("input", problem.input.sizes);
  problem.window = expanded(problem.window, 2);
  const Dims output =
      sliding_window_output_sizes(input, fields.sizes("window", sizes_from(problem.output.sizes, 4)), problem.window);
  bool by_position = problem.output.strides[3] < problem.output.strides[5];
  fields.choice("innermost", by_position, innermost_names);
  const Dims order = format.layout == Layout::channels_last ? Dims{0, 4, 5, 2, 3, 1} : Dims{0, 1, 4, 5, 2, 3};
  fields.view("input", problem.input, format.dense(input));
  fields.view("output", problem.output,
              by_position ? dense_in_order(format.dtype, output, order) : format.dense(output));
}

void draw_moved_type(Draw& draw) {
  if (draw.maybe(2, "pass=backward") || draw.form.one_in(2)) return draw.floating_type();
  draw.pick("dtype", {"int8", "uint8", "int16", "int32", "int64"});
}

void draw_sliding_window(Draw& draw) {
  draw.input(2);
  draw_moved_type(draw);
  draw.padding(draw.per_axis("window", 2, {1, 2, 3, 3, 4, 7}));
  draw.steps("stride", 2);
  draw.steps("dilation", 2);
  draw.maybe(2, "innermost=positions");
}

void draw_pad(Draw& draw) {
  const auto rank = static_cast<int>(draw.form.between(1, 7));
  draw.text << " input=";
  for (int axis = 1; axis < rank; ++axis) draw.text << draw.size.between(1, rank < 5 ? 9 : 4) << 'x';
  draw.text << draw.extent(72);
  const auto amount = [&] { return draw.form.among({0, 0, 0, 0, 1, 1, 2, 3, -1}); };
  for (int axis = 0; axis < rank; ++axis) draw.text << (axis == 0 ? " padding=" : "x") << amount() << ':' << amount();
  draw_moved_type(draw);
  if (draw.pick("mode", {"constant", "reflect", "replicate", "circular"}) == "constant") draw.maybe(2, "value=3");
}

}  // namespace

template <>
Description<Pad> description_of() {
  return {.name = "pad",
          .roles = gather::roles<Pad>,
          .keys = "pass input padding mode value dtype layout",
          .options = pad_options,
          .shapes = pad_shapes,
          .gradients = "backward",
          .draws = {draw_pad}};
}

template <>
Description<SlidingWindow> description_of() {
  return {.name = "sliding_window",
          .roles = gather::roles<SlidingWindow>,
          .keys = "pass input window stride dilation padding innermost dtype layout",
          .options = window_options,
          .shapes = window_shapes,
          .gradients = "backward",
          .draws = {draw_sliding_window}};
}

}  // namespace chanwise
