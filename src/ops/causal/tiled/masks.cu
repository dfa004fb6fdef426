// Turns seq_idx or cu_seqlens into the masks that the tiled kernels read: bit j of a chunk is set if that lag stays in
// the output's sequence, or lies beyond the filter. Padding has no bit.
// Tiles:  thread = one chunk of one step of one image.
// Limits: none.
#include "ops/causal/sequences.cuh"
#include "ops/causal/tiled/tiled_parameters.h"

namespace chanwise::causal::tiled {

extern "C" __global__ void causal_tiled_masks(const __grid_constant__ March march, const void* seq_idx,
                                              const void* cu_seqlens, u16* masks) {
  const Convolution& shape = march.shape;
  const Sequences sequences{shape, seq_idx, cu_seqlens};
  const i64 chunks = ceil_div(shape.taps, run);
  const i64 pitch = i64{march.mask_runs} * run;
  for (i64 index = first_thread(); index < shape.images * shape.dilation * chunks * pitch; index += grid_threads()) {
    i64 image = index;
    const i64 step = take_from(image, pitch);
    const i64 first_lag = take_from(image, chunks) * run;
    const i64 phase = take_from(image, shape.dilation);
    const Place place = sequences.locate(image, phase + step * shape.dilation);
    u32 mask = 0;
    if (sequences.has_output(place)) {
      for (int lag = 0; lag < run; ++lag) {
        const i64 source = place.step - (first_lag + lag) * shape.dilation;
        const bool stays = shape.cu_seqlens.present ? source >= 0 : sequences.shares_id(place, source);
        if (stays || first_lag + lag >= shape.taps) mask |= 1U << lag;
      }
    }
    store_global(masks + index, static_cast<u16>(mask));
  }
}

}  // namespace chanwise::causal::tiled
