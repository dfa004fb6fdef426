// The schedules of filter.cu: the forward pass and the input gradient.
#include <array>
#include <cmath>
#include <optional>
#include <utility>

#include "ops/depthwise/banded/filter_parameters.h"
#include "ops/depthwise/banded/tiling.h"
#include "ops/depthwise/epilogue.h"
#include "ops/depthwise/quantization.h"
#include "runtime/matrix_cores.h"

namespace chanwise::depthwise {
namespace {

struct JobShape {
  int rows;
  int blocks;
  int resident_threads;  // sets the registers per thread: the fewest at which the kernel does not spill
};

// Many slices fill a job's pieces by themselves. With few, up to 16 strips of rows do, so the job's height must suit
// the image's, and be odd to spread the strips over the banks. Each shape has a kernel for each class of alignment,
// which leaves no room to try them all everywhere.
std::vector<JobShape> job_shapes(const Oriented& problem) {
  const bool few_slices =
      (problem.volumes || problem.output.extent[slice_axis] < pieces / 2) && problem.band.block_step() == 1;
  const bool one_class =
      problem.volumes || problem.input.innermost() == channel_axis ||
      (problem.input.innermost() == column_axis && problem.margin == 0 && problem.width().input % block_columns == 0);
  std::vector<JobShape> shapes;
  if (!few_slices || one_class) shapes.push_back({4, 4, 512});
  if (!few_slices || one_class || std::max(problem.height().taps, problem.width().taps) > 7)
    shapes.push_back({7, 2, 512});
  shapes.push_back({7, 1, 768});
  if (few_slices) shapes.insert(shapes.end(), {{5, 3, 512}, {3, 3, problem.terms() == 1 ? 640 : 512}});
  return shapes;
}

// What one step down the filter costs a job, over the chunks that it does not skip.
struct RowCost {
  double chunks;
  double products;  // per row of the job
  double tap_loads;
};

RowCost row_cost(const Oriented& problem, int blocks) {
  const Band& band = problem.band;
  const auto mean_over_chunks = [&](auto of_block) {
    return edge_mean(ceil_div(problem.output.extent[column_axis], blocks * block_columns), [&](int job) {
      const int origin = job * blocks * block_columns * band.pace.stride / band.pace.spread;
      double sum = 0;
      for (int chunk = first_chunk(band); chunk <= last_chunk(band, blocks); ++chunk) {
        const int column = origin + 2 * chunk * band.width;
        if (column <= -2 * band.width || column >= problem.input.extent[column_axis]) continue;
        for (int block = 0; block < blocks; ++block) {
          sum += of_block(block, int{band.holds(band.diagonal(2 * chunk, block))} +
                                     int{band.holds(band.diagonal(2 * chunk + 1, block))});
        }
      }
      return sum;
    });
  };
  constexpr std::array products_by_halves{0.0, 2.0 / 3,
                                          1.0};  // a product of half the depth saves less than half the time
  return {.chunks = mean_over_chunks([](int block, int) { return block == 0 ? 1 : 0; }),
          .products = mean_over_chunks([&](int, int halves) { return products_by_halves[halves]; }),
          .tap_loads = mean_over_chunks([](int, int halves) { return halves; })};
}

// The filter rows that a group of this many output rows does not skip, on average.
double mean_steps(const Oriented& problem, int band_rows) {
  const Axis& axis = problem.height();
  const Pace pace = problem.rows;
  const int rows = band_rows * pace.output_step();
  return edge_mean(ceil_div(problem.output.extent[row_axis], rows), [&](int band) {
    const i64 top = i64{band} * rows * pace.stride - axis.pad;
    const i64 bottom = (std::min(i64{band + 1} * rows, axis.output) - 1) * pace.stride - axis.pad;
    const i64 first = std::max<i64>(ceil_div(-bottom, pace.dilation), 0);
    const i64 end = std::min(ceil_div(axis.input * pace.spread - top, pace.dilation), axis.taps);
    return static_cast<double>(std::max<i64>(end - first, 0)) / pace.spread;
  });
}

class FilterPlanner {
 public:
  FilterPlanner(const Oriented& problem, Shortlist& shortlist, JobShape shape)
      : problem_(problem),
        shortlist_(shortlist),
        shape_(shape),
        row_cost_(row_cost(problem, shape.blocks)),
        planes_(problem.summands() * problem.slice_taps()) {
    const Geometry& geometry = problem.geometry;
    const Depthwise& given = problem.problem;
    if (given.bias && has_full_bias(given)) full_bias_ = problem.tensor(&Axis::output, geometry.full_bias, *given.bias);
    if (given.residual) residual_ = problem.tensor(&Axis::output, geometry.residual, *given.residual);
  }

