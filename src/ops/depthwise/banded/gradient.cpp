// The schedules of gradient.cu: the gradients of weight and bias.
#include <utility>

#include "ops/depthwise/banded/gradient_parameters.h"
#include "ops/depthwise/banded/tiling.h"
#include "ops/shared/partial_sums.h"

namespace chanwise::depthwise {
namespace {

constexpr int most_pairs = 8;
constexpr int most_diagonals = 5;
constexpr int most_products = 21;  // four registers each

struct GradientShape {
  int pairs;
  int diagonals;

  // Sets the registers per thread: the fewest at which the kernel does not spill.
  [[nodiscard]] int resident_threads() const {
    const int registers = 4 * pairs * (diagonals + 1) + 2 * diagonals + 4;
    return registers <= 36 ? 768 : registers <= 52 ? 640 : registers <= 84 ? 512 : 384;
  }
};

class GradientPlanner {
 public:
  GradientPlanner(const Oriented& problem, Shortlist& shortlist, GradientShape shape)
      : problem_(problem),
        shortlist_(shortlist),
        shape_(shape),
        stride_(problem.band.pace.stride),
        tap_groups_(problem.rows.tap_step() *
                    ceil_div(static_cast<int>(problem.height().taps), 2 * shape.pairs * problem.rows.tap_step())),
        diagonal_sets_(stride_ * ceil_div(problem.band.last - problem.band.first + 1, stride_ * shape.diagonals)),
        sums_(partial_sums_of(problem.problem, problem.unfolded)),
        most_parts_(most_parts(sums_, problem.problem.input.dtype, problem.request)),
        products_per_block_(products_per_block()) {}

  void offer_tiles(int slice_bits) {
    const TileSizes& extent = problem_.output.extent;
    const int phases = problem_.rows.output_step();
    const int strips = pieces >> slice_bits;
    const int blocks = ceil_div(extent[column_axis], block_columns);
    for (const int rows : even_cuts(ceil_div(extent[row_axis], strips * phases), 32)) {
      if (rows < 4 && rows * strips * phases < extent[row_axis]) continue;
      // With few slices the strips share the banks, and only an odd distance spreads them over all.
      for (int strip_rows = rows; strip_rows <= (slice_bits < 3 ? rows | 1 : rows); ++strip_rows) {
        const int band = strip_rows * strips * phases;
        const double steps = std::max(mean_steps(strips, strip_rows), 1.0);
        for (const int across : even_cuts(blocks, 32)) {
          if (across < std::min(blocks, 3)) continue;
          for (const int down : even_cuts(ceil_div(extent[row_axis], band), 4)) {
            for (const int deep : even_cuts(ceil_div(extent[slice_axis], 1 << slice_bits), 4 / down)) {
              const TileSizes size{across * block_columns, down * band, 1, deep << slice_bits};
              offer_jobs({problem_, size, slice_bits, strip_rows, down * phases}, strip_rows, down * phases * deep,
                         steps);
            }
          }
        }
      }
    }
  }

 private:
  // The blocks of the input that one of the gradient meets, on average.
  [[nodiscard]] double products_per_block() const {
    const int last_input = (problem_.input.extent[column_axis] - 1) / block_columns;
    return edge_mean(ceil_div(problem_.output.extent[column_axis], block_columns), [&](int block) {
      return std::max(std::min(stride_ * block + problem_.band.last, last_input) -
                          std::max(stride_ * block + problem_.band.first, 0) + 1,
                      0);
    });
  }

  // The rows of a strip that a job does not skip, on average.
  [[nodiscard]] double mean_steps(int strips, int strip_rows) const {
    const Axis& axis = problem_.height();
    const Pace pace = problem_.rows;
    const i64 band = i64{strip_rows} * strips * pace.output_step();
    const int job_rows = 2 * shape_.pairs;
    return edge_mean(ceil_div(problem_.output.extent[row_axis], static_cast<int>(band)), [&](int index) {
      return edge_mean(tap_groups_ / pace.tap_step(), [&](int group) {
        const i64 top = index * band * pace.stride + i64{group} * job_rows * pace.period() - axis.pad;
        const i64 first = std::max<i64>(ceil_div(-top, pace.period()) - ((strips - 1) * strip_rows + job_rows - 1), 0);
        const i64 end = std::min({ceil_div(axis.input - top, pace.period()), i64{strip_rows},
                                  ceil_div(axis.output - index * band, pace.output_step())});
        return static_cast<double>(std::max<i64>(end - first, 0));
      });
    });
  }

