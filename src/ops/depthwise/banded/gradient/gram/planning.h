// A schedule of the Gram product, and what it costs.
#pragma once

#include "ops/depthwise/banded/gradient/gram/gram_parameters.h"
#include "ops/depthwise/banded/gradient/planning.h"

namespace chanwise::depthwise::gradient::gram {

/// A schedule, but for its crews and for how many tiles an item runs over.
struct Design {
  Job job;
  int multipliers;  // warps
  int channels;     // of a tile
  Operand input;
  Operand gradient;
  Ring ring;
  int channel_groups;
  int tiles;        // of a channel
  int longest_run;  // of tiles whose sums can stay in registers

  [[nodiscard]] int jobs() const { return channels * job.sets; }
  /// The jobs of a warp.
  [[nodiscard]] int passes() const { return jobs() * job.warps() / multipliers; }
};

class Estimate {
 public:
  Estimate(const Oriented& problem, const FilterSums& sums, const Design& design);

  [[nodiscard]] double us(int crews, int run) const;

 private:
  const Oriented& problem_;
  const FilterSums& sums_;
  const Design& design_;
  double tile_bytes_;
  // In cycles of a multiprocessor.
  double multiply_;  // a tile
  double keep_;      // an item's sums
  double store_;     // its results
};

}  // namespace chanwise::depthwise::gradient::gram
