// What the planner tells a batch norm's kernels.
//
// They see images as groups of matrices. A thread keeps to one *lane* of a matrix, which is a vector of GRAIN columns,
// and walks down its rows. So its channels never change, and their numbers stay in its registers.
//
//                       a row                          a group
//   channels last       a pixel, or a few              the batch, or an image
//   channels first      an image                       the batch
//   ... large planes    one vector of each plane       an image
#pragma once

#include "device/arithmetic.h"

namespace chanwise::norm {

/// How a block's threads are arranged, and how they add up what they hold. Each thread has WIDTH *columns* of sums:
/// one for each element of its vector, or one if those share a channel. A *slot* is the neighbouring columns of one
/// channel.
struct Block {
  int lanes = 1;
  int depth = 1;                     // how many rows it takes side by side
  bool rows_are_neighbours = false;  // whether neighbouring threads take neighbouring rows, rather than lanes
  Divisor neighbours;                // how many: the depth or the lanes
  Divisor span;                      // columns in a slot
  int slots = 1;
  Divisor team;   // threads that add up one slot: a power of two, within a warp
  int pitch = 0;  // between columns in shared memory, in sums
};

/// A block takes a *tile* of lanes, in one group. It shares the *batches* of UNROLL * depth rows with the other parts.
struct Walk {
  Block block;
  i64 rows = 0;
  i64 lanes = 0;

  i64 turns = 0;  // batches for each part
  Divisor tiles;
  Divisor parts;
  int groups = 0;
  int slots = 0;  // in a row: a multiple of the channels
  Divisor channels;
  bool interleaved = false;  // whether the parts take turns, rather than a run of batches each
  bool descending = false;
};

/// Of an operand, in elements.
struct Steps {
  i64 group = 0, row = 0, lane = 0;
};

struct Streams {
  Walk walk;
  Steps input, branch, residual, output;
  Steps results[2];  // the backward steps': the gradient of the residual, or those of the two inputs
  i64 mean_image = 0, mean_channel = 0;  // steps of the mean's gradient
  double per_pixel = 0;
};

/// For the kernels that add up parts. Those are (fields, groups, parts, channels), and a lane is a channel.
struct Finish {
  Block block;
  i64 parts = 0;
  int channels = 0;
  int groups = 1;
  Divisor tiles;
  /// Of the kernel's optional vectors, in the order of its arguments; or the mean's two.
  i64 steps[4] = {};
  bool present[4] = {};
  bool frozen = false;
  double per_value = 0;  // one over the number of values in a sum
  double momentum = 0;
  double epsilon = 0;
};

/// How many parts a thread of those loads before it uses one.
inline constexpr int finish_batch = 8;

}  // namespace chanwise::norm
