// How long filter.cu takes: its slowest stage or unit sets the pace, and the first tile and the last box overlap
// nothing.
#include <cmath>

#include "ops/depthwise/banded/pipeline/plan.h"

namespace chanwise::depthwise::pipeline {
namespace {

double product_of(const TileSizes& sizes) { return 1.0 * sizes[0] * sizes[1] * sizes[2] * sizes[3]; }

}  // namespace

JobWork work_of(const Oriented& problem, const Tables& tables, const JobShape& shape) {
  const Band& band = problem.band;
  const int inputs = ceil_div(problem.input.extent[column_axis], band.width);
  const int outputs = ceil_div(problem.output.extent[column_axis], block_columns);
  double meetings = 0;
  for (int diagonal = band.first; diagonal <= band.last; ++diagonal) {
    const int first = std::max(ceil_div(-diagonal, band.pace.stride), 0);
    meetings +=
        std::max(std::min(ceil_div(inputs * band.block_step() - diagonal, band.pace.stride), outputs) - first, 0);
  }
  const int across = shape.cells[column_axis] * shape.cell_jobs[column_axis];
  const double diagonals = 1.0 * (band.last - band.first + 1) / band.block_step();
  const double blocks = meetings / block_distance(band) / across;

  // Jobs at the top and the bottom skip a halo, if all their pieces lie there.
  const int halo = halo_of(tables.steps);
  const bool skips = shape.strips() == 1 && problem.height().pad >= i64{2} * halo * problem.rows.period();
  const double skipped = skips ? 2.0 / shape.cells[row_axis] : 0;
  const int ramp = std::min(halo, shape.pairs);
  const double passes = 1.0 * tables.passes / problem.rows.spread;
  return {.passes = passes,
          .sweeps = passes * std::min(diagonals, (blocks + 1) / 2),
          .inputs = tables.steps + shape.pairs - 1 - skipped * halo,
          .products = passes * blocks * (tables.steps * shape.pairs - skipped * ramp * (halo - (ramp - 1) / 2.0))};
}

Estimate::Copy Estimate::copy_of(const TiledTensor& tensor, const TileSizes& size, Direction direction) const {
  const int innermost = tensor.innermost(), grain = grain_of(tensor, size, innermost);
  const int packet_bytes = grain * tensor.element_bytes();
  const bool loads = direction == Direction::load, turns = innermost != column_axis;
  const int step = packets_in_step(innermost, loads && grain == 1 ? loose_grain : grain);
  TileSizes padded = size;
  padded[column_axis] = round_up(size[column_axis], tensor.block_width());
  const double packets = product_of(padded) / grain / 32;
  const bool walks_slices = innermost == row_axis || size[slice_axis] >= std::min(size[row_axis], 8);
  const bool asynchronous = loads && is_asynchronous(innermost, packet_bytes, tensor.parts) && !staged_;

  const double bytes = product_of(size) * tensor.element_bytes();
  const double run = tensor.element_bytes() * run_length(tensor, size);
  const double lines = std::max(bytes / run * (1 + (run - packet_bytes) / 128), packets);
  const double access = !loads         ? weights_["banded_pipeline.store"]
                        : asynchronous ? weights_["banded_pipeline.copy"]
                                       : weights_["banded_pipeline.load"];
  const double words = packets * ceil_div(packet_bytes, 4);
  return {
      .packets = packets,
      .walk_packets = 1.0 * step * size[walks_slices ? slice_axis : row_axis],
      .rounds = walks_slices && innermost != row_axis,
      .through_cache = !asynchronous || packet_bytes < 16,
      .batch = loads && !asynchronous ? 1.0 * packets_in_flight(packet_bytes) : 0,
      .instructions = access * packets + words * ((turns ? weights_["banded_pipeline.turn"] : 0) +
                                                  (loads && staged_ ? weights_["banded_pipeline.stage"] : 0)),
      .passes = weights_["banded_pipeline.copy_pass"] * std::max(words, packets) +
                (loads ? weights_["banded_pipeline.loaded_line"] : weights_["banded_pipeline.stored_line"]) * lines +
                (!loads && run < 32 ? weights_["banded_pipeline.short_run"] * bytes / run : 0)};
}

Estimate::Estimate(const Oriented& problem, const Arrangement& plan, const JobWork& work)
    : gpu_(*problem.request.gpu),
      weights_(gpu_),
      staged_(problem.stages.prologue),
      memory_(weights_["banded_pipeline.traffic"] * problem.bytes / gpu_.bytes_per_us * gpu_.cycles_per_us),
      load_(copy_of(problem.input, plan.tiles.size, Direction::load)),
      store_(copy_of(problem.output, plan.boxes.size, Direction::store)),
      jobs_(product_of(plan.shape.cells) * product_of(plan.shape.cell_jobs) *
            static_cast<double>(problem.geometry.images) / plan.groups / plan.group_tiles),
      job_products_(work.products) {
  const double kept = plan.shape.pairs * (problem.output.parts + plan.addends + (problem.stages.sums ? 1 : 0));
  job_instructions_ =
      weights_["banded_pipeline.pair"] * kept + weights_["banded_pipeline.pass"] * work.passes +
      work.sweeps * (weights_["banded_pipeline.sweep"] + weights_["banded_pipeline.step"] * plan.tables.steps +
                     weights_["banded_pipeline.input"] * work.inputs);
  job_passes_ = weights_["banded_pipeline.job_pass"] *
                (6 * kept + 4 * work.sweeps * (plan.tables.steps + plan.tiles.pitches.conflicts * work.inputs));
  table_walks_ = static_cast<double>(plan.tables.bytes) * plan.tiles.cells[channel_axis] / (32 * 10 * entry_bytes);
}

double Estimate::us(const Arrangement& plan) const {
  const Roles& roles = plan.roles;
  const double trip = weights_["banded_pipeline.round_trip"], latency = weights_["banded_pipeline.copy_latency"];
  const auto walks = [](const Copy& copy, int warps) { return std::ceil(copy.packets / copy.walk_packets / warps); };
  const auto instructions = [&](const Copy& copy, int warps) {  // of each warp
    return weights_["banded_pipeline.box"] + copy.instructions / warps +
           (copy.rounds ? weights_["banded_pipeline.round"] : weights_["banded_pipeline.start"]) * walks(copy, warps);
  };
  const auto filling = [&](double groups, int warps) {
    return std::ceil(groups * table_walks_ / warps) * weights_["banded_pipeline.table_walk"];
  };

  // For one tile, in cycles.
  const double boxes = 1.0 * plan.tiles.jobs / plan.boxes.jobs;
  const double load_walks = walks(load_, roles.loaders);
  const double trips =
      load_.batch == 0 ? 0 : load_walks * std::ceil(load_.packets / roles.loaders / load_walks / load_.batch);
  const bool starves = plan.starves_cache && load_.through_cache;
  const double loading = latency * instructions(load_, roles.loaders) + trip * trips +
                         (starves ? weights_["banded_pipeline.starved_pass"] * load_.passes : 0);
  const double storing = (1 + plan.addends) * latency * instructions(store_, roles.crew_warps);
  const double own = jobs_ * job_instructions_ + weights_["banded_pipeline.job"] * plan.tiles.jobs;
  const double multiplying =
      weights_["banded_pipeline.latency"] * own + weights_["banded_pipeline.product_latency"] * jobs_ * job_products_;
  const double products = weights_["banded_pipeline.product"] * product_cycles(gpu_) * jobs_ * job_products_;
  const double passes = jobs_ * job_passes_ + load_.passes + boxes * (1 + plan.addends) * store_.passes;
  const double issuing =
      weights_["banded_pipeline.issue"] * (own + roles.loaders * instructions(load_, roles.loaders) +
                                           boxes * roles.crew_warps * instructions(store_, roles.crew_warps));
  const double run = plan.longest_run;
  const double busy = std::min<double>(roles.multipliers, run * jobs_);
  const double job = slowest(multiplying, products * busy) / jobs_;
  const double memory = memory_ * plan.deals * plan.runs * plan.sharers / plan.groups / plan.group_tiles;
  const double arriving = weights_["banded_pipeline.arrival"] * trip + slowest(loading, load_.passes, memory / 2);

  const double groups = std::ceil(run / plan.group_tiles);
  const double refills = std::max(groups - plan.table_slots, 0.0) * filling(1, roles.loaders);
  const double tile_held = arriving + job + slowest(multiplying / busy, products) * (1 - 1 / std::max(jobs_, 1.0));
  const double box_held = storing + job * std::min(plan.boxes.jobs / 2.0, 1.0) / 2;
  const double pace = slowest(
      multiplying / busy, products + issuing, passes, memory_ / run, loading + refills / run,
      boxes * storing / roles.crews,
      run > plan.tiles.slots ? weights_["banded_pipeline.tile_held"] * tile_held / plan.tiles.slots : 0,
      run * boxes > plan.boxes.slots ? weights_["banded_pipeline.box_held"] * boxes * box_held / plan.boxes.slots : 0);
  const double start = slowest(weights_["banded_pipeline.first_tile"] * arriving,
                               filling(std::min<double>(groups, plan.table_slots), roles.multipliers));
  const double end = weights_["banded_pipeline.last_tile"] * pace + weights_["banded_pipeline.last_job"] * job +
                     weights_["banded_pipeline.last_box"] * slowest(storing, store_.passes);
  const double stalls = plan.table_slots == 1 ? refills + (groups - 1) * job : 0;
  return launch_us + (weights_["banded_pipeline.block"] + start + run * pace + stalls + end) / gpu_.cycles_per_us;
}

}  // namespace chanwise::depthwise::pipeline
