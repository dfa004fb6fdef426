// The description of a correlation. docs/problem-lines.md explains its fields.
#include <array>

#include "core/fields.h"
#include "ops/correlation/problem.h"
#include "ops/draw.h"

namespace chanwise {
namespace {

// By the gradients that it has, as two bits.
constexpr std::array<std::string_view, 4> pass_names{"forward", "grad_first", "grad_second", "backward"};
constexpr std::array<std::string_view, 2> measure_names{"product", "difference"};

void options(Fields& fields, Correlation& problem) {
  const int given = int{problem.first_gradient.has_value()} + 2 * int{problem.second_gradient.has_value()};
  int pass = given;
  fields.choice("pass", pass, pass_names);
  fields.require("pass", (given & pass) == given, "does not write the gradient that is given");
  if ((pass & 1) != 0) made(problem.first_gradient);
  if ((pass & 2) != 0) made(problem.second_gradient);
  Comparison& comparison = problem.comparison;
  fields.per_axis("patch", comparison.patch, 1);
  fields.per_axis("patch_dilation", comparison.patch_dilation, 1);
  fields.per_axis("window", comparison.window, 1);
  fields.per_axis("stride", comparison.stride, 1);
  fields.per_axis("dilation", comparison.dilation, 1);
  fields.per_axis("padding", comparison.padding, 0);
  fields.choice("measure", comparison.measure, measure_names);
  fields.flag("mean", comparison.mean);
  Dims groups{comparison.groups};
  fields.per_axis("groups", groups, 1);
  fields.require("groups", groups.size() == 1, "must be one number");
  comparison.groups = groups[0];
  fields.flag("one_sided", comparison.one_sided);
}

void shapes(Fields& fields, Correlation& problem, Format format) {
  const Dims input = fields.sizes("input", problem.first.sizes);
  const Dims output = correlation_output_sizes(input, problem.comparison);
  problem.comparison = correlation::expanded(problem.comparison);
  const View image = format.dense(input);
  fields.view("first", problem.first, image);
  fields.view("second", problem.second, image);
  // The displacements take the place of the channels.
  const Dims order = format.layout == Layout::channels_last ? Dims{0, 3, 4, 1, 2} : Dims{0, 1, 2, 3, 4};
  fields.view("output", problem.output, dense_in_order(format.dtype, output, order));
  if (problem.first_gradient) fields.view("grad_first", *problem.first_gradient, image);
  if (problem.second_gradient) fields.view("grad_second", *problem.second_gradient, image);
}

void draw_correlation(Draw& draw) {
  draw.input(2);
  draw.floating_type();
  draw.pick("pass", {"forward", "forward", "grad_first", "grad_second", "backward"});
  draw.per_axis("patch", 2, {1, 2, 3, 5, 7, 9, 9, 21});
  for (const char* key : {"patch_dilation", "window", "stride", "dilation"}) {
    if (draw.form.one_in(4)) draw.per_axis(key, 2, {1, 2, 2, 3});
  }
  if (draw.form.one_in(3)) draw.per_axis("padding", 2, {-2, -1, 1, 4});
  draw.maybe(4, "measure=difference");
  draw.maybe(2, "mean=yes");
  if (draw.form.one_in(6)) draw.pick("groups", {"2", "4"});
  draw.maybe(6, "one_sided=yes");
}

void draw_stereo(Draw& draw) {
  const std::int64_t groups = draw.size.among({1, 2, 5});
  draw.text << " groups=" << groups << " input=" << draw.images() << 'x' << groups * draw.channels() << 'x'
            << draw.extent(24) << 'x' << draw.extent(96);
  draw.floating_type();
  draw.pick("pass", {"forward", "forward", "grad_first", "grad_second", "backward"});
  draw.pick("patch", {"1x3", "1x12", "1x17", "1x48"});
  draw.maybe(2, "mean=yes");
  if (!draw.form.one_in(4)) draw.text << " one_sided=yes";
}

}  // namespace

template <>
Description<Correlation> description_of() {
  return {
      .name = "correlation",
      .roles = correlation::roles,
      .keys =
          "pass input patch patch_dilation window stride dilation padding measure mean groups one_sided dtype layout",
      .options = options,
      .shapes = shapes,
      .gradients = "backward",
      .draws = {draw_correlation, draw_correlation, draw_stereo}};
}

}  // namespace chanwise
