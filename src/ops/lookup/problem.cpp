#include "ops/lookup/problem.h"

#include <cmath>
#include <string>

namespace chanwise {
namespace lookup {
namespace {

// Float32 coordinates tell no more places apart, and all counts within an image then fit an int.
constexpr i64 longest_axis = 1 << 24;
constexpr i64 most_pixels = 1 << 29;

void check_floating(const View& view, std::string_view name) {
  if (!is_floating(view.dtype)) throw InvalidArgument(std::string(name) + " must have a floating-point dtype");
}

Strides strides_of(const View& view) {
  const std::size_t last = view.sizes.size() - 1;
  return {step_of(view, 0), step_of(view, 1), last > 2 ? step_of(view, last - 1) : 0, step_of(view, last)};
}
Strides strides_of(const std::optional<View>& view) { return view ? strides_of(*view) : Strides{}; }

template <class Kind>
double bytes_of_operands(const Kind& problem) {
  double bytes = 0;
  for (const Operand& operand : operands_of(problem)) {
    bytes += static_cast<double>(element_count(operand.view->sizes)) * size_of(operand.view->dtype);
  }
  return bytes;
}

}  // namespace

Extents extents_of(const Dims& image, std::string_view name) {
  const auto fail = [&](const char* cause) { throw InvalidArgument(std::string(name) + " (" + join(image) + cause); };
  if (image.size() != 4) fail(") must be batch x channels x height x width");
  element_count(image, name);
  if (std::max({image[1], image[2], image[3]}) > longest_axis || image[2] * image[3] > most_pixels) {
    fail(") is too large: an image may have 2^29 pixels, and 2^24 channels, rows or columns");
  }
  return {.images = image[0],
          .channels = static_cast<int>(image[1]),
          .pixels = static_cast<int>(image[2] * image[3]),
          .width = Divisor::of(std::max(static_cast<int>(image[3]), 1))};
}

Levels levels_of(const Dims& height_and_width, std::int64_t count, bool stereo) {
  if (count < 1 || count > most_levels) {
    throw InvalidArgument("levels must be 1 to " + std::to_string(most_levels) + ", but is " + std::to_string(count));
  }
  if (height_and_width.size() != 2) throw InvalidArgument("second must be a height and a width");
  extents_of({1, 1, height_and_width[0], height_and_width[1]}, "the second image");
  Levels levels{.count = static_cast<int>(count)};
  for (int level = 0; level < count; ++level) {
    levels.at[level] = {.height = static_cast<int>(height_and_width[0] >> (stereo ? 0 : level)),
                        .width = static_cast<int>(height_and_width[1] >> level),
                        .start = levels.positions};
    levels.positions += levels.at[level].box().area();
  }
  return levels;
}

Reach reach_of(std::int64_t radius, bool stereo) {
  const int most = stereo ? 511 : 15;  // for 1,024 corners
  if (radius < 0 || radius > most) {
    throw InvalidArgument("radius must be 0 to " + std::to_string(most) + ", but is " + std::to_string(radius));
  }
  return {static_cast<int>(radius), stereo};
}

PyramidGeometry geometry_of(const Pyramid& problem) {
  return {.extents = extents_of(problem.input.sizes, "input"),
          .levels = levels_of(sizes_from(problem.input.sizes, 2), problem.levels, problem.stereo),
          .input = strides_of(problem.input),
          .output = strides_of(problem.output)};
}

Geometry geometry_of(const Lookup& problem) {
  const Extents extents = extents_of(problem.first.sizes, "first");
  const Dims second = problem.second.empty() ? sizes_from(problem.first.sizes, 2) : problem.second;
  return {.extents = extents,
          .levels = levels_of(second, problem.levels, problem.stereo),
          .scale = problem.normalize ? 1 / std::sqrt(std::max(extents.channels, 1)) : 1,
          .first = strides_of(problem.first),
          .pyramid = strides_of(problem.pyramid),
          .coords = strides_of(problem.coords),
          .output = strides_of(problem.output),
          .first_gradient = strides_of(problem.first_gradient),
          .pyramid_gradient = strides_of(problem.pyramid_gradient),
          .coords_gradient = strides_of(problem.coords_gradient)};
}

VolumeGeometry geometry_of(const VolumeLookup& problem) {
  const Dims& sizes = problem.volume.sizes;
  return {.extents = extents_of({sizes[0], sizes[1], sizes[3], sizes[4]}, "a slice of volume"),
          .levels = static_cast<int>(problem.levels),
          .depth = static_cast<int>(sizes[2]),
          .volume = strides_of(problem.volume),
          .coords = strides_of(problem.coords),
          .output = strides_of(problem.output),
          .volume_gradient = strides_of(problem.volume_gradient),
          .coords_gradient = strides_of(problem.coords_gradient),
          .volume_step = step_of(problem.volume, 2),
          .gradient_step = problem.volume_gradient ? step_of(*problem.volume_gradient, 2) : 0};
}

}  // namespace lookup

void validate(const Pyramid& problem) { lookup::check_floating(problem.input, "input"); }

void validate(const Lookup& problem) {
  lookup::check_floating(problem.first, "first");
  lookup::check_floating(problem.coords, "coords");
  const DType own = problem.first.dtype, result = problem.output.dtype;
  if (result != own && (size_of(own) != 2 || result != DType::float32)) {
    throw InvalidArgument("output must have the images' dtype, or float32 if they have 16 bits");
  }
  if (problem.stereo && !problem.second.empty() && problem.second[0] != problem.first.sizes[2]) {
    throw InvalidArgument("in stereo, the second image must have the first one's height");
  }
}

void validate(const VolumeLookup& problem) {
  lookup::check_floating(problem.volume, "volume");
  lookup::check_floating(problem.coords, "coords");
}

Work work_of(const Pyramid& problem) {
  return {.bytes = lookup::bytes_of_operands(problem),
          .multiply_adds = static_cast<double>(element_count(problem.input.sizes) * problem.levels)};
}

Work work_of(const Lookup& problem) {
  const int passes = std::max(1, int{problem.first_gradient.has_value()} + int{problem.pyramid_gradient.has_value()} +
                                     int{problem.coords_gradient.has_value()});
  const i64 corners = problem.levels * lookup::reach_of(problem.radius, problem.stereo).corners();
  return {
      .bytes = lookup::bytes_of_operands(problem),
      .multiply_adds = static_cast<double>(element_count(problem.first.sizes)) * static_cast<double>(passes * corners)};
}

Work work_of(const VolumeLookup& problem) {
  // The windows of the coarsest level hold all that is read.
  const double depth = static_cast<double>(std::max<i64>(problem.volume.sizes[2], 1));
  const double read = std::min(depth, static_cast<double>((2 * problem.radius + 2) << (problem.levels - 1)));
  const auto elements = static_cast<double>(element_count(problem.volume.sizes));
  const double unread = lookup::samples(problem) || problem.coords_gradient ? 1 - read / depth : 1;
  return {.bytes = lookup::bytes_of_operands(problem) - unread * elements * size_of(problem.volume.dtype),
          .multiply_adds = elements * read / depth + 2 * static_cast<double>(element_count(problem.output.sizes))};
}

}  // namespace chanwise
