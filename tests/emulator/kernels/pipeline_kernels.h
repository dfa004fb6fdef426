// What the kernel that tests the emulator's barriers shares with its tests.
#pragma once

#include "device/tensor_map.h"

namespace chanwise::test_kernels {

enum class Feed { engine, spans, copies };

enum class Slip {
  none,
  no_wait_for_data,
  stale_parity,
  no_wait_for_room,
  arrival_before_warp_sync,
  too_few_bytes,
  too_many_arrivals,
  no_publish,
  no_wait_before_reuse,
  no_wait_at_end,
};

/// Tiles of 16 rows of 16 values follow each other in both tensors.
struct Relay {
  TensorMap input;
  TensorMap output;
  int tiles;
  Feed feed;
  Slip slip;
};

}  // namespace chanwise::test_kernels
