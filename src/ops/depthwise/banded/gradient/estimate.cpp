// How long a schedule of the weight gradient takes.
#include <cmath>

#include "ops/depthwise/banded/gradient/planning.h"
#include "ops/shared/partial_sums.h"

namespace chanwise::depthwise::gradient {
namespace {

// The share of the tiles along an axis that lies in the tensor.
double fill_of(const Tiles& tiles, int axis, int extent) {
  return 1.0 * extent / (tiles.count[axis] * tiles.step[axis]);
}

// What the loaders do for a tile.
class Loading {
 public:
  double bytes = 0;
  double instructions = 0;
  double shared_passes = 0;
  double round_trips = 0;

  Loading(const Phased& phased, const Design& design) : design_(design), weights_(*phased.problem.request.gpu) {
    const Job& job = design.job;
    const Tiles& tiles = design.tiles;
    const double fill = fill_of(tiles, slice_axis, job.input_slices) * fill_of(tiles, row_axis, job.input_rows) *
                        fill_of(tiles, column_axis, job.columns.output);
    add(phased.input, tiles.input.size, fill);
    // A norm's gradient also loads the saved output, and stores its result.
    add(phased.gradient, tiles.gradient.size, fill * (2 * tiles.gradients - 1));
    const Stages& stages = phased.problem.stages;
    const double rewritten =
        (stages.prologue ? tiles.input.bytes() : 0) + (stages.norm_gradient ? 1.6 * tiles.gradient.bytes() : 0);
    instructions += weights_["banded_gradient.tile"] * 2 * design.warps.loaders +
                    weights_["banded_gradient.stage"] * fill * rewritten / warp_block_bytes;
    if (design.in_place || stages.any()) round_trips += 1.0 / design.warps.crews;
  }

 private:
  static constexpr int warp_block_bytes = 32 * block_bytes;
  static constexpr int lines_in_flight = 512;

  void add(const TiledTensor& tensor, const TileSizes& size, double fill) {
    const int innermost = tensor.innermost();
    const double own_bytes = fill * tensor.element_bytes() * size[0] * size[1] * size[2] * size[3];
    const int packet = grain_of(tensor, size, innermost) * tensor.element_bytes();
    const bool asynchronous = design_.in_place || is_asynchronous(innermost, packet, tensor.parts);
    const bool in_blocks = packet == 2 && innermost == column_axis && tensor.stride[innermost] == 1;
    const double padded = own_bytes * round_up(size[column_axis], block_columns) / size[column_axis];
    const double packets = padded / (32 * (in_blocks ? block_columns * tensor.element_bytes() : packet));
    const double run_bytes = tensor.element_bytes() * run_length(tensor, size);
    const double lines = own_bytes / std::min(run_bytes, 128.0);
    bytes += own_bytes * (1 + weights_["banded_gradient.sector"] * std::max(32 / run_bytes - 1, 0.0));
    shared_passes +=
        std::max(packets, own_bytes / bank_bytes) * (asynchronous ? 1 : 2) + weights_["banded_gradient.line"] * lines;
    if (asynchronous) {
      // Narrow copies each hold a line of the L1 cache, which has few.
      if (packet < block_bytes) round_trips += lines / lines_in_flight;
      instructions += packets * weights_["banded_gradient.copy"];
    } else if (in_blocks) {
      instructions += packets * weights_["banded_gradient.block"];
      round_trips += std::ceil(packets / (4 * design_.warps.loaders));
    } else {
      instructions += packets * weights_["banded_gradient.load"];
      round_trips += std::ceil(packets / (packets_in_flight(packet) * design_.warps.loaders));
    }
    if (!design_.in_place) return;
    instructions += weights_["banded_gradient.finish"] * own_bytes / warp_block_bytes;
    shared_passes += 2 * own_bytes / bank_bytes;
  }

