#include "ops/norm/vector/segments.h"

#include <numeric>

namespace chanwise::norm {
namespace {

// How many runs of `length` elements a segment takes, of `available`. Whole vectors spare it a copy.
i64 runs_in_segment(i64 length, i64 available) {
  const i64 fitting = segment_length / length, unit = segment_grain / std::gcd<i64>(segment_grain, length);
  return std::min(available, fitting < unit ? fitting : fitting / unit * unit);
}

// Of the fewest equal parts that fit, in whole vectors.
i64 piece_of(i64 whole) {
  return whole <= segment_length ? whole : round_up<i64>(even_part(whole, segment_length), segment_grain);
}

}  // namespace

Segments::Segments(const Norm& problem)
    : shape(shape_of(problem)), channels_inside(has_channels_inside(problem.main.input)) {
  const i64 all_channels = std::max<i64>(shape.channels, 1), all_pixels = std::max<i64>(shape.pixels, 1);
  if (channels_inside) {
    channels = piece_of(all_channels);
    pixels = runs_in_segment(channels, all_pixels);
  } else {
    pixels = piece_of(all_pixels);
    channels = pixels < all_pixels ? 1 : runs_in_segment(pixels, all_channels);
  }
  tiles = ceil_div(shape.channels, channels);
  per_image = ceil_div(shape.pixels, pixels);
  // One task sums an image's mean.
  const bool has_whole_images = problem.mean && is_forward(problem) && per_image > 0;
  per_task = has_whole_images ? round_up(summed_segments / 2, per_image) : summed_segments;
  parts = problem.parts ? 0 : ceil_div(shape.images * per_image, per_task);
}

Segment Segments::at(i64 tile, i64 number) const {
  const i64 channel = tile * channels, pixel = number % per_image * pixels;
  return {.image = number / per_image,
          .channel = channel,
          .channels = std::min(channels, shape.channels - channel),
          .pixel = pixel,
          .pixels = std::min(pixels, shape.pixels - pixel)};
}

Image::Image(const View& view, void* data, const Segments& segments, const simd::Rows& rows)
    : view_(&view),
      data_(static_cast<std::byte*>(data)),
      kernels_(rows.of(view.dtype)),
      channels_inside_(segments.channels_inside),
      size_(size_of(view.dtype)),
      image_step_(step_of(view, 0)),
      channel_step_(step_of(view, 1)),
      pixel_step_(pixel_step_of(view)) {}

void Image::move(decltype(simd::RowKernels::load) how, const Segment& segment, void* sums) const {
  const i64 sum_bytes = kernels_.sum_bytes;
  const auto sums_from = [&](i64 element) {
    return simd::Row{static_cast<std::byte*>(sums) + element * sum_bytes, sum_bytes};
  };
  if (is_contiguous(segment)) return how(sums_from(0), {address(segment, 0, 0), size_}, segment.count());
  if (channels_inside_) {
    for (i64 pixel = 0; pixel < segment.pixels; ++pixel) {
      how(sums_from(pixel * segment.channels), {address(segment, 0, pixel), channel_step_ * size_}, segment.channels);
    }
    return;
  }
  // Pixels are evenly spaced at least within a row.
  const std::size_t last = view_->sizes.size() - 1;
  const i64 width = view_->sizes[last], step = pixel_step_.value_or(step_of(*view_, last));
  for (i64 channel = 0; channel < segment.channels; ++channel) {
    for (i64 pixel = 0, run = 0; pixel < segment.pixels; pixel += run) {
      run = std::min(segment.pixels - pixel, pixel_step_ ? segment.pixels : width - (segment.pixel + pixel) % width);
      how(sums_from(channel * segment.pixels + pixel), {address(segment, channel, pixel), step * size_}, run);
    }
  }
}

}  // namespace chanwise::norm
