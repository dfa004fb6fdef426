// The steps in which the weight gradient is planned: a warp's job, a block's warps, a tile, and what they cost.
#pragma once

#include <cmath>
#include <optional>
#include <vector>

#include "ops/depthwise/banded/gradient/gradient_parameters.h"
#include "ops/depthwise/banded/tiling.h"
#include "ops/shared/partial_sums_parameters.h"

namespace chanwise::depthwise::gradient {

/// That a warp of shifts.cu sums, with 128 registers to a thread. Each takes four, and from AMD's compiler more.
inline int most_products(const Gpu& gpu) { return gpu.is_amd() ? 12 : 18; }

/// Shared memory holds zeros, the ring's barriers, the totals, and then the ring's slots.
inline constexpr int most_slots = 12;
inline constexpr int totals_offset = zero_bytes + most_slots * Ring::barrier_bytes;

/// A way to multiply, and how it cuts the filter into groups. Its tiles are yet to be set.
struct Job {
  Taps taps;
  std::optional<Band> band;  // or else the next two count
  Shape shape;
  Reading reading;
  int row_sets = 1;
  Lines slices;
  Lines rows;
  Across columns;
  int input_rows = 0;  // the most that the tiles of a phase share out
  int input_slices = 0;
  double rows_met = 0;  // by a tap, on average
  Demand step;          // of one channel, with no padding to skip. Its instructions do not count the products.

  [[nodiscard]] double groups() const { return 1.0 * slices.groups.value * rows.groups.value * columns.groups.value; }
  [[nodiscard]] int step_rows() const { return band ? 1 : shape.rows; }
  [[nodiscard]] int products() const {
    return band ? taps.rows / 2 / row_sets * band->diagonals : shape.pairs * shape.blocks * shape.slices;
  }
  /// Whether a band's steps leave out rows that are all padding. With few products, the test costs more.
  [[nodiscard]] bool skips() const {
    return band && band->gradient_blocks > 1 && rows.group_taps > (band->gradient_blocks > 2 ? 8 : 16);
  }
};

/// The few that suit the problem best.
std::vector<Job> jobs_for(const Oriented& problem);

struct Warps {
  int teams;
  int splits;
  int row_sets;
  int warp_channels;
  int loaders;
  int crews = 1;

  [[nodiscard]] int multipliers() const { return teams * splits * row_sets; }
  [[nodiscard]] int channels() const { return teams * warp_channels; }
  [[nodiscard]] int crew_threads() const { return 32 * loaders / crews; }
  [[nodiscard]] int threads() const { return 32 * (multipliers() + loaders); }
};

/// An operand's largest tile.
struct Placed {
  TileSizes size;
  Pitches pitches;

  [[nodiscard]] int bytes() const { return static_cast<int>(round_up(pitches.bytes(size[channel_axis]), bank_bytes)); }
};

struct Tiles {
  Placed input;
  Placed gradient;
  TileSizes step;   // from one to the next
  TileSizes count;  // of each phase
  int slice_bits = 0;
  int strips = 1;
  int strip_rows = 0;

  int gradients = 1;  // a norm's gradient needs the saved output too

  [[nodiscard]] int bytes() const { return input.bytes() + gradients * gradient.bytes(); }
};

/// Of about so many bytes: those that load the least twice, or for a band, those with 2^`slice_bits` slices at least.
std::optional<Tiles> tiles_for(const Oriented& problem, const Job& job, const Warps& warps, int bytes, int slice_bits);

/// A problem, with its operands as the tiles of one phase see them.
struct Phased {
  const Oriented& problem;
  TiledTensor input;
  TiledTensor gradient;
  FilterSums sums;
};

/// A schedule, but for how many tiles an item runs over.
struct Design {
  const Job& job;
  Warps warps;
  Tiles tiles;
  int ring_offset;
  int slots;
  int tile_count;    // of a channel
  int piece_splits;  // as in Parameters
  bool in_place;

  /// The items that each run of tiles makes.
  [[nodiscard]] double items_per_run() const { return job.groups() * tiles.count[channel_axis]; }
};

/// The largest of some limits, and more where others come close.
template <class... Limits>
double soft_max(Limits... limits) {
  const auto square = [](double value) { return value * value; };
  return std::sqrt(std::sqrt(std::sqrt((square(square(square(limits))) + ...))));
}

class Estimate {
 public:
  Estimate(const Phased& phased, const Design& design);

  [[nodiscard]] double us(int run) const;

 private:
  const Phased& phased_;
  const Design& design_;
  // In cycles.
  double load_;      // a tile
  double multiply_;  // a tile
  double turn_;      // of one warp, alone
  double item_;      // to start it, and to store its results
  double memory_;    // for the whole problem
};

Schedule schedule_of(const Phased& phased, const Design& design, int run);

namespace gram {
void offer_schedules(const Oriented& problem, Shortlist& shortlist);
}  // namespace gram

}  // namespace chanwise::depthwise::gradient
