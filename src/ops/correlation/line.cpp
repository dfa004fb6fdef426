// The text form of a correlation. docs/correlation.md lists its keys.
#include <array>

#include "ops/correlation/problem.h"

namespace chanwise {
namespace {

// By the gradients that it has, as two bits.
constexpr std::array<std::string_view, 4> pass_names{"forward", "grad_first", "grad_second", "backward"};
constexpr std::array<std::string_view, 2> measure_names{"product", "difference"};

struct List {
  std::string_view key;
  Dims Comparison::* values;
  std::string_view usual;
};
constexpr auto lists = std::to_array<List>({{"patch", &Comparison::patch, "1"},
                                            {"patch_dilation", &Comparison::patch_dilation, "1"},
                                            {"window", &Comparison::window, "1"},
                                            {"stride", &Comparison::stride, "1"},
                                            {"dilation", &Comparison::dilation, "1"},
                                            {"padding", &Comparison::padding, "0"}});

}  // namespace

View correlation::dense_volume(DType dtype, const Dims& sizes, Layout layout) {
  return layout == Layout::channels_last ? dense_in_order(dtype, sizes, {0, 3, 4, 1, 2}) : View::dense(dtype, sizes);
}

std::string line_of(const Correlation& problem) {
  const Comparison full = correlation::expanded(problem.comparison);
  const DType dtype = problem.first.dtype;
  const Layout layout = layout_of(problem.first);
  const int pass = int{problem.first_gradient.has_value()} + 2 * int{problem.second_gradient.has_value()};
  std::string line = pass == 0 ? "correlation" : "correlation pass=" + name_of(pass, pass_names);
  line += " input=" + join(problem.first.sizes);
  for (const auto& [key, values, usual] : lists) line += per_axis_word(key, full.*values, usual);
  if (full.measure != Measure::product) line += " measure=" + name_of(full.measure, measure_names);
  if (full.mean) line += " mean=yes";
  line += type_words(dtype, layout);
  for (const auto& [name, view, written] : operands_of(problem)) {
    if (view == &absent_view()) continue;
    line += view_words(name, *view,
                       (view == &problem.output ? correlation::dense_volume : View::dense)(dtype, view->sizes, layout));
  }
  return line;
}

Correlation correlation::parse(Line& line) {
  line.expect_keys("input patch patch_dilation window stride dilation padding measure mean pass dtype layout");
  const Dims input = line.take_required("input").integers();
  Comparison comparison{.measure = line.take_choice("measure", measure_names, Measure::product),
                        .mean = line.take_flag("mean")};
  for (const List& list : lists) comparison.*list.values = line.take_integers(list.key);
  const Dims output = correlation_output_sizes(input, comparison);
  const DType dtype = line.take_dtype();
  const Layout layout = line.take_layout();
  const View image = View::dense(dtype, input, layout);
  Correlation problem{.first = line.take_view("first", image),
                      .second = line.take_view("second", image),
                      .output = line.take_view("output", dense_volume(dtype, output, layout)),
                      .comparison = expanded(comparison)};
  const int pass = line.take_choice("pass", pass_names, 0);
  if ((pass & 1) != 0) problem.first_gradient = line.take_view("grad_first", image);
  if ((pass & 2) != 0) problem.second_gradient = line.take_view("grad_second", image);
  return problem;
}

}  // namespace chanwise
