// What the planner tells a batch norm's kernels.
//
// They see images as groups of matrices. A thread keeps to one *lane* of a matrix, which is a vector of GRAIN columns,
// and walks down its rows. So its channels never change, and their numbers stay in its registers.
//
//                       a row                          a group
//   channels last       a pixel, or a few              the batch, or an image
//   channels first      an image                       the batch
//   ... large planes    one vector of each plane       an image
//   both layouts        a pixel                        the batch, or an image
//
// With both layouts, the rows that a thread loads together are consecutive pixels. It moves a *planar* operand, which
// has the channels first, as one vector for each column, and transposes those in its registers.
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
  Divisor pixels;            // of an image, with both layouts
  bool interleaved = false;  // whether the parts take turns, rather than a run of batches each
  bool descending = false;
};

/// Of an operand, in elements.
struct Steps {
  i64 group = 0, row = 0, lane = 0;
  i64 image = 0, column = 0;  // only of a planar one
};

/// The images of a kernel. The backward steps' results are the gradient of the residual, or those of the two inputs.
inline constexpr int input_stream = 0, residual_stream = 2, output_stream = 3, result_stream = 4, stream_count = 6;

struct Streams {
  Walk walk;
  Steps steps[stream_count];
  i64 mean_image = 0, mean_channel = 0;  // steps of the mean's gradient
  double per_pixel = 0;
};

/// What a kernel that adds up parts knows of one norm.
struct FinishSide {
  /// Of its optional vectors, in the order of the kernel's arguments; or the mean's two.
  i64 steps[4] = {};
  bool present[4] = {};
  bool frozen = false;
  i64 parts = 0;
  double momentum = 0;
  double epsilon = 0;
};

/// Parts are (fields, groups, parts, channels), and a lane is a channel. The branch's blocks follow the main norm's.
struct Finish {
  Block block;
  int channels = 0;
  int groups = 1;
  Divisor tiles;
  double per_value = 0;  // one over the number of values in a sum
  FinishSide sides[2];
};

/// How many parts a thread of those loads before it uses one.
inline constexpr int finish_batch = 8;

}  // namespace chanwise::norm
