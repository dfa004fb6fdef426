// A model of how long a tiled kernel takes, with which a planner ranks its schedules.
//
// Its weights and the planners' are in cost_weights.h.
#pragma once

#include "ops/shared/cost_weights.h"
#include "runtime/gpu.h"

namespace chanwise {

/// What a launch costs the card, however little it does.
inline constexpr double launch_us = 2;

/// What one block asks of its multiprocessor.
struct Demand {
  double matrix_products = 0;  // 16x8x16 ones
  double shared_passes = 0;    // of 128 bytes through shared memory or the L1 cache
  double instructions = 0;     // of whole warps
  double lines = 0;            // of the L2 cache, that it reads or writes
  double sectors = 0;          // of 32 bytes, that move singly between the two caches
  double round_trips = 0;      // to global memory, one after another

  Demand& operator+=(const Demand& other);
  Demand operator*(double times) const;
};

struct Grid {
  double blocks = 0;
  int threads = 0;
  int shared_bytes = 0;
  int resident_threads = 0;   // as many as a multiprocessor's registers hold
  double bytes = 0;           // to or from device memory, in all
  bool stages_bytes = false;  // whether those move while it copies, rather than while it computes
  Demand copying;             // per block, with all its warps at work; nothing hides its round trips
  Demand computing;           // per block; its round trips overlap its work
  double busy_warps = 0;      // on average, while it computes
};

/// How long a multiprocessor takes for each of many matrix products.
double product_cycles(const Gpu& gpu);

/// How many threads a multiprocessor holds, if each takes so many registers.
int resident_threads(int registers);

/// How many of the grid's blocks it holds.
int resident_blocks(const Grid& grid, const Gpu& gpu);

double estimate_us(const Grid& grid, const Gpu& gpu);

/// The time of a kernel that only its instructions bound, counted over all its threads.
double issue_us(double instructions, const Gpu& gpu);

}  // namespace chanwise
