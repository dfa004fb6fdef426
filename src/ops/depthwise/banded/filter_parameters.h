#pragma once

#include "ops/depthwise/banded/tiling_parameters.h"
#include "ops/depthwise/geometry_parameters.h"

namespace chanwise::depthwise {

/// In shared memory a filter row is one word for each position across the band: the taps that two or four neighbouring
/// inputs meet there. Every lane's share of every block is then one aligned word, and no two lanes conflict.
constexpr int word_of(const Band& band, int diagonal, int input, int output) {
  return block_columns * (diagonal - band.first) + band.pace.spread * input +
         band.pace.stride * (block_columns - 1 - output);
}

/// A thread copies this many neighbouring words, of up to `filter_walk` rows, at a time. Words of four taps have most
/// of them in common.
constexpr int words_together(const Band& band) { return band.word_columns() == 4 ? 4 : 1; }
constexpr int words_in_row(const Band& band) {
  return round_up(word_of(band, band.last, band.width - band.word_columns(), 0) + 1, words_together(band));
}
inline constexpr int filter_walk = 8;

/// A *chunk* is the two input blocks that one product takes. These are the chunks that a job of so many output blocks
/// reads, counted from the input of its first column.
constexpr int first_chunk(const Band& band) { return floor_div(ceil_div(band.first, band.block_step()), 2); }
constexpr int last_chunk(const Band& band, int blocks) {
  return floor_div(band.last + band.pace.stride * (blocks - 1), 2 * band.block_step());
}

struct BandedFilter {
  Geometry geometry;
  Geometry unfolded;
  Tiling tiling;
  TileLayout input;
  TileLayout output;     // a channel's results overwrite its input
  TileLayout full_bias;  // these two have the output's pitches
  TileLayout residual;
  Divisor neighbours;    // tiles that follow each other in the grid before the next channels' do
  Divisor column_jobs;   // across a tile
  Divisor jobs;          // per channel of a tile; each has its warp
  int teams = 1;         // channels that are worked on at once
  Divisor filter_walks;  // down a plane of the filter
  bool has_bias = false;
};

}  // namespace chanwise::depthwise
