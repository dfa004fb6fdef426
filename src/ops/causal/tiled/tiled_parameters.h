// How the tiled kernels cut a causal convolution, in the terms that they share with their planner.
#pragma once

#include "ops/causal/shape_parameters.h"

namespace chanwise::causal::tiled {

/// A thread's results are a run of so many steps, and a filter is taken in chunks of as many taps.
inline constexpr int run = 16;

/// What is compiled in. A tile has a line of shared memory for each of its channels, and a thread for each run.
struct Tile {
  int taps = 0;
  int lines = 0;
  int runs = 0;     // one after another in a line
  int spacing = 1;  // between the steps of a run: a dilation that the tile keeps, as so many interleaved runs

  [[nodiscard]] constexpr int threads() const { return lines * runs * spacing; }
  [[nodiscard]] constexpr int chunks() const { return ceil_div(taps, run); }
  [[nodiscard]] constexpr int steps() const { return runs * run * spacing; }
  [[nodiscard]] constexpr int reach() const { return chunks() * run * spacing; }
  /// How many other tiles a result may depend on.
  [[nodiscard]] constexpr int neighbours() const { return ceil_div(chunks(), runs); }

  /// For the weight's gradient, a line's threads form teams that each keep the sums of a few chunks.
  [[nodiscard]] constexpr int teams() const {
    int teams = 1;
    while (2 * teams < chunks() && runs % (2 * teams) == 0) teams *= 2;
    return teams;
  }
  [[nodiscard]] constexpr int team_chunks() const { return ceil_div(chunks(), teams()); }
  [[nodiscard]] constexpr int thread_sums() const { return team_chunks() * run + 1; }

  /// An odd number of 16-byte reads, so that neighbouring lines start in different banks.
  static constexpr int pitch_of(int floats) { return (floats / 4 | 1) * 16; }

  // Shared memory holds the filters, a ring of x, a tile of results, and backward a ring of g and the activations.
  [[nodiscard]] constexpr int input_offset() const { return lines * pitch_of(chunks() * run); }
  [[nodiscard]] constexpr int result_offset() const { return input_offset() + lines * pitch_of(steps() + reach()); }
  [[nodiscard]] constexpr int gradient_offset() const { return result_offset() + lines * pitch_of(steps()); }
  [[nodiscard]] constexpr int activation_offset() const {
    return gradient_offset() + lines * pitch_of(steps() + reach());
  }
};

/// A row is one of the `phases` of an image, within which a dilated filter is dense. Its tiles form segments. A block
/// takes one group of channels, and the segments part, part + parts, ...
struct March {
  Convolution shape;
  Divisor phases;
  Divisor groups;
  Divisor row_segments;
  int row_tiles = 0;
  int segment_tiles = 0;
  int segments = 0;
  int parts = 0;
  int mask_runs = 0;  // masks lie by image, phase of the dilation, chunk, run and step
  FilterSums sums;
};

}  // namespace chanwise::causal::tiled