  void offer_jobs(TilePair tile, int strip_rows, int groups, double steps) {
    const CostWeights weights(*problem_.request.gpu);
    const int slots =
        problem_.slice_taps() * static_cast<int>(problem_.height().taps * problem_.width().taps) + tap_groups_;
    // The share of the tiles' columns that lie in the image.
    const double fill = 1.0 * round_up(tile.tiling.extent[column_axis], block_columns) /
                        (tile.tiling.count[column_axis].value * round_up(tile.output[column_axis], block_columns));
    for (const int channels : problem_.channel_counts()) {
      tile.set_channels(channels);
      for (const int splits : even_cuts(groups, 4)) {
        const int sum_length =
            ceil_div(groups, splits) * ceil_div(tile.output[column_axis], block_columns) * strip_rows;
        if (problem_.terms() > 1 && sum_length > longest_float_sum) continue;
        const int jobs = channels * problem_.slice_taps() * splits * tap_groups_;
        for (const int warps : even_cuts(jobs, std::min(most_warps, shape_.resident_threads() / 32))) {
          if (warps < 3 && warps < jobs) continue;
          const int totals = zero_bytes + warps * scratch_bytes(shape_.diagonals, stride_);
          const i64 input_offset = round_up(totals + i64{4} * channels * splits * slots, bank_bytes);
          const i64 gradient_offset = input_offset + tile.input_pitches.bytes(channels);
          const i64 shared_bytes = gradient_offset + tile.output_pitches.bytes(channels);
          if (shared_bytes > problem_.request.gpu->shared_bytes_per_block) break;
          TileCopy input = tile_copy(tile.source, tile.input, tile.input_pitches, 32 * warps, Direction::load);
          TileCopy gradient = tile_copy(problem_.output, tile.output, tile.output_pitches, 32 * warps, Direction::load);
          input.layout.offset = static_cast<int>(input_offset);
          gradient.layout.offset = static_cast<int>(gradient_offset);
          Grid one_tile{.threads = 32 * warps,
                        .shared_bytes = static_cast<int>(shared_bytes),
                        .resident_threads = shape_.resident_threads(),
                        .bytes = problem_.bytes,
                        .stages_bytes = true,
                        .copying = {.instructions = weights["banded.gradient_setup"] * warps},
                        .computing = job_demand(tile, problem_.terms() * fill * groups / splits, steps) * jobs,
                        .busy_warps = fill * steps / strip_rows * jobs / ceil_div(jobs, warps)};
          one_tile.copying += demand_of(input, tile.input, 32 * warps, weights);
          one_tile.copying += demand_of(gradient, tile.output, 32 * warps, weights);
          offer_runs(tile.tiling, splits, one_tile, [&](int run, const Grid& grid) {
            return schedule_of({.sums = sums_,
                                .geometry = problem_.geometry,
                                .tiling = tile.tiling,
                                .input = input.layout,
                                .gradient = gradient.layout,
                                .run = run,
                                .strip_rows = strip_rows,
                                .groups = groups,
                                .tap_groups = Divisor::of(tap_groups_),
                                .splits = Divisor::of(splits),
                                .warps = Divisor::of(warps),
                                .results = Divisor::of(static_cast<int>(sums_.results)),
                                .first_diagonal = problem_.band.first,
                                .last_diagonal = problem_.band.last,
                                .diagonal_sets = diagonal_sets_,
                                .totals = totals,
                                .slots = slots},
                               problem_.constants(input, gradient, grid.resident_threads), grid);
          });
        }
      }
    }
  }

  [[nodiscard]] Demand job_demand(const TilePair& tile, double groups, double steps) const {
    const CostWeights weights(*problem_.request.gpu);
    const double products = groups * ceil_div(tile.output[column_axis], block_columns) * products_per_block_;
    const double passes =
        std::min(products, groups * ceil_div(tile.input[column_axis], block_columns) * diagonal_sets_ / stride_);
    const double input_loads = passes * (steps + shape_.pairs);
    const double gradient_loads = products * (steps + 1);
    const int sums = diagonal_sets_ * 2 * shape_.pairs *
                     (2 * shape_.diagonals + 10 * ceil_div(scratch_columns(shape_.diagonals, stride_), 32));
    return {.matrix_products = products * steps * shape_.pairs,
            .shared_passes = 4 * tile.input_pitches.conflicts * input_loads +
                             2 * tile.output_pitches.conflicts * gradient_loads + sums,
            .instructions = diagonal_sets_ * (weights["banded.diagonal_set"] + weights["banded.group"] * groups) +
                            weights["banded.pass"] * passes +
                            (weights["banded.input_load"] + weights["banded.pair"] * shape_.pairs) * input_loads +
                            gradient_loads + weights["banded.diagonal_sum"] * sums};
  }

