// A thread's sums for a weight gradient, and their way out.
#pragma once

#include "ops/depthwise/direct/operands.cuh"
#include "ops/shared/partial_sums.cuh"

namespace chanwise::depthwise::direct {

constexpr int section_taps = DEPTH_TAPS * ROW_TAPS * COLUMN_TAPS;

/// By channel, the section's taps and then the bias.
using Totals = Sum[CHANNELS][section_taps + 1];

struct Section {
  int first_column;
  int first_row;
  int first_depth;
};

/// The pieces of one thread in one part of the sums.
template <class Take>
__device__ __forceinline__ void for_each_piece(const GradientParameters& p, const ThreadPosition& position, int part,
                                               const Take& take) {
  const Division& division = p.division;
#pragma unroll 1
  for (int number = part * division.workers + position.worker; number < division.pieces;
       number += p.sums.parts * division.workers) {
    const Piece piece(division, number);
    if (piece.has_outputs(p.sums.geometry)) take(piece);
  }
}

/// Adds up the totals of the block's workers in a fixed order, through shared memory.
__device__ __forceinline__ void store_totals(const Totals& totals, const GradientParameters& p,
                                             const ThreadPosition& position, const Section& section, int part,
                                             const Gradients& to) {
  constexpr int count = CHANNELS * (section_taps + 1);
  constexpr int thread_bytes = (count | 1) * sizeof(Sum);  // odd, to spread the threads over the banks
#pragma unroll
  for (int i = 0; i < count; ++i) {
    store_shared(thread_index() * thread_bytes + i * sizeof(Sum),
                 totals[i / (section_taps + 1)][i % (section_taps + 1)]);
  }
  sync_block();

  const PartialSums& sums = p.sums;
  const int lanes = p.division.lanes.value;
  const auto filter_rows = static_cast<int>(sums.geometry.axes[1].taps);
  const auto filter_columns = static_cast<int>(sums.geometry.axes[2].taps);
  const int jobs = lesser(lanes, p.division.groups - position.first_group) * count;
  int team_bits = 0;  // Threads that would be idle share a job.
  while (team_bits < 5 && jobs << (team_bits + 1) <= thread_count()) ++team_bits;
  const int team = 1 << team_bits;
  const int member = thread_index() & (team - 1);
#pragma unroll 1
  for (int first_job = 0; first_job < jobs; first_job += thread_count()) {
    const int job = first_job + (thread_index() >> team_bits);
    const int workers = job < jobs ? p.division.workers : 0;
    const int first = job / count * thread_bytes + job % count * sizeof(Sum);
    Sum total = 0;
#pragma unroll 4
    for (int worker = member; worker < workers; worker += team)
      total += load_shared<Sum>(first + worker * lanes * thread_bytes);
#pragma unroll 1
    for (int distance = team / 2; distance > 0; distance /= 2) total += exchange_lanes(total, distance);
    if (job >= jobs || member > 0) continue;
    const int filter = position.first_group * CHANNELS + job / (section_taps + 1);
    const int tap = job % (section_taps + 1);
    const int column = section.first_column + tap % COLUMN_TAPS;
    const int row = section.first_row + tap / COLUMN_TAPS % ROW_TAPS;
    const int depth = section.first_depth + tap / COLUMN_TAPS / ROW_TAPS;
    const bool is_bias = tap == section_taps;
    const int result = is_bias ? static_cast<int>(sums.taps) : (depth * filter_rows + row) * filter_columns + column;
    const bool is_first = section.first_column + section.first_row + section.first_depth == 0;
    const bool wanted = is_bias ? result < sums.results && is_first : row < filter_rows && column < filter_columns;
    if (wanted) store_part(sums, to, part, filter, result, total);
  }
}

}  // namespace chanwise::depthwise::direct
