// Where a job and its pieces lie in the tensors.
#pragma once

#include "device/split.cuh"
#include "device/warp.cuh"
#include "device/warpgroup.cuh"
#include "ops/depthwise/banded/warpgroup/warpgroup_parameters.h"
#include "ops/depthwise/definition.cuh"

namespace chanwise::depthwise::warpgroup {

using Part = Split<Element>::Part;
inline constexpr int parts = Split<Element>::parts;
inline constexpr int element_bytes = sizeof(Element);
inline constexpr int strip_rows = GROUPS * GROUP_ROWS;

/// Two neighbouring elements.
using Pair = Packet<2 * parts>;

/// A thread's place in its team.
__device__ inline int member_index() { return thread_index() & (team_threads - 1); }

/// Of two elements' bits.
__device__ inline Pair pair_of(u32 first, u32 second) {
  Pair pair;
  pair.words[parts - 1] = second;
  pair.words[0] = parts == 1 ? join_halves(first, second, 0) : first;
  return pair;
}

/// A team, as its own warps and its feeder see it.
struct Team {
  int number;
  int home;
  int first_job;
  int end_job;

  __device__ Team(const Parameters& p, int number) : number(number), home(zero_bytes + number * p.home_bytes) {
    const int run = number * static_cast<int>(block_count()) + static_cast<int>(block_index());
    first_job = run * p.run + lesser(run, p.longer_runs);
    end_job = first_job + p.run + (run < p.longer_runs ? 1 : 0);
  }

  /// Of the ring, whose chunks are numbered from 0 on.
  [[nodiscard]] __device__ Ring::Place slot_of(const Parameters& p, int chunk) const {
    const Ring::Place slot = p.ring[chunk];
    return {home + slot.offset, home + slot.full, home + slot.empty, slot.phase};
  }

  /// The feeder does this, before a `sync_block`.
  __device__ void prepare(const Parameters& p) const {
    if (lane_index() < p.ring.slots.value) {
      const Ring::Place slot = slot_of(p, lane_index());
      init_barrier(slot.full, p.spans);
      init_barrier(slot.empty, team_threads);
    }
    if (lane_index() == 0) {
      init_barrier(home + has_started, team_threads);
      init_barrier(home + has_finished, team_threads + 32);
      store_shared(home + spoilt_count, 0);
    }
    publish_shared();
  }

  __device__ void sync() const { sync_warps(1 + number, team_warps); }

  __device__ void ask_for_care() const { add_shared(home + spoilt_count, 1); }

  /// Calls `use(job, is_careful)` for each of the team's jobs, and once more if any thread has asked for care. The
  /// team's warps and its feeder all do this.
  template <class Use>
  __device__ __forceinline__ void for_each_job(const Use& use) const {
    const auto needs_care = [&] {
      arrive(home + has_finished);
      wait_barrier(home + has_finished, 0);
      return lanes_where(load_shared<int>(home + spoilt_count) > 0) != 0;
    };
#pragma unroll 1
    for (int round = 0; round == 0 || (round == 1 && needs_care()); ++round) {
#pragma unroll 1
      for (int job = first_job; job < end_job; ++job) use(job, round == 1);
    }
  }
};

struct Line {
  int strip;
  int image;

  __device__ Line(const Parameters& p, int number) : strip(number), image(p.images.take_from(strip)) {}

  [[nodiscard]] __device__ int first_input_row(const Parameters& p) const { return p.rows.first + strip * p.rows.step; }
};

struct Job {
  int channel;
  int first_block;
  int first_piece;
  int first_line;
  int last_line;
  // The rows that any piece finds in its image, counted from the first that it reads. They are at least one whole pair.
  int first_row;
  int end_row;

  __device__ Job(const Parameters& p, int number) : channel(number) {
    first_block = p.tiles.take_from(channel) * p.blocks.value;
    // The next job has about the same images, one strip further down. So it finds its halo in the L2 cache.
    int index = p.tile_jobs.take_from(channel);
    const int strip = p.strips.take_from(index);
    first_piece = (strip * p.strip_jobs + lesser(strip, p.longer_strips) + index) * job_pieces;
    first_line = p.blocks.quotient(first_piece);
    last_line = p.blocks.quotient(lesser(first_piece + job_pieces, p.pieces) - 1);
    const Line first(p, first_line), last(p, last_line);
    first_row = greater(-last.first_input_row(p), 0);
    const int end = lesser(p.rows_read, p.rows.inputs - first.first_input_row(p));
    end_row = first_row + round_up(greater(end - first_row, 1), 2);
  }

  /// The input column at which a block of the tile starts to read.
  [[nodiscard]] __device__ int first_column(const Parameters& p, int block) const {
    return p.columns.first + (first_block + block) * p.columns.step;
  }
  /// And that at which the spans start.
  [[nodiscard]] __device__ int left(const Parameters& p) const {
    return p.span_rows > 1 ? 0 : greater(first_column(p, 0), 0);
  }

  /// The offset in bytes of a line's first span, whose first rows may lie above the image.
  [[nodiscard]] __device__ i64 source_of(const Parameters& p, const Line& line) const {
    const Strides& strides = p.geometry.input;
    return element_bytes * (p.multiplier.quotient(channel) * strides.channel + line.image * strides.spatial[0] +
                            (line.first_input_row(p) + first_row) * strides.spatial[1] + left(p));
  }
  /// Where that lies in a slot. It is as far from a multiple of 16 bytes as in the tensor.
  [[nodiscard]] __device__ int place_of(const Parameters& p, int line, i64 source) const {
    return (line - first_line) * p.line_pitch + static_cast<int>(source & (block_bytes - 1));
  }
};

/// One of a warp's 16 pieces. The last of a tile stands in for those that the job lacks.
struct Piece {
  bool exists;
  int line_number;
  int block;

  __device__ Piece(const Parameters& p, const Job& job, int index) {
    const int number = job.first_piece + (member_index() >> 5) * 16 + index;
    exists = number < p.pieces;
    line_number = lesser(number, p.pieces - 1);
    block = p.blocks.take_from(line_number);
  }

  /// The first or the second of those in which the lane has sums.
  static __device__ Piece of_lane(const Parameters& p, const Job& job, int which) {
    return {p, job, 8 * which + lane_index() / 4};
  }

  /// Of the lane's first result.
  [[nodiscard]] __device__ Position<int> position(const Parameters& p, const Job& job) const {
    const Line line(p, line_number);
    const int column = (job.first_block + block) * block_columns + lane_index() % 4 * 2;
    return {0, job.channel, {line.image, line.strip * strip_rows, column}};
  }

  /// How many rows of results the lane has in the first or the second of its columns. It may exceed a strip's.
  [[nodiscard]] __device__ int rows_in(const Parameters& p, const Position<int>& at, int column) const {
    return exists && at.spatial[2] + column < p.columns.outputs ? p.rows.outputs - at.spatial[1] : 0;
  }
};

}  // namespace chanwise::depthwise::warpgroup
