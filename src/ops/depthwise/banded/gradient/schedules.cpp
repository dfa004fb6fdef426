// Lists the schedules of band.cu and shifts.cu, the gradients of weight and bias.
#include <bit>
#include <limits>
#include <numeric>
#include <utility>

#include "ops/depthwise/banded/gradient/planning.h"
#include "ops/shared/partial_sums.h"
#include "runtime/matrix_cores.h"

namespace chanwise::depthwise {
namespace gradient {
namespace {

// The tiles of a phase start at any row and slice.
TiledTensor in_phases(TiledTensor tensor, int row_step, int slice_step) {
  const i64 offsets = tensor.grain | tensor.stride[row_axis] | tensor.stride[slice_axis];
  tensor.grain = tensor.innermost() == row_axis ? 1 : static_cast<int>(offsets & -offsets);
  tensor.stride[row_axis] *= row_step;
  tensor.stride[slice_axis] *= slice_step;
  return tensor;
}

bool can_finish_in_place(const TiledTensor& tensor, const Placed& tile) {
  return tensor.innermost() == channel_axis && grain_of(tensor, tile.size, channel_axis) > 1;
}

bool needs_registers(const TiledTensor& tensor) {
  return tensor.parts > 1 || tensor.innermost() == row_axis || grain_of(tensor, tensor.extent, tensor.innermost()) == 1;
}

class Planner {
 public:
  Planner(const Oriented& problem, Shortlist& shortlist)
      : problem_(problem),
        shortlist_(shortlist),
        gpu_(*problem.request.gpu),
        phased_{problem, in_phases(problem.input, problem.rows.period(), problem.slices.period()),
                in_phases(problem.output, problem.rows.output_step(), problem.slices.output_step()),
                partial_sums_of(problem.problem, problem.unfolded)},
        most_parts_(most_parts(phased_.sums, problem.problem.input.dtype, problem.request)),
        loaders_work_(problem.stages.any() || needs_registers(phased_.input) || needs_registers(phased_.gradient)) {}

  // More multipliers hide each other's latencies, but loaders that work on each element may need the warps more.
  void offer(const Job& job) {
    const int loaders = gpu_.is_amd() ? 2 : 4;
    // On other cards, the registers of so many warps would spill.
    if (gpu_.architecture != 90) return offer_channels(job, matrix_warps(12, gpu_) - loaders, loaders);
    offer_channels(job, 12, 4);
    if (loaders_work_) offer_channels(job, 8, 8);
  }

 private:
  void offer_channels(const Job& job, int multipliers, int loaders) {
    const auto multiplier = static_cast<int>(problem_.geometry.multiplier);
    const int most_teams = multipliers / job.row_sets;
    const bool last = problem_.has_channels_innermost();
    int previous = 0;
    for (const int wanted : last ? std::array{4, 8, 16, 24, 32} : std::array{1, 2, 3, 4, 8}) {
      const int channels = std::min(round_up(wanted, multiplier), problem_.output.extent[channel_axis]);
      if (most_teams == 0 || std::exchange(previous, channels) == channels) continue;
      const auto each = static_cast<int>(std::bit_ceil(static_cast<unsigned>(ceil_div(channels, most_teams))));
      const bool may_have_several =
          last && !job.band && multiplier == 1 && each * job.products() <= most_products(gpu_);
      if (channels % each != 0 || (each > 1 && !may_have_several) || each > 8) continue;
      const int teams = channels / each;
      const Warps warps{teams, most_teams / teams, job.row_sets, each, loaders};
      offer_tiles(job, warps);
    }
  }

  void offer_tiles(const Job& job, const Warps& warps) {
    const int ring_offset =
        round_up(totals_offset + warps.channels() * warps.splits * job.taps.total_bytes(), bank_bytes);
    const int room = gpu_.shared_bytes_per_block - ring_offset;
    const int most_bits = job.band ? static_cast<int>(std::bit_width(std::min(job.input_slices, pieces) - 1U)) : 0;
    // A band's pieces are strips of fewer images only as far as that keeps their rows together.
    bool has_whole_rows = false;
    for (int slice_bits = most_bits; slice_bits >= 0 && !has_whole_rows; --slice_bits) {
      int previous = 0;
      for (const int slots : {2, 3, 5, 10}) {
        const std::optional<Tiles> tiles = tiles_for(problem_, job, warps, room / slots, slice_bits);
        if (!tiles) break;
        has_whole_rows = has_whole_rows || tiles->count[row_axis] == 1;
        const double count = 1.0 * tiles->count[column_axis] * tiles->count[row_axis] * tiles->count[slice_axis] *
                             problem_.rows.output_step() * problem_.slices.output_step() *
                             static_cast<double>(problem_.geometry.images);
        const double all = count * job.groups() * tiles->count[channel_axis];
        if (2 * all > std::numeric_limits<int>::max()) break;
        if (2 * tiles->bytes() > room) continue;
        if (std::exchange(previous, tiles->bytes()) != tiles->bytes())
          offer_runs(design_of(job, warps, *tiles, ring_offset, static_cast<int>(count)));
        // Smaller tiles only serve to fill the card.
        if (slots > 2 && all > 4 * gpu_.multiprocessors) break;
      }
    }
  }

  [[nodiscard]] Design design_of(const Job& job, Warps warps, const Tiles& tiles, int ring_offset,
                                 int tile_count) const {
    // Loads of less than 16 bytes, and those into registers, need room in the L1 cache, which has what is left.
    const auto slots_in = [&](int bytes) { return (bytes - ring_offset) / tiles.bytes(); };
    const int slots = std::min(slots_in(gpu_.shared_bytes_per_block),
                               std::clamp(slots_in(gpu_.shared_bytes_per_block * 7 / 10), 3, most_slots));
    const bool in_place =
        can_finish_in_place(phased_.input, tiles.input) && can_finish_in_place(phased_.gradient, tiles.gradient);
    // While one crew waits for its copies, another can start its own.
    if (slots > 2 && (in_place || problem_.stages.any())) warps.crews = 2;
    const int groups = ceil_div(tiles.step[slice_axis], 1 << tiles.slice_bits) * problem_.terms();
    return {.job = job,
            .warps = warps,
            .tiles = tiles,
            .ring_offset = ring_offset,
            .slots = slots,
            .tile_count = tile_count,
            .piece_splits = std::gcd(warps.splits, groups),
            .in_place = in_place};
  }

  // Shorter runs fill the card better, but leave more parts to add up.
  void offer_runs(const Design& design) {
    const Estimate estimate(phased_, design);
    const double filling = gpu_.multiprocessors / design.items_per_run();
    int previous = 0;
    for (const int rounds : {0, 1, 2, 3, 4, 6, 8}) {
      const int parts = std::clamp(static_cast<int>(rounds * filling), 1, most_parts_);
      const int run = ceil_div(design.tile_count, parts);
      if (std::exchange(previous, run) != run)
        shortlist_.offer(estimate.us(run), [&] { return schedule_of(phased_, design, run); });
    }
  }

  const Oriented& problem_;
  Shortlist& shortlist_;
  const Gpu& gpu_;
  Phased phased_;
  int most_parts_;
  bool loaders_work_;
};

}  // namespace
}  // namespace gradient

void offer_gradient_schedules(const Oriented& problem, Shortlist& shortlist) {
  gradient::gram::offer_schedules(problem, shortlist);
  gradient::Planner planner(problem, shortlist);
  for (const gradient::Job& job : gradient::jobs_for(problem)) planner.offer(job);
}

}  // namespace chanwise::depthwise
