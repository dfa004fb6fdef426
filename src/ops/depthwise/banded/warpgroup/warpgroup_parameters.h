// What filter.cu shares with its planner.
//
// A *piece* is a block of 8 columns of a strip of rows of one image. The pieces that lie side by side in a *tile* of
// columns are a *line*, and a *job* is any 64 pieces in a row, of one channel and one tile. A *team* is the four
// warps that multiply it together.
#pragma once

#include "device/ring.h"
#include "device/tile.h"
#include "ops/depthwise/geometry_parameters.h"

namespace chanwise::depthwise::warpgroup {

inline constexpr int job_pieces = 64;
inline constexpr int team_warps = 4;
inline constexpr int team_threads = 32 * team_warps;
inline constexpr int most_spans = 128;
inline constexpr int most_diagonals = 8;
inline constexpr int most_slots = 8;

/// The taps through which 8 columns of a row meet 8 of another.
inline constexpr int matrix_bytes = block_columns * block_bytes;

/// Shared memory starts with zeros that stand for the padding, and then each team has a *home*. That holds the ring's
/// barriers, two more that the team passes once, a count of the threads whose sums were not finite, the spans, and two
/// words of marks for each of a thread's four columns of sums. The table and the ring follow.
inline constexpr int has_started = most_slots * Ring::barrier_bytes;
inline constexpr int has_finished = has_started + 8;
inline constexpr int spoilt_count = has_finished + 8;
inline constexpr int first_span = has_started + bank_bytes;
inline constexpr int first_mark = first_span + 16 * most_spans;
inline constexpr int mark_words = 8;
inline constexpr int table_start = first_mark + 4 * mark_words * team_threads;

/// The registers of each thread that multiplies, and of each that feeds those.
constexpr int team_registers(int teams) { return teams == 2 ? 232 : teams == 3 ? 160 : 112; }
inline constexpr int feeder_registers = 32;

/// One axis of the window, with a dilation's gaps counted as taps. Input i meets output o through tap
/// i * spread + pad - o * stride.
struct Window {
  int inputs = 0;
  int outputs = 0;
  int taps = 0;
  int stride = 1;
  int spread = 1;
  int pad = 0;
  Divisor dilation;
  int first = 0;  // the input at which the first piece starts to read
  int step = 0;   // from there to the next piece's

  /// The filter's own number for a tap, or -1 if it has none.
  [[nodiscard]] constexpr int source_of(int tap) const {
    if (static_cast<u32>(tap) >= static_cast<u32>(taps)) return -1;
    return dilation.take_from(tap) == 0 ? tap : -1;
  }
};

/// The table has a matrix for each diagonal of the band and each row of taps, the last row first. So many rows of zeros
/// lie before and after each diagonal.
constexpr int gap_rows_of(int group_rows, int stride, int spread) { return (group_rows - 1) * stride + spread; }

struct Parameters {
  Geometry geometry;  // with the batch as its first axis
  Window rows;
  Window columns;
  int rows_read = 0;  // by a strip

  // Lines are numbered by images first. Jobs are taken by tiles first, then by strips, and by channels last.
  Divisor tiles;
  Divisor tile_jobs;
  Divisor strips;
  int strip_jobs = 0;
  int longer_strips = 0;  // the first ones have one more
  Divisor blocks;         // in a line
  Divisor images;
  Divisor multiplier;
  int pieces = 0;  // of a tile
  int run = 0;     // of jobs, that a team takes
  int longer_runs = 0;

  // A slot holds a *chunk*: a few rows of each of a job's lines. The copy engine moves a *span*: all or one of a line's
  // rows.
  Ring ring;
  int chunk_rows = 0;
  int span_rows = 0;
  Divisor line_spans;
  int spans = 0;
  int row_pitch = 0;  // which differs from the tensor's by a multiple of 16 bytes
  int line_pitch = 0;
  int chunk_bytes = 0;  // in a slot
  int home_bytes = 0;

  bool stores_pairs = false;  // whether two neighbouring results are one aligned access
  bool has_bias = false;
  bool staggers = false;  // whether a team starts a chunk behind the one before, so that their pauses differ
};

}  // namespace chanwise::depthwise::warpgroup
