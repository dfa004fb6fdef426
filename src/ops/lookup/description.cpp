// The descriptions of the lookups and their pyramid. docs/problem-lines.md explains their fields.
#include "core/fields.h"
#include "ops/draw.h"
#include "ops/lookup/problem.h"

namespace chanwise {
namespace {

// Levels and radii are 4 unless a line says otherwise.
void number(Fields& fields, std::string_view key, std::int64_t& value) {
  Dims values{value};
  fields.per_axis(key, values, 4);
  fields.require(key, values.size() == 1, "expected one number");
  if (values[0] != value) value = values[0];
}

// pass=backward asks for the gradients of the features, unless the line or the views name some.
void gradients(Fields& fields, std::initializer_list<std::pair<std::string_view, std::optional<View>*>> all) {
  bool given = false, named = false;
  for (const auto& [name, view] : all) {
    given = given || view->has_value();
    named = named || fields.find(name) != nullptr;
  }
  bool backward = given;
  fields.choice("pass", backward, direction_names);
  bool any = false;
  for (const auto& [name, view] : all) {
    bool present = view->has_value() || (backward && !given && !named && name != "grad_coords");
    fields.flag(name, present);
    if (present) made(*view);
    any = any || present;
  }
  fields.require("pass", backward == any, backward ? "needs a gradient to write" : "takes no gradients");
}

void gradient(Fields& fields, std::string_view name, std::optional<View>& view, const View& usual) {
  if (view) fields.view(name, *view, usual);
}

View usual_coords(Fields& fields, const View& known, DType features, const Dims& sizes) {
  const DType usual = features == DType::float64 ? features : DType::float32;
  return View::dense(fields.dtype("coords.dtype", known, usual), sizes);
}

View usual_pyramid(DType dtype, const Dims& image, const lookup::Levels& levels) {
  return View::dense(dtype, {image[0], image[1], levels.positions}, Layout::channels_last);
}

void pyramid_options(Fields& fields, Pyramid& problem) {
  fields.choice("pass", problem.backward, direction_names);
  number(fields, "levels", problem.levels);
  fields.flag("stereo", problem.stereo);
}

void pyramid_shapes(Fields& fields, Pyramid& problem, Format format) {
  const Dims input = fields.sizes("input", problem.input.sizes);
  lookup::extents_of(input, "input");
  const lookup::Levels levels = lookup::levels_of(sizes_from(input, 2), problem.levels, problem.stereo);
  fields.view("input", problem.input, format.dense(input));
  fields.view("output", problem.output, usual_pyramid(format.dtype, input, levels));
}

void lookup_options(Fields& fields, Lookup& problem) {
  gradients(fields, {{"grad_first", &problem.first_gradient},
                     {"grad_pyramid", &problem.pyramid_gradient},
                     {"grad_coords", &problem.coords_gradient}});
  fields.per_axis("second", problem.second, -1);
  number(fields, "levels", problem.levels);
  number(fields, "radius", problem.radius);
  fields.flag("stereo", problem.stereo);
  fields.choice("normalize", problem.normalize, flag_names, true);
}

void lookup_shapes(Fields& fields, Lookup& problem, Format format) {
  const Dims input = fields.sizes("input", problem.first.sizes);
  lookup::extents_of(input, "first");
  if (problem.second.size() == 1) problem.second.push_back(problem.second[0]);
  if (problem.second == sizes_from(input, 2)) problem.second = {};
  const lookup::Levels levels =
      lookup::levels_of(problem.second.empty() ? sizes_from(input, 2) : problem.second, problem.levels, problem.stereo);
  const std::int64_t taps = problem.levels * lookup::reach_of(problem.radius, problem.stereo).taps();
  const View pyramid = usual_pyramid(format.dtype, input, levels);
  const View coords =
      usual_coords(fields, problem.coords, format.dtype, {input[0], problem.stereo ? 1 : 2, input[2], input[3]});
  fields.view("first", problem.first, format.dense(input));
  fields.view("pyramid", problem.pyramid, pyramid);
  fields.view("coords", problem.coords, coords);
  fields.view("output", problem.output,
              View::dense(fields.dtype("output.dtype", problem.output, format.dtype),
                          {input[0], taps, input[2], input[3]}, format.layout));
  gradient(fields, "grad_first", problem.first_gradient, format.dense(input));
  gradient(fields, "grad_pyramid", problem.pyramid_gradient, pyramid);
  gradient(fields, "grad_coords", problem.coords_gradient, coords);
}

void volume_options(Fields& fields, VolumeLookup& problem) {
  gradients(fields, {{"grad_volume", &problem.volume_gradient}, {"grad_coords", &problem.coords_gradient}});
  number(fields, "levels", problem.levels);
  number(fields, "radius", problem.radius);
}

void volume_shapes(Fields& fields, VolumeLookup& problem, Format format) {
  const Dims input = fields.sizes("input", problem.volume.sizes);
  if (input.size() != 5 || input[2] < 0 || input[2] > 1 << 24) {
    throw InvalidArgument("volume (" + join(input) +
                          ") must be batch x groups x depth x height x width, with a depth of at most 2^24");
  }
  lookup::extents_of({input[0], input[1], input[3], input[4]}, "a slice of volume");
  lookup::levels_of({1, input[2]}, problem.levels, true);
  const std::int64_t taps = problem.levels * input[1] * lookup::reach_of(problem.radius, true).taps();
  const View coords = usual_coords(fields, problem.coords, format.dtype, {input[0], 1, input[3], input[4]});
  fields.view("volume", problem.volume, format.dense(input));
  fields.view("coords", problem.coords, coords);
  fields.view("output", problem.output, View::dense(format.dtype, {input[0], taps, input[3], input[4]}));
  gradient(fields, "grad_volume", problem.volume_gradient, format.dense(input));
  gradient(fields, "grad_coords", problem.coords_gradient, coords);
}

void draw_pyramid(Draw& draw) {
  draw.input(2);
  draw.floating_type();
  draw.pick("levels", {"1", "2", "4", "4", "6"});
  draw.maybe(3, "stereo=yes");
  draw.maybe(2, "pass=backward");
}

void draw_sampling(Draw& draw, std::initializer_list<const char*> gradients) {
  draw.floating_type();
  draw.pick("levels", {"1", "2", "3", "4", "4"});
  draw.pick("radius", {"0", "1", "2", "3", "4", "4", "6"});
  if (draw.form.one_in(5)) draw.pick("coords.dtype", {"float16", "bfloat16", "float32", "float64"});
  if (!draw.maybe(2, "pass=backward")) return;
  for (const char* name : gradients) draw.pick(name, {"yes", "yes", "no"});
}

void draw_lookup(Draw& draw) {
  const std::int64_t height = draw.extent(24);
  draw.text << " input=" << draw.images() << 'x' << draw.channels() << 'x' << height << 'x' << draw.extent(32);
  const bool stereo = draw.maybe(3, "stereo=yes");
  if (draw.form.one_in(2)) {
    const std::int64_t second_height = stereo ? height : draw.extent(40);
    draw.text << " second=" << second_height << 'x' << draw.extent(72);
  }
  draw.maybe(3, "normalize=no");
  draw.maybe(5, "output.dtype=float32");
  draw_sampling(draw, {"grad_first", "grad_pyramid", "grad_coords"});
}

void draw_volume(Draw& draw) {
  draw.text << " input=" << draw.images() << 'x' << draw.form.among({1, 1, 3, 8});
  for (const int most : {48, 12, 24}) draw.text << 'x' << draw.extent(most);
  draw_sampling(draw, {"grad_volume", "grad_coords"});
}

}  // namespace

template <>
Description<Pyramid> description_of() {
  return {.name = "pyramid",
          .roles = lookup::pyramid_roles,
          .keys = "pass input levels stereo dtype layout",
          .options = pyramid_options,
          .shapes = pyramid_shapes,
          .gradients = "backward",
          .draws = {draw_pyramid}};
}

template <>
Description<Lookup> description_of() {
  return {.name = "lookup",
          .roles = lookup::roles,
          .keys = "pass input second levels radius stereo normalize grad_first grad_pyramid grad_coords dtype layout",
          .options = lookup_options,
          .shapes = lookup_shapes,
          .gradients = "backward",
          .draws = {draw_lookup}};
}

template <>
Description<VolumeLookup> description_of() {
  return {.name = "volume_lookup",
          .roles = lookup::volume::roles,
          .keys = "pass input levels radius grad_volume grad_coords dtype layout",
          .options = volume_options,
          .shapes = volume_shapes,
          .gradients = "backward",
          .draws = {draw_volume}};
}

}  // namespace chanwise