  const Design& design_;
  CostWeights weights_;
};

// What a team does for a tile, and in how many turns of one warp.
struct Multiplying {
  Demand demand;
  double turns;
};

Multiplying band_multiplying(const Design& design, const Band& band, int terms, CostWeights weights) {
  const Job& job = design.job;
  const Tiles& tiles = design.tiles;
  const double groups = 1.0 * ceil_div(job.input_slices, 1 << tiles.slice_bits) / tiles.count[slice_axis];
  const double steps = std::min(1.0 * tiles.strip_rows, 1.0 * job.input_rows / tiles.count[row_axis] + 1);
  const double unskipped = job.rows_met / tiles.count[row_axis] + (band.gradient_blocks > 2 ? 0.5 : 2 * job.row_sets);
  const double met = job.skips() ? std::min(unskipped, steps) : steps;
  const int row_splits = design.warps.splits / design.piece_splits;
  Demand demand = job.step * (groups * (met + steps) / 2);
  demand.matrix_products =
      job.step.matrix_products * groups * met * std::sqrt(job.taps.rows / (job.rows.group_taps + 0.5));
  demand.instructions *= weights["banded_gradient.band_instruction"];
  demand.instructions += weights["banded_gradient.piece"] * groups * terms * row_splits * job.row_sets;
  return {demand, groups * steps * job.row_sets};
}

Multiplying shifted_multiplying(const Design& design, int parts, CostWeights weights) {
  const Job& job = design.job;
  const Tiles& tiles = design.tiles;
  const double quads =
      fill_of(tiles, slice_axis, job.input_slices) *
      ceil_div(tiles.step[slice_axis] * tiles.strips * ceil_div(tiles.step[column_axis], block_columns), 4);
  const double rows = (tiles.strips > 1 ? 1 : fill_of(tiles, row_axis, job.input_rows)) * tiles.strip_rows;
  Demand demand = job.step * (quads * rows / job.shape.rows * design.warps.warp_channels);
  if (job.shape.slides()) {
    const double slides = quads * std::min(rows, 8.0) / job.shape.rows * design.warps.warp_channels * parts;
    demand += Demand{.shared_passes = 4.0 * job.shape.blocks,
                     .instructions = weights["banded_gradient.slide"] * job.shape.blocks} *
              slides;
  }
  demand.instructions += weights["banded_gradient.piece"] * quads;
  return {demand, quads};
}

}  // namespace

Estimate::Estimate(const Phased& phased, const Design& design) : phased_(phased), design_(design) {
  const Gpu& gpu = *phased.problem.request.gpu;
  const CostWeights weights(gpu);
  const Job& job = design.job;
  const Warps& warps = design.warps;
  const Loading loading(phased, design);
  load_ = weights["banded_gradient.load_latency"] * loading.instructions / warps.loaders +
          weights["banded_gradient.round_trip"] * loading.round_trips;

  const auto [team, turns] = job.band ? band_multiplying(design, *job.band, phased.problem.terms(), weights)
                                      : shifted_multiplying(design, phased.input.parts, weights);
  const int members = warps.splits * warps.row_sets;
  const double rate = product_cycles(gpu);
  const double product = weights["banded_gradient.product"] * rate;
  turn_ = (weights["banded_gradient.product_latency"] * rate * team.matrix_products +
           weights["banded_gradient.latency"] * team.instructions) /
          turns;
  // A warp takes whole turns, and can only fall behind the others by the length of the ring.
  const double ahead = design.slots - 1;
  const double own_turns = std::lerp(turns / members, std::ceil(ahead * turns / members) / ahead,
                                     job.band ? 0 : weights["banded_gradient.uneven"]);
  // The busiest of the four schedulers sets the pace. There, other instructions and the products hardly overlap.
  const double teams = 1.0 * warps.teams * round_up(warps.multipliers(), 4) / warps.multipliers();
  const double instructions =
      teams * team.instructions + weights["banded_gradient.tile"] * warps.multipliers() + loading.instructions;
  multiply_ =
      soft_max(teams * product * team.matrix_products + weights["banded_gradient.instruction"] * instructions,
               weights["banded_gradient.shared_pass"] * (warps.teams * team.shared_passes + loading.shared_passes),
               turn_ * std::max(own_turns, 1.0 / design.slots) + weights["banded_gradient.tile_latency"]);

  const double results =
      1.0 * warps.warp_channels * job.taps.slices * job.taps.rows * job.taps.columns / (32 * members);
  const double kept = 4.0 * warps.warp_channels * job.products() * (job.band ? 1 : job.shape.rows / 2.0);
  item_ = weights["banded_gradient.item"] + (weights["banded_gradient.result"] * results * (1 + 0.2 * warps.splits) +
                                             weights["banded_gradient.kept"] * kept) *
                                                (3 + warps.multipliers() / 4.0);

  const double bytes = phased.problem.bytes * design.tiles.gradients;
  const double reread = std::max(design.items_per_run() * design.tile_count * loading.bytes - bytes, 0.0);
  memory_ = (weights["banded_gradient.traffic"] * bytes + weights["banded_gradient.reread"] * reread) /
            gpu.bytes_per_us * gpu.cycles_per_us;
}

double Estimate::us(int run) const {
  const Gpu& gpu = *phased_.problem.request.gpu;
  const CostWeights weights(gpu);
  const int parts = ceil_div(design_.tile_count, run);
  const double mean_items = design_.items_per_run() * parts / gpu.multiprocessors;
  const double items = std::ceil(mean_items);  // of the busiest block
  const double multiplying = items * (run * multiply_ + item_);
  // About 70% of the multiprocessors can draw the memory's whole bandwidth.
  const double streaming = soft_max(items * run * load_, memory_ * std::max(0.7 * items / mean_items, 1.0));
  // The first tile's load and the last turn overlap nothing, and a short ring leaves more exposed.
  const double exposed = 1 / (items * run) + weights["banded_gradient.stall"] / design_.slots;
  const double cycles = weights["banded_gradient.start"] + soft_max(multiplying, streaming) +
                        exposed * std::min(multiplying, streaming) + turn_ / 2;
  return launch_us + cycles / gpu.cycles_per_us + adding_us(parts, phased_.sums.filters * phased_.sums.results, gpu);
}

}  // namespace chanwise::depthwise::gradient
