// How a plan is cut into tiles that fit the cache, and those into lanes and tasks. It never depends on the number of
// threads, so neither do the results.
//
// Lanes:   a group of `width` units, for each of up to `copies` tiles of one shape. Those tiles make a batch. Only a
//          plan with too few units to fill a vector has more than one copy.
// Tasks:   a range of groups, for a part of the batches.
#pragma once

#include <vector>

#include "ops/depthwise/vector/cpu_plan.h"
#include "ops/depthwise/vector/sweep.h"
#include "ops/shared/vector/lanes.h"

namespace chanwise::depthwise::vector {

/// A correlation that a piece of an axis takes. Only the input gradient of a padding mode has more than one.
struct Term {
  Axis axis;      // from the piece, and from `signal`
  i64 signal;     // the first element that it reads; under a padding mode that may lie outside
  i64 result;     // where in the piece its first result goes
  i64 direction;  // and from there the next
  SweepPlan sweep;
};

/// Consecutive pieces of an axis that differ only by a shift.
struct Stretch {
  i64 begin;
  i64 size;
  i64 count;
  std::vector<Term> terms;  // of the first piece
  SweepPlan sum;            // of a piece's elements, for the bias gradient
};

/// The tiles that one stretch of each axis makes.
struct Shape {
  int stretches[3];
  i64 tiles;              // in one round
  i64 first_batch;        // of those in a round
  i64 lines_of_taps = 1;  // how many of them a tile's blocks sum, roughly
};

struct Tiling {
  int width = 0;
  int copies = 0;
  i64 groups = 0;
  i64 ranges = 0;
  i64 parts = 0;

  int order[3] = {0, 1, 2};  // the axes as the kernel takes them, the inner one last
  std::vector<Stretch> stretches[3];
  std::vector<Shape> shapes;
  /// A round goes through all shapes: for one image, or where a batch needs several tiles for all images.
  i64 rounds = 0;
  i64 batches_per_round = 0;

  i64 signal_vectors = 0;  // the most that a packed tile has
  i64 tiled_vectors = 0;
  bool looks_ahead = false;  // whether a tile's memory is fetched while the one before is summed
  double cycles = 0;         // on one core, roughly

  [[nodiscard]] i64 batches() const { return rounds * batches_per_round; }
  [[nodiscard]] i64 groups_per_range() const { return (groups + ranges - 1) / ranges; }
};

/// Tiles that are worked on together: the first of their shape, and from there each of their own.
struct Batch {
  const Stretch* stretches[3];
  Point begin;
  Point sizes;
  i64 lines_of_taps;
  int copies;
  i64 images[most_lanes];
  Point shifts[most_lanes];
  Point signal_shifts[most_lanes];
};

Batch batch_of(const CpuPlan& plan, const Tiling& tiling, i64 index);

/// The plan must have units, and results unless it is a weight gradient.
Tiling tiling_of(const CpuPlan& plan);

/// Completes it for running. That takes time in proportion to a tile's extents.
void add_sweeps(const CpuPlan& plan, Tiling& tiling);

}  // namespace chanwise::depthwise::vector
