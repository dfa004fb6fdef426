// The descriptions of both problems. docs/problem-lines.md explains their fields.
#include "core/fields.h"
#include "core/window.h"
#include "ops/dense_conv/problem.h"
#include "ops/draw.h"

namespace chanwise {
namespace {

using namespace dense_conv;

void local_share_options(Fields& fields, LocalShare& problem) {
  fields.choice("pass", problem.pass, convolution_pass_names);
  fields.window(problem.window);
  fields.choice("mode", problem.mode, convolution_mode_names);
}

void fused_wgrad_options(Fields& fields, FusedWgrad& problem) {
  fields.window(problem.window);
  fields.real("alpha", problem.alpha, 1);
  fields.real("beta", problem.beta, 0);
}

Dims input_sizes(Fields& fields, const View& input) {
  const Dims sizes = fields.sizes("input", input.sizes);
  fields.require("input", sizes.size() == 4, "expected batch x channels x height x width");
  return sizes;
}

Dims filter_sizes(Fields& fields, const Dims& known) { return per_axis(fields.sizes("filter", known), 2, 1, "filter"); }

Dims shared_weight_sizes(Fields& fields, const LocalShare& problem, const Dims& input) {
  const Dims& known = problem.weight.sizes;
  if (fields.has_view("weight")) return known;
  const bool grouped = known.size() == 7;
  const Dims own = sizes_from(known, grouped ? 1 : 0);  // of one group
  const i64 outputs = fields.required_count("outputs", size_on(problem.output, 1), 0);
  const Dims taps = filter_sizes(fields, own.empty() ? own : Dims{own[3], own[4]});
  Dims tiles = own.empty() ? own : Dims{own[0], own[1]};
  fields.per_axis("tiles", tiles, 1);
  tiles = per_axis(tiles, 2, 1, "tiles");
  const auto groups = fields.count("groups", grouped ? std::optional(known[0]) : std::nullopt, 1);
  const i64 parts = groups.value_or(1);
  fields.require("groups", input[1] % parts == 0 && outputs % parts == 0,
                 "must divide the input's channels and the outputs");
  return sizes_from({parts, tiles[0], tiles[1], input[1] / parts, taps[0], taps[1], outputs / parts}, groups ? 0 : 1);
}

// The weight has one usual order, whatever the images' layout.
void local_share_shapes(Fields& fields, LocalShare& problem, Format format) {
  const Dims input = input_sizes(fields, problem.input);
  const Dims weight = shared_weight_sizes(fields, problem, input);
  problem.window = expanded(problem.window, 2);
  fields.view("input", problem.input, format.dense(input));
  fields.view("weight", problem.weight, View::dense(format.dtype, weight));
  fields.view("output", problem.output, format.dense(local_share_output_sizes(input, weight, problem.window)));
}

void fused_wgrad_shapes(Fields& fields, FusedWgrad& problem, Format format) {
  const Dims input = input_sizes(fields, problem.input);
  const i64 outputs = fields.required_count("outputs", size_on(problem.output, 1), 0);
  const Dims taps = filter_sizes(fields, sizes_from(problem.weight.sizes, 2));
  const Dims sizes{outputs, input[1], taps[0], taps[1]};
  problem.window = expanded(problem.window, 2);
  const View weight = View::dense(fields.dtype("weight.dtype", problem.weight, format.dtype), sizes, format.layout);
  const View factors = View::dense(fields.dtype("scale.dtype", problem.scale, format.dtype), {input[1]});
  fields.view("input", problem.input, format.dense(input));
  fields.view("weight", problem.weight, weight);
  fields.view("output", problem.output, format.dense(convolution_output_sizes(input, sizes, problem.window)));
  fields.view("scale", problem.scale, factors);
  fields.view("bias", problem.bias, factors);
  fields.view("previous", problem.previous, weight);
}

void draw_local_share(Draw& draw) {
  const std::int64_t groups = draw.form.among({1, 1, 2, 3});
  draw.text << " outputs=" << groups * draw.channels();
  if (groups > 1) draw.text << " groups=" << groups;
  const Dims tiles = draw.per_axis("tiles", 2, {1, 2, 3, 3, 4});
  const Dims stride = draw.per_axis("stride", 2, {1, 1, 2, 3});
  const Dims taps = draw.per_axis("filter", 2, {1, 2, 3, 3, 5, 7});
  const std::int64_t pad = draw.form.between(0, 2);
  draw.text << " padding=" << pad << " input=" << draw.images() << 'x' << groups * draw.channels();
  for (int axis = 0; axis < 2; ++axis) {
    const std::int64_t outputs = tiles[axis] * draw.size.between(1, 6);
    draw.text << 'x' << (outputs - 1) * stride[axis] + taps[axis] - 2 * pad + draw.size.between(0, stride[axis] - 1);
  }
  draw.floating_type();
  draw.pick("pass", {"forward", "grad_input", "grad_weight"});
  draw.maybe(5, "mode=convolution");
}

void draw_fused_wgrad(Draw& draw) {
  draw.text << " outputs=" << draw.channels();
  draw.input(2);
  draw.floating_type();
  draw.padding(draw.per_axis("filter", 2, {1, 1, 2, 3, 3, 5}));
  draw.steps("stride", 2);
  draw.steps("dilation", 2);
  draw.maybe(4, "weight.dtype=float32");
  draw.maybe(4, "scale.dtype=float32");
  if (draw.maybe(3, "alpha=0.5 beta=2")) draw.maybe(2, "previous=yes");
}

}  // namespace

template <>
Description<LocalShare> description_of() {
  return {.name = "local_share",
          .roles = local_share_roles,
          .keys = "pass input outputs filter tiles groups stride padding mode dtype layout",
          .options = local_share_options,
          .shapes = local_share_shapes,
          .gradients = "grad_input grad_weight",
          .draws = {draw_local_share}};
}

template <>
Description<FusedWgrad> description_of() {
  return {.name = "fused_wgrad",
          .roles = fused_wgrad_roles,
          .keys = "input outputs filter stride dilation padding alpha beta previous dtype layout",
          .options = fused_wgrad_options,
          .shapes = fused_wgrad_shapes,
          .draws = {draw_fused_wgrad}};
}

}  // namespace chanwise