  // A tile is a whole number of jobs along each axis, and no more of them than a block has warps.
  void offer_tiles(int slice_bits) {
    const int phases = problem_.rows.output_step();
    const int band_rows = (pieces >> slice_bits) * shape_.rows;
    const TileSizes job{shape_.blocks * block_columns, band_rows * phases, 1, 1 << slice_bits};
    const auto cuts = [&](int axis, int most) {
      return even_cuts(ceil_div(problem_.output.extent[axis], job[axis]), most);
    };
    const double steps = mean_steps(problem_, band_rows);
    if (problem_.terms() > 1 && planes_ * row_cost_.chunks * steps > longest_float_sum) return;
    all_jobs_ = static_cast<double>(problem_.geometry.images * phases);
    for (int axis = 0; axis < tile_axes; ++axis) all_jobs_ *= ceil_div(problem_.output.extent[axis], job[axis]);
    for (const int across : cuts(column_axis, most_warps_ / phases)) {
      for (const int down : cuts(row_axis, most_warps_ / phases / across)) {
        for (const int deep : cuts(slice_axis, most_warps_ / phases / across / down)) {
          const TileSizes size{across * job[column_axis], down * job[row_axis], 1, deep * job[slice_axis]};
          offer_teams({problem_, size, slice_bits, shape_.rows, down * phases}, across, across * down * phases * deep,
                      steps);
        }
      }
    }
  }

 private:
  void offer_teams(TilePair tile, int column_jobs, int jobs, double steps) {
    const CostWeights weights(*problem_.request.gpu);
    const int summands = problem_.summands();
    tile.input_pitches.channel =
        std::max(tile.input_pitches.channel, round_up(ceil_div(tile.output_pitches.channel, summands), block_bytes));
    tile.output_pitches.channel = summands * tile.input_pitches.channel;
    const auto tap_rows = static_cast<int>(problem_.height().taps);
    const int row_words = words_in_row(problem_.band);
    for (const int channels : problem_.channel_counts()) {
      tile.set_channels(channels);
      // The inner loop fetches its taps a step ahead, so one step of spare rows follows the last filter.
      const i64 filter_rows = i64{channels} * planes_ * problem_.input.parts * tap_rows + problem_.rows.tap_step();
      const i64 first_tile = round_up(zero_bytes + filter_rows * 4 * row_words, bank_bytes);
      const i64 tile_bytes = tile.output_pitches.bytes(channels);
      const i64 shared_bytes = first_tile + tile_bytes * (1 + int{full_bias_.has_value()} + int{residual_.has_value()});
      if (shared_bytes > problem_.request.gpu->shared_bytes_per_block) break;
      const double filter_loads = channels * planes_ * ceil_div(tap_rows, filter_walk) * row_words / 32.0;
      const double blocks = 1.0 * tile.tiling.count[channel_axis].value * tile.tiling.tiles;
      for (const int teams : even_cuts(channels, most_warps_ / jobs)) {
        const int threads = 32 * teams * jobs;
        if (threads < 64 && teams < channels) continue;
        const int rounds = ceil_div(channels, teams);
        Grid grid{.blocks = blocks,
                  .threads = threads,
                  .shared_bytes = static_cast<int>(shared_bytes),
                  .resident_threads = shape_.resident_threads,
                  .bytes = problem_.bytes,
                  .stages_bytes = true,
                  .copying = {.shared_passes = weights["banded.filter_passes"] * filter_loads,
                              .instructions =
                                  weights["banded.setup"] * threads / 32 + weights["banded.filter_load"] * filter_loads,
                              .round_trips = weights["banded.filter_trips"] * std::ceil(32 * filter_loads / threads)},
                  .computing = job_demand(tile, steps) * (all_jobs_ / blocks),
                  .busy_warps = all_jobs_ / blocks / rounds};
        const Copies copies = copies_of(tile, static_cast<int>(first_tile), grid);
        shortlist_.offer(estimate_us(grid, *problem_.request.gpu) * std::pow(rounds / 2.0, weights["banded.rounds"]),
                         [&] { return schedule_of(tile.tiling, copies, column_jobs, jobs, grid); });
      }
    }
  }

  struct Copies {
    TileCopy input;
    TileCopy output;
    TileCopy full_bias{};
    TileCopy residual{};
  };

  // Lays the tiles out from `offset` on, and adds their copies to the grid's demands.
  Copies copies_of(const TilePair& tile, int offset, Grid& grid) const {
    const auto copy = [&](const TiledTensor& tensor, const TileSizes& size, const Pitches& pitches,
                          Direction direction) {
      TileCopy result = tile_copy(tensor, size, pitches, grid.threads, direction, /*in_rounds=*/false);
      result.layout.offset = offset;
      grid.copying += demand_of(result, size, grid.threads, CostWeights(*problem_.request.gpu));
      return result;
    };
    const auto addend = [&](const TiledTensor& tensor) {
      offset += static_cast<int>(tile.output_pitches.bytes(tile.output[channel_axis]));
      return copy(tensor, tile.output, tile.output_pitches, Direction::load);
    };
    Copies copies{.input = copy(tile.source, tile.input, tile.input_pitches, Direction::load),
                  .output = copy(problem_.output, tile.output, tile.output_pitches, Direction::store)};
    if (full_bias_) copies.full_bias = addend(*full_bias_);
    if (residual_) copies.residual = addend(*residual_);
    return copies;
  }

