// The lookup in a stored volume, and its gradients. A *line* is one group of one pixel, along the depth.
// Tiles:  thread = one level of a line. For the volume's gradient, LANES threads share a line, and for the
//         coordinates', a thread has a whole pixel.
// Limits: none.
#include "ops/lookup/pixel.cuh"

namespace chanwise::lookup {

/// Calls `body(image, pixel, layer, lane)` for `layers` x LANES threads of each pixel.
template <class Body>
__device__ inline void for_pixels(const Extents& extents, i64 layers, const Body& body) {
  const i64 count = extents.images * layers * extents.pixels * LANES, threads = i64{block_count()} * thread_count();
  for (i64 next = i64{block_index()} * thread_count() + thread_index(); next < count; next += threads) {
    i64 rest = next / LANES;
    const Point pixel = extents.pixel(static_cast<int>(take_from(rest, extents.pixels)));
    const auto layer = static_cast<int>(take_from(rest, layers));
    body(rest, pixel, layer, static_cast<int>(next % LANES));
  }
}

/// One level of a line.
struct Line {
  const VolumeGeometry& geometry;
  i64 image;
  Point pixel;
  int group;
  int level;
  Aim<Wide> aim;

  [[nodiscard]] __device__ Sampler<Sum> sampler() const { return Sampler<Sum>::of(reach(), aim, level); }
  [[nodiscard]] __device__ int left() const { return reach().window(aim.centre(), level).left; }
  [[nodiscard]] __device__ Sum share() const { return 1 / static_cast<Sum>(1 << level); }

  [[nodiscard]] __device__ Sum corner(const Element* volume, int i) const {
    const int place = left() + i;
    if (place < 0 || place >= geometry.depth >> level) return 0;
    const Element* const line = volume + geometry.volume.of(image, pixel) + group * geometry.volume.channel;
    Sum sum = 0;
    for (int depth = place << level; depth < (place + 1) << level; ++depth) {
      sum += share() * widen(load_global(line + depth * geometry.volume_step));
    }
    return sum;
  }

  [[nodiscard]] __device__ i64 tap_offset(int tap) const {
    const i64 channel = (i64{level} * geometry.extents.channels + group) * reach().taps() + tap;
    return geometry.output.of(image, pixel) + channel * geometry.output.channel;
  }
};

extern "C" __global__ void sample_volume(const __grid_constant__ VolumeGeometry geometry, const Element* volume,
                                         const Coordinate* coords, Element* output) {
  const int groups = geometry.extents.channels;
  for_pixels(geometry.extents, geometry.levels * groups, [&](i64 image, Point pixel, int layer, int /*lane*/) {
    const Line line{geometry,       image,          pixel,
                    layer % groups, layer / groups, aim_of(coords, geometry.coords, image, pixel)};
    line.sampler().interpolate(
        0, [&](int i, int /*j*/) { return line.corner(volume, i); },
        [&](int tap, Sum result) { store_global(output + line.tap_offset(tap), narrow<Element>(result)); });
  });
}

extern "C" __global__ void volume_gradient(const __grid_constant__ VolumeGeometry geometry, Element* gradient,
                                           const Coordinate* coords, const Element* output) {
  for_pixels(geometry.extents, geometry.extents.channels, [&](i64 image, Point pixel, int group, int lane) {
    const Aim<Wide> aim = aim_of(coords, geometry.coords, image, pixel);
    Element* const to = gradient + geometry.volume_gradient.of(image, pixel) + group * geometry.volume_gradient.channel;
    for (int depth = lane; depth < geometry.depth; depth += LANES) {
      Sum sum = 0;
      for (int level = 0; level < geometry.levels && depth >> level < geometry.depth >> level; ++level) {
        const Line line{geometry, image, pixel, group, level, aim};
        const int i = (depth >> level) - line.left();
        if (i < 0 || i >= reach().columns()) continue;
        const auto tap = [&](int index) { return widen(load_global(output + line.tap_offset(index))); };
        sum += line.share() * line.sampler().weight(i, 0, tap);
      }
      store_global(to + depth * geometry.gradient_step, narrow<Element>(sum));
    }
  });
}

extern "C" __global__ void volume_slopes(const __grid_constant__ VolumeGeometry geometry, const Element* volume,
                                         const Coordinate* coords, const Element* output, Coordinate* gradient) {
  for_pixels(geometry.extents, 1, [&](i64 image, Point pixel, int /*layer*/, int /*lane*/) {
    const Aim<Wide> aim = aim_of(coords, geometry.coords, image, pixel);
    Aim<Sum> slopes{};
    for (int level = 0; level < geometry.levels; ++level) {
      if (reach().window({floor_of(aim.x), 0}, level).within({0, 0, geometry.depth >> level, 1}).is_empty()) continue;
      for (int group = 0; group < geometry.extents.channels; ++group) {
        const Line line{geometry, image, pixel, group, level, aim};
        line.sampler().add_slopes(
            level, [&](int i, int /*j*/) { return line.corner(volume, i); },
            [&](int tap) { return widen(load_global(output + line.tap_offset(tap))); }, slopes);
      }
    }
    store_slopes(gradient, geometry.coords_gradient, image, pixel, slopes);
  });
}

}  // namespace chanwise::lookup
