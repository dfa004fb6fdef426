// A kernel that tests the emulator's barriers and copy engine. It is right unless its parameters name a Slip.
#include "device/pipeline.cuh"
#include "emulator/kernels/pipeline_kernels.h"

namespace chanwise::test_kernels {

constexpr int slots = 2, line_bytes = 32, tile_bytes = 16 * line_bytes;
constexpr int staging = slots * tile_bytes, full = staging + tile_bytes, empty = full + 8 * slots;

__device__ inline void feed(const Relay& p, const Packet<8>* input, int tile, int lane) {
  const int slot = tile % slots;
  if (p.slip != Slip::no_wait_for_room) wait_barrier(empty + 8 * slot, tile / slots - 1);
  if (p.feed == Feed::copies) {
    copy_async<16>(slot * tile_bytes + 16 * lane, input + 32 * tile + lane, true);
    arrive_after_copies(full + 8 * slot);
  } else if (lane == 0) {
    arrive_expecting(full + 8 * slot, tile_bytes + (p.slip == Slip::too_few_bytes ? 16 : 0));
    if (p.feed == Feed::spans) load_span(slot * tile_bytes, input + 32 * tile, tile_bytes, full + 8 * slot);
    if (p.feed == Feed::engine) load_box(slot * tile_bytes, p.input, {0, 16 * tile, 0, 0, 0}, full + 8 * slot);
  }
}

// The first warp feeds a ring. The second transposes each tile's four 8x8 matrices, and the third stores the tile.
extern "C" __global__ void relay(const __grid_constant__ Relay p, const Packet<8>* input, Packet<8>* /*output*/) {
  const int lane = thread_index() % 32, warp = thread_index() / 32;
  if (thread_index() < slots) {
    init_barrier(full + 8 * lane, p.feed == Feed::copies ? 32 : 1);
    init_barrier(empty + 8 * lane, 1);
    publish_shared();
  }
  sync_block();
  for (int tile = 0; tile < p.tiles; ++tile) {
    const int slot = tile % slots;
    if (warp == 0) {
      feed(p, input, tile, lane);
      continue;
    }
    if (warp == 1) {
      if (p.slip != Slip::no_wait_for_data)
        wait_barrier(full + 8 * slot, p.slip == Slip::stale_parity ? 0 : tile / slots);
      const int row = lane % 16 * line_bytes + lane / 16 * 16;
      u32 matrices[4];
      load_matrices<false>(matrices, swizzled(slot * tile_bytes + row, p.feed == Feed::engine ? line_bytes : 0));
      if (p.slip != Slip::arrival_before_warp_sync) sync_warp();
      if (lane == 0) arrive(empty + 8 * slot, p.slip == Slip::too_many_arrivals ? 2 : 1);
      store_matrices<true>(staging + row, matrices);
      if (p.slip != Slip::no_publish) publish_shared();
    }
    sync_warps(1, 2);
    if (warp == 2 && lane == 0) {
      store_box(p.output, {0, 16 * tile, 0, 0, 0}, staging);
      if (p.slip != (tile + 1 < p.tiles ? Slip::no_wait_before_reuse : Slip::no_wait_at_end)) wait_stores<0>();
    }
    sync_warps(1, 2);
  }
}

}  // namespace chanwise::test_kernels
