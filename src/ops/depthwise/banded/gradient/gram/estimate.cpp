// How long a schedule of the Gram product takes.
#include <cmath>

#include "ops/depthwise/banded/gradient/gram/planning.h"
#include "ops/shared/partial_sums.h"

namespace chanwise::depthwise::gradient::gram {
namespace {

constexpr int least_paired_blocks = 7;  // A warpgroup's product takes no less time with fewer.

// The pairs of lines that a set multiplies.
int line_pairs(const Job& job, int set) {
  const Reach lines = job.lines();
  int count = 0;
  for (int distance = lines.first() + set; distance <= lines.last(); distance += job.sets)
    count += std::min(lines.output, lines.input - distance) - std::max(-distance, 0);
  return count;
}

}  // namespace

Estimate::Estimate(const Oriented& problem, const FilterSums& sums, const Design& design)
    : problem_(problem),
      sums_(sums),
      design_(design),
      tile_bytes_(problem.bytes / design.channel_groups / design.tiles) {
  const CostWeights weights(*problem.request.gpu);
  const Job& job = design.job;
  // The first scheduler has the sets with the most distances, but a warpgroup runs on all four.
  double pairs = 0;
  for (int index = 0; index < design.jobs(); index += 4 / job.warps())
    pairs += line_pairs(job, index / design.channels);
  const double product = job.paired
                             ? weights["banded_gram.paired_product"] * std::max(job.blocks(), least_paired_blocks)
                             : weights["banded_gram.product"] * job.blocks();
  const double warps = design.jobs() * job.warps();
  multiply_ = (problem.terms() > 1 ? weights["banded_gram.split"] : 1) *
                  (product * pairs + weights["banded_gram.line"] * warps * job.lines().input +
                   weights["banded_gram.turn"] * tile_bytes_ / bank_bytes) +
              weights["banded_gram.tile"] * design.passes();
  keep_ =
      (job.paired ? weights["banded_gram.paired_kept"] : weights["banded_gram.kept"]) * warps * job.bias_offset() / 32;
  store_ = weights["banded_gram.item"] * design.passes() +
           weights["banded_gram.result"] * design.channels * static_cast<double>(sums.taps) / 32;
}

double Estimate::us(int crews, int run) const {
  const Gpu& gpu = *problem_.request.gpu;
  const CostWeights weights(gpu);
  const int parts = ceil_div(design_.tiles, run), keeps = ceil_div(run, design_.longest_run);
  const double all_items = 1.0 * design_.channel_groups * parts, items = std::ceil(all_items / gpu.multiprocessors);
  const double multiplying = items * (run * multiply_ + keeps * keep_ + store_);

  const double busy = std::min<double>(all_items, gpu.multiprocessors);
  const double vector =
      problem_.has_channels_innermost() ? weights["banded_gram.vector"] : weights["banded_gram.run_vector"];
  const double arrival =
      tile_bytes_ *
      soft_max(weights["banded_gram.traffic"] * busy / gpu.bytes_per_us * gpu.cycles_per_us, vector / block_bytes);
  // A crew starts no copy while it waits for its last, and while it transposes them.
  const double gap = weights["banded_gram.round_trip"] +
                     weights["banded_gram.finish"] * crews * problem_.input.parts * tile_bytes_ / bank_bytes;
  const double loading =
      items * run * soft_max(arrival, (arrival + gap) / std::min(crews, design_.ring.slots.value - 1));
  // The first tile's load and the last one's products overlap nothing.
  const double first =
      (1 + weights["banded_gram.together"] * (std::min<double>(crews, items * run) - 1)) * arrival + gap;
  const double cycles =
      weights["banded_gram.start"] + soft_max(first + multiplying, loading + multiply_ + keep_ + store_);
  return launch_us + cycles / gpu.cycles_per_us + adding_us(parts, sums_.filters * sums_.results, gpu);
}

}  // namespace chanwise::depthwise::gradient::gram
