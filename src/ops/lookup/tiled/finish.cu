// Adds up the parts of the coarse levels' gradient, in order.
// Tiles:  block = a position; thread = a channel.
#include "device/ptx.cuh"
#include "ops/lookup/tiled/tiled_parameters.h"

namespace chanwise::lookup::tiled {

using Sum = decltype(widen(Element{}));

extern "C" __global__ void add_parts(const __grid_constant__ Backward backward, const Sum* partials,
                                     Element* gradient) {
  const Geometry& geometry = backward.geometry;
  const int start = geometry.levels.at[backward.summed_level].start, positions = geometry.levels.positions - start;
  for (i64 next = block_index(); next < geometry.extents.images * positions; next += block_count()) {
    i64 image = next;
    const int position = start + static_cast<int>(take_from(image, positions));
    const int level = geometry.levels.level_of(position);
    const LevelTiles& tiles = backward.levels[level];
    const i64 line = tiles.first_partial + i64{position - geometry.levels.at[level].start} * tiles.parts;
    const Sum* const parts = partials + (image * backward.partials + line) * backward.partial_pitch;
    for (int channel = thread_index(); channel < geometry.extents.channels; channel += thread_count()) {
      Sum sum = 0;
#pragma unroll 4
      for (int part = 0; part < tiles.parts; ++part)
        sum += load_global(parts + part * backward.partial_pitch + channel);
      const Strides& strides = geometry.pyramid_gradient;
      store_global(gradient + strides.of(image, {position, 0}) + channel * strides.channel,
                   narrow<Element>(static_cast<Sum>(geometry.scale) * sum));
    }
  }
}

}  // namespace chanwise::lookup::tiled
