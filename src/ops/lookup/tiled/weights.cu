// weights[n, level, pixel, corner] = the gradient of the product at that corner: the interpolation, transposed.
// Tiles:  block = PIXELS pixels at one level, whose taps turn in shared memory.
#include "ops/lookup/pixel.cuh"
#include "ops/lookup/tiled/tiled_parameters.h"

namespace chanwise::lookup::tiled {

constexpr int threads = 256;
constexpr int taps = reach().taps();
constexpr int corners = reach().corners();

struct alignas(16) Blends {
  Blend<Sum> across;
  Blend<Sum> down;
};

__device__ inline int tap_offset(int member, int tap) {
  return PIXELS * int{sizeof(Blends)} + (member * pitch_of(taps) + tap) * int{sizeof(Sum)};
}

extern "C" __global__ __launch_bounds__(threads) void weigh_corners(const __grid_constant__ Geometry geometry,
                                                                    const Coordinate* coords, const Result* output,
                                                                    Sum* weights) {
  const Extents& extents = geometry.extents;
  u32 rest = block_index();
  const int first = PIXELS * static_cast<int>(take_from(rest, ceil_div(extents.pixels, PIXELS)));
  const auto level = static_cast<int>(take_from(rest, geometry.levels.count));
  const i64 image = rest;
  const int members = lesser(extents.pixels - first, PIXELS);

  // Members past the end repeat the last, so that all loads can be in flight together.
  const auto pixel_of = [&](int member) { return extents.pixel(first + lesser(member, members - 1)); };
  const Aim<Wide> aim = aim_of(coords, geometry.coords, image, pixel_of(thread_index()));
  constexpr int turns = ceil_div(PIXELS * taps, threads);
  Sum loaded[turns];
  int offsets[turns];
#pragma unroll
  for (int turn = 0; turn < turns; ++turn) {
    const int item = thread_index() + turn * threads;
    const int member = CHANNELS_LAST ? item / taps : item % PIXELS;
    const int tap = CHANNELS_LAST ? item % taps : lesser(item / PIXELS, taps - 1);
    loaded[turn] = widen(load_global(output + geometry.output.of(image, pixel_of(member)) +
                                     (level * taps + tap) * geometry.output.channel));
    offsets[turn] = tap_offset(member, tap);
  }
#pragma unroll
  for (int turn = 0; turn < turns; ++turn) {
    if (thread_index() + turn * threads < PIXELS * taps) store_shared(offsets[turn], loaded[turn]);
  }
  if (thread_index() < PIXELS) {
    const auto sampler = Sampler<Sum>::of(reach(), aim, level);
    store_shared(thread_index() * int{sizeof(Blends)}, Blends{sampler.across, sampler.down});
  }
  sync_block();

  Sum* const own = weights + ((image * geometry.levels.count + level) * extents.pixels + first) * corners;
#pragma unroll 4
  for (int item = thread_index(); item < members * corners; item += threads) {
    const int member = item / corners, corner = item % corners;
    const auto blends = load_shared<Blends>(member * int{sizeof(Blends)});
    const auto tap = [&](int index) { return load_shared<Sum>(tap_offset(member, index)); };
    const Sampler<Sum> sampler{reach(), blends.across, blends.down};
    store_global(own + item, sampler.weight(corner % reach().columns(), corner / reach().columns(), tap));
  }
}

}  // namespace chanwise::lookup::tiled
