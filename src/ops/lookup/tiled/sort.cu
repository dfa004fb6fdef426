// Gives each pixel its key in the `Order`, and sorts each run of `first_run` keys.
// Tiles:  block = a run; thread = a key, whose place is the number of smaller ones.
#include "ops/lookup/pixel.cuh"
#include "ops/lookup/tiled/tiled_parameters.h"

namespace chanwise::lookup::tiled {

struct alignas(16) KeyPair {
  u64 keys[2];
};

extern "C" __global__ __launch_bounds__(first_run) void sort_runs(const __grid_constant__ Sorting sorting,
                                                                  const Coordinate* coords, u64* keys) {
  const Extents& extents = sorting.extents;
  u32 image = block_index();
  const int first = first_run * static_cast<int>(take_from(image, ceil_div(extents.pixels, first_run)));
  const int pixel = first + thread_index();
  u64 key = ~u64{0};
  if (pixel < extents.pixels) {
    key = sorting.order.key_of(aim_of(coords, sorting.coords, image, extents.pixel(pixel)).centre(), pixel);
  }
  store_shared(8 * thread_index(), key);
  sync_block();
  int place = first;
#pragma unroll 16
  for (int pair = 0; pair < first_run / 2; ++pair) {
    const auto others = load_shared<KeyPair>(16 * pair);
    place += int{others.keys[0] < key} + int{others.keys[1] < key};
  }
  if (pixel < extents.pixels) store_global(keys + i64{image} * extents.pixels + place, key);
}

}  // namespace chanwise::lookup::tiled