  // A block takes a run of tiles. Shorter runs fill the card better, but leave more parts to add up.
  void offer_runs(const Tiling& tiling, int splits, const Grid& one_tile, auto build) {
    const Gpu& gpu = *problem_.request.gpu;
    const double results = 1.0 * tiling.size[channel_axis] * static_cast<double>(sums_.results);
    const int channel_groups = tiling.count[channel_axis].value;
    const int enough_parts = ceil_div(16 * gpu.multiprocessors, channel_groups);
    for (const int most : even_cuts(tiling.tiles, std::min(most_parts_, enough_parts))) {
      const int run = ceil_div(tiling.tiles, most);
      const int parts = ceil_div(tiling.tiles, run);
      Grid grid = one_tile;
      grid.blocks = 1.0 * channel_groups * parts;
      grid.copying = one_tile.copying * run;
      grid.copying += {.shared_passes = results * splits / 16, .instructions = results * 3, .lines = results / 32};
      grid.computing = one_tile.computing * run;
      shortlist_.offer(estimate_us(grid, gpu) + adding_us(parts, sums_.filters * sums_.results, gpu),
                       [&] { return build(run, grid); });
    }
  }

  [[nodiscard]] Schedule schedule_of(BandedGradient p, std::vector<Constant> constants, const Grid& grid) const {
    p.sums.parts = ceil_div(p.tiling.tiles, p.run);
    constants.insert(constants.end(), {{"JOB_PAIRS", shape_.pairs}, {"JOB_DIAGONALS", shape_.diagonals}});
    Schedule schedule{.label = problem_.label(p.tiling, p.warps.value) +
                               " job=" + join({shape_.pairs, shape_.diagonals, p.strip_rows}) +
                               " splits=" + std::to_string(p.splits.value) + " run=" + std::to_string(p.run),
                      .launches = {{.kernel = {.file = "ops/depthwise/banded/gradient.cu",
                                               .entry = "banded_weight_gradient",
                                               .constants = std::move(constants)},
                                    .blocks = static_cast<u32>(grid.blocks),
                                    .threads = grid.threads,
                                    .shared_bytes = grid.shared_bytes,
                                    .parameters = bytes_of(p),
                                    .pointers = {input_slot, output_slot, weight_slot, bias_slot, workspace_slot}}}};
    add_up_parts(p.sums, problem_.problem.input.dtype, schedule, weight_slot, bias_slot);
    return schedule;
  }

  const Oriented& problem_;
  Shortlist& shortlist_;
  GradientShape shape_;
  int stride_;
  int tap_groups_;
  int diagonal_sets_;
  PartialSums sums_;
  int most_parts_;
  double products_per_block_;
};

}  // namespace

void offer_gradient_schedules(const Oriented& problem, Shortlist& shortlist) {
  const int pairs = ceil_div(static_cast<int>(problem.height().taps), 2 * problem.rows.tap_step());
  const int all_diagonals = ceil_div(problem.band.last - problem.band.first + 1, problem.band.pace.stride);
  const int diagonals = even_cuts(all_diagonals, most_diagonals).back();
  const std::vector<int> cuts = even_cuts(pairs, std::min(most_pairs, most_products / diagonals));
  // The two largest jobs: those below load too much for each product. The second is not worth its kernels if a quarter
  // of its rows lie beyond the filter.
  for (std::size_t cut = std::max<std::size_t>(cuts.size(), 2) - 2; cut < cuts.size(); ++cut) {
    if (cut + 1 < cuts.size() && 3 * round_up(pairs, cuts[cut]) >= 4 * pairs) continue;
    GradientPlanner planner(problem, shortlist, {.pairs = cuts[cut], .diagonals = diagonals});
    for (int slice_bits = 0; slice_bits <= problem.most_slice_bits(); ++slice_bits) planner.offer_tiles(slice_bits);
  }
}

}  // namespace chanwise::depthwise
