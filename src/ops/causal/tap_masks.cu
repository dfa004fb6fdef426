// Turns seq_idx or cu_seqlens into the masks that the streaming kernels read: bit k is set if tap k counts.
// An output that initial states reach gets no bit, which leaves it to the general kernels.
// Tiles:  thread = one step of one image.
// Limits: at most 16 taps.
#include "ops/causal/common.cuh"
#include "ops/causal/sequences.cuh"
#include "ops/shared/streaming/stream_parameters.h"

namespace chanwise::causal {

extern "C" __global__ void causal_tap_masks(const __grid_constant__ TapMasks p, const void* seq_idx,
                                            const void* cu_seqlens, char* workspace) {
  follow_earlier_kernels();
  const Convolution& shape = p.convolution;
  const Sequences sequences{shape, seq_idx, cu_seqlens};
  auto* masks = reinterpret_cast<streaming::TapMask*>(workspace + p.workspace_offset);
  for (i64 index = first_thread(); index < shape.images * p.row_pitch; index += grid_threads()) {
    const Place place = sequences.locate(index / p.row_pitch, index % p.row_pitch);
    streaming::TapMask mask = 0;
    if (sequences.has_output(place) && place.step >= shape.head()) {
      for (int tap = 0; tap < shape.taps; ++tap) {
        if (sequences.sees(place, place.step - shape.history + tap * dilation_of(shape))) mask |= 1 << tap;
      }
    }
    store_global(masks + index, mask);
  }
}

}  // namespace chanwise::causal
