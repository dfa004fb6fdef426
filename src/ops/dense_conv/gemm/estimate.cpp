// How long a tiling takes for one piece of the batch.
#include <algorithm>
#include <cmath>

#include "ops/dense_conv/gemm/task.h"
#include "ops/shared/cost.h"

namespace chanwise::dense_conv::gemm {
namespace {

// The largest of some limits, and a little more where others come close.
template <class... Limits>
double longest(Limits... limits) {
  return std::sqrt(std::sqrt(((limits * limits * limits * limits) + ...)));
}

// What one step asks of a multiprocessor, in cycles.
struct Step {
  double products;
  double shared;   // memory
  double copies;   // from the second-level cache
  double issuing;  // all but the products
};

Step step_of(const Task& task, const Shape& shape, CostWeights weights) {
  const bool splits = shape.planes == 2 && task.engine != Engine::scalar;
  const int terms = splits ? 3 : 1;
  const int copied = shape.panels() * shape.planes;
  const int rewritten = splits ? copied : task.problem().affine ? task.feature_panels(shape) * shape.planes : 0;
  const int pairs = shape.row_panels() * shape.column_panels;
  const int warp_reads = shape.teams * (shape.team_panels + 4 * shape.column_panels) * shape.planes;
  const double read = task.engine == Engine::warpgroup ? terms * (shape.row_panels() + pairs)
                                                       : warp_reads * (task.engine == Engine::scalar ? 4.0 : 1);
  const double pair_cycles = task.engine == Engine::warpgroup ? weights["gemm.warpgroup_pair"]
                             : task.engine == Engine::warp    ? weights["gemm.warp_pair"]
                                                              : weights["gemm.scalar_pair"];
  // Without tensor cores a 16-bit value of the columns is widened for two multiply-adds in each panel of rows.
  const double widening = task.engine == Engine::scalar && shape.planes == 1 ? 1 + 0.5 / shape.team_panels : 1;
  return {.products = pairs * terms * pair_cycles * widening,
          .shared = 64 * (copied + 2 * rewritten + read),
          .copies = weights["gemm.panel_from_l2"] * copied,
          .issuing = weights["gemm.copy_issue"] * copied + weights["gemm.rewrite_issue"] * rewritten +
                     weights["gemm.team_issue"] * shape.teams};
}

}  // namespace

double estimate_us(const Task& task, const Tiling& tiling, const Gpu& gpu) {
  const Shape& shape = tiling.shape;
  const CostWeights weights(gpu);
  const Step step = step_of(task, shape, weights);
  const double busy = longest(step.products, step.shared, step.copies, step.issuing);
  // A block that has a multiprocessor to itself waits for its copies, and without a lag for its products too.
  const double alone = longest(weights["gemm.round_trip"] / shape.ahead, step.products + (shape.lag == 0 ? 150 : 0),
                               3.0 * step.issuing / shape.teams);
  const double storing = shape.rows() * shape.columns() * (tiling.all_parts() > 1 ? 0.1 : 0.08);
  const auto wave = [&](double blocks) {
    return longest(blocks * (tiling.steps * busy + storing), tiling.steps * alone + storing + weights["gemm.setup"]);
  };
  const double blocks = std::ceil(static_cast<double>(tiling.tiles) * tiling.parts / gpu.multiprocessors);
  const double waves = std::floor(blocks / tiling.resident_blocks), rest = blocks - waves * tiling.resident_blocks;
  const double cycles = waves * wave(tiling.resident_blocks) + (rest > 0 ? wave(rest) : 0);
  const double adding =
      tiling.all_parts() == 1 ? 0 : 2.5 + static_cast<double>(tiling.partial_bytes()) / gpu.bytes_per_us;
  return launch_us + longest(cycles / gpu.cycles_per_us, weights["gemm.traffic"] * task.bytes / gpu.bytes_per_us) +
         adding / tiling.rounds;
}

}  // namespace chanwise::dense_conv::gemm