  [[nodiscard]] Demand job_demand(const TilePair& tile, double steps) const {
    const CostWeights weights(*problem_.request.gpu);
    const int sweeps = planes_ * problem_.terms();
    const double passes = sweeps * row_cost_.chunks * std::min<double>(problem_.rows.stride, steps);
    const double row_loads = sweeps * row_cost_.chunks * steps + passes * shape_.rows;
    const double tap_loads = row_cost_.tap_loads * (sweeps * steps + passes / std::max(row_cost_.chunks, 1.0));
    const double stores = 2.0 * shape_.rows * shape_.blocks * problem_.output.parts;
    return {.matrix_products = sweeps * row_cost_.products * shape_.rows * steps,
            .shared_passes =
                4 * tile.input_pitches.conflicts * row_loads + tap_loads + stores * tile.output_pitches.conflicts,
            .instructions = weights["banded.tile"] + weights["banded.sweep"] * sweeps +
                            weights["banded.store"] * stores + weights["banded.pass"] * passes +
                            weights["banded.row_load"] * row_loads + tap_loads};
  }

  // Blocks that share cache lines run together: those of one tile's channels, or else those of one image.
  [[nodiscard]] int neighbours_in(const Tiling& tiling) const {
    if (problem_.has_channels_innermost()) return 1;
    return tiling.count[column_axis].value * tiling.count[row_axis].value *
           (problem_.volumes ? tiling.count[slice_axis].value : 1);
  }

  [[nodiscard]] Schedule schedule_of(const Tiling& tiling, const Copies& copies, int column_jobs, int jobs,
                                     const Grid& grid) const {
    const BandedFilter parameters{
        .geometry = problem_.geometry,
        .unfolded = problem_.unfolded,
        .tiling = tiling,
        .input = copies.input.layout,
        .output = copies.output.layout,
        .full_bias = copies.full_bias.layout,
        .residual = copies.residual.layout,
        .neighbours = Divisor::of(neighbours_in(tiling)),
        .column_jobs = Divisor::of(column_jobs),
        .jobs = Divisor::of(jobs),
        .teams = grid.threads / 32 / jobs,
        .filter_walks = Divisor::of(ceil_div(static_cast<int>(problem_.height().taps), filter_walk)),
        .has_bias = problem_.problem.bias.has_value()};
    std::vector<Constant> constants = problem_.constants(copies.input, copies.output, shape_.resident_threads);
    constants.insert(constants.end(), {{"BIAS_INNERMOST", copies.full_bias.innermost},
                                       {"BIAS_GRAIN", copies.full_bias.compiled_grain()},
                                       {"RESIDUAL_INNERMOST", copies.residual.innermost},
                                       {"RESIDUAL_GRAIN", copies.residual.compiled_grain()},
                                       {"JOB_ROWS", shape_.rows},
                                       {"JOB_BLOCKS", shape_.blocks},
                                       {"FIRST_DIAGONAL", problem_.band.first},
                                       {"LAST_DIAGONAL", problem_.band.last}});
    Launch launch{.kernel = {.file = "ops/depthwise/banded/filter.cu",
                             .entry = "banded_filter",
                             .constants = std::move(constants)},
                  .blocks = static_cast<u32>(grid.blocks),
                  .threads = grid.threads,
                  .shared_bytes = grid.shared_bytes,
                  .parameters = bytes_of(parameters),
                  .pointers = problem_.pointers};
    add_epilogue(problem_.problem, launch);
    add_quantization(problem_.problem, launch);
    return {.label = problem_.label(tiling, grid.threads / 32) + " job=" + join({shape_.rows, shape_.blocks}),
            .launches = {std::move(launch)}};
  }

  const Oriented& problem_;
  Shortlist& shortlist_;
  int most_warps_ = matrix_warps(most_warps, *problem_.request.gpu);
  JobShape shape_;
  RowCost row_cost_;
  int planes_;  // of the filter, for one channel
  std::optional<TiledTensor> full_bias_;
  std::optional<TiledTensor> residual_;
  double all_jobs_ = 0;  // for the slice_bits at hand
};

}  // namespace

void offer_filter_schedules(const Oriented& problem, Shortlist& shortlist) {
  const int blocks = ceil_div(problem.output.extent[column_axis], block_columns);
  const int spread = problem.band.pace.spread;
  for (JobShape shape : job_shapes(problem)) {
    if (spread == 3 && shape.blocks == 4) shape.blocks = 3;
    const bool too_wide = shape.blocks >= 2 * blocks && shape.blocks > spread;
    const bool too_narrow = shape.blocks == 1 && blocks > 1;
    // A tall job saves loads only if filter rows share them.
    const bool too_tall = shape.rows > 4 && blocks > 2 && problem.height().taps == 1;
    // Each job's input must start at a whole block.
    const bool misaligned =
        shape.blocks % spread != 0 ||
        (shape.blocks * problem.band.pace.stride % problem.band.block_step() != 0 && shape.blocks < blocks);
    if (misaligned || too_wide || too_narrow || too_tall) continue;
    FilterPlanner planner(problem, shortlist, shape);
    for (int slice_bits = 0; slice_bits <= problem.most_slice_bits(); ++slice_bits) planner.offer_tiles(slice_bits);
  }
}

}  // namespace chanwise::depthwise
