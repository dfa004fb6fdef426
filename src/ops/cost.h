// A model of how long a tiled kernel takes, with which a planner ranks its schedules.
#pragma once

#include "runtime/gpu.h"

namespace chanwise {

/// What one block asks of its multiprocessor.
struct Demand {
  double matrix_products = 0;  // 16x8x16 ones
  double shared_passes = 0;    // of 128 bytes through shared memory or the L1 cache
  double instructions = 0;     // of whole warps
  double lines = 0;            // of the L2 cache, that it reads or writes
  double partial_sectors = 0;  // stores of less than 32 bytes, which the L2 cache must merge
  double round_trips = 0;      // to global memory, one after another, that nothing in the block hides

  Demand& operator+=(const Demand& other);
  Demand operator*(double times) const;
};

struct Grid {
  double blocks = 0;
  int threads = 0;
  int shared_bytes = 0;
  int resident_threads = 0;  // as many as a multiprocessor's registers hold
  double bytes = 0;          // to or from device memory, in all
  Demand copying;            // per block, with all its warps at work
  Demand computing;          // per block
  double busy_warps = 0;     // on average, while it computes
};

double estimate_us(const Grid& grid, const Gpu& gpu);

}  // namespace chanwise
