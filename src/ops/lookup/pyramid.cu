// output[n, c, position] = the mean of that position's block of the input or, BACKWARD, the transpose of that.
// Tiles:  block = 32 results of 32 channels, which turn in shared memory, as either side may have its channels
//         innermost. Each level is summed from the input itself, and so rounded once.
// Limits: none.
#include "device/ptx.cuh"
#include "ops/lookup/geometry_parameters.h"

namespace chanwise::lookup {

using Sum = decltype(widen(Element{}));

constexpr int side = 32;
constexpr int threads = 256;
constexpr int turns = side * side / threads;

struct Place {
  int result;
  int channel;

  template <bool ChannelsInnermost>
  __device__ static Place of(int turn) {
    const int lane = thread_index() % side, line = thread_index() / side + turn * (threads / side);
    return ChannelsInnermost ? Place{line, lane} : Place{lane, line};
  }
  [[nodiscard]] __device__ int offset() const { return (result * (side + 1) + channel) * int{sizeof(Sum)}; }
};

__device__ inline Sum share_of(int level) { return 1 / static_cast<Sum>(1 << (STEREO ? level : 2 * level)); }

__device__ inline Sum mean_at(const PyramidGeometry& geometry, const Element* plane, int position) {
  if (position < geometry.extents.pixels) {
    return widen(load_global(plane + geometry.input.of(0, geometry.extents.pixel(position))));
  }
  const int level = geometry.levels.level_of(position), width = 1 << level, height = STEREO ? 1 : width;
  const Point point = geometry.levels.at[level].box().at(position - geometry.levels.at[level].start);
  const Element* row = plane + geometry.input.of(0, {point.x * width, point.y * height});
  const Sum share = share_of(level);  // Applied to each term, so that no sum overflows.
  Sum sum = 0;
  for (int y = 0; y < height; ++y, row += geometry.input.row) {
    Sum along = 0;
#pragma unroll 4
    for (int x = 0; x < width; ++x) along += share * widen(load_global(row + x * geometry.input.column));
    sum += along;
  }
  return sum;
}

__device__ inline Sum gradient_at(const PyramidGeometry& geometry, const Element* plane, Point pixel) {
  Sum sum = 0;
#pragma unroll
  for (int level = 0; level < most_levels; ++level) {
    const Level& own = geometry.levels.at[level];
    const Point point{pixel.x >> level, STEREO ? pixel.y : pixel.y >> level};
    if (point.x >= own.width || point.y >= own.height) continue;
    sum += share_of(level) * widen(load_global(plane + own.position(point) * geometry.output.column));
  }
  return sum;
}

extern "C" __global__ __launch_bounds__(threads) void pool_levels(const __grid_constant__ PyramidGeometry geometry,
                                                                  Element* input, Element* output) {
  const Extents& extents = geometry.extents;
  const int results = BACKWARD ? extents.pixels : geometry.levels.positions;
  const int result_tiles = ceil_div(results, side), channel_tiles = ceil_div(extents.channels, side);
  for (i64 tile = block_index(); tile < extents.images * result_tiles * channel_tiles; tile += block_count()) {
    i64 image = tile;
    const int first_channel = side * static_cast<int>(take_from(image, channel_tiles));
    // The coarse levels take longest, so they start first.
    const int first_result = side * (result_tiles - 1 - static_cast<int>(take_from(image, result_tiles)));
    Sum sums[turns] = {};
#pragma unroll
    for (int turn = 0; turn < turns; ++turn) {
      const Place place = Place::of<READS_CHANNELS>(turn);
      const int result = first_result + place.result, channel = first_channel + place.channel;
      if (result >= results || channel >= extents.channels) continue;
      const Strides& strides = BACKWARD ? geometry.output : geometry.input;
      const i64 plane = image * strides.image + channel * strides.channel;
      sums[turn] = BACKWARD ? gradient_at(geometry, output + plane, extents.pixel(result))
                            : mean_at(geometry, input + plane, result);
    }
#pragma unroll
    for (int turn = 0; turn < turns; ++turn) store_shared(Place::of<READS_CHANNELS>(turn).offset(), sums[turn]);
    sync_block();
#pragma unroll
    for (int turn = 0; turn < turns; ++turn) {
      const Place place = Place::of<WRITES_CHANNELS>(turn);
      const int result = first_result + place.result, channel = first_channel + place.channel;
      if (result >= results || channel >= extents.channels) continue;
      Element* const to =
          BACKWARD ? input + geometry.input.of(image, extents.pixel(result)) + channel * geometry.input.channel
                   : output + geometry.output.of(image, {result, 0}) + channel * geometry.output.channel;
      store_global(to, narrow<Element>(load_shared<Sum>(place.offset())));
    }
    sync_block();
  }
}

}  // namespace chanwise::lookup
