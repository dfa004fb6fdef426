// A thread's sums for a weight gradient, and their way out.
#pragma once

#include "ops/depthwise/direct/operands.cuh"
#include "ops/depthwise/direct/workers.cuh"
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

/// Adds up the totals of the block's workers, and stores them.
__device__ __forceinline__ void store_totals(const Totals& totals, const GradientParameters& p,
                                             const ThreadPosition& position, const Section& section, int part,
                                             const Gradients& to, int half = 0) {
  const PartialSums& sums = p.sums;
  const auto filter_rows = static_cast<int>(sums.geometry.axes[1].taps);
  const auto filter_columns = static_cast<int>(sums.geometry.axes[2].taps);
  const auto own = [&](int index) { return totals[index / (section_taps + 1)][index % (section_taps + 1)]; };
  add_up_workers<CHANNELS*(section_taps + 1)>(p.division, position, own, [&](int job, Sum total) {
    const int filter = summand_channel<1>(p.division, position.first_group * CHANNELS + job / (section_taps + 1), half);
    const int tap = job % (section_taps + 1);
    const int column = section.first_column + tap % COLUMN_TAPS;
    const int row = section.first_row + tap / COLUMN_TAPS % ROW_TAPS;
    const int depth = section.first_depth + tap / COLUMN_TAPS / ROW_TAPS;
    const bool is_bias = tap == section_taps;
    const int result = is_bias ? static_cast<int>(sums.taps) : (depth * filter_rows + row) * filter_columns + column;
    const bool is_first = section.first_column + section.first_row + section.first_depth == 0;
    const bool wanted = is_bias ? result < sums.results && is_first : row < filter_rows && column < filter_columns;
    if (wanted) store_part(sums, to, part, filter, result, total);
  });
}

}  // namespace chanwise::depthwise::direct
