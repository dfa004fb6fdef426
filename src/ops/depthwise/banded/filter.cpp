// The schedules of filter.cu: the forward pass and the input gradient.
#include <array>
#include <cmath>

#include "ops/depthwise/banded/filter_parameters.h"
#include "ops/depthwise/banded/tiling.h"

namespace chanwise::depthwise {
namespace {

struct JobShape {
  int rows;
  int blocks;
  int resident_threads;  // sets the registers per thread: the fewest at which the kernel does not spill
};

constexpr std::array job_shapes{JobShape{4, 4, 512}, JobShape{7, 2, 512}, JobShape{3, 4, 640}, JobShape{4, 2, 768},
                                JobShape{7, 1, 768}};

// Input block 0 lies `pad` columns into the window of output block 0. Diagonals that the image is too narrow for are
// dropped.
Band band_of(const Axis& axis, Pace pace) {
  const auto pad = static_cast<int>(axis.pad);
  const int last_tap = (static_cast<int>(axis.taps) - 1) * pace.dilation;
  const auto last_block = [](i64 size) { return static_cast<int>(size - 1) / block_columns; };
  Band band{.pace = pace,
            .first = ceil_div(-pad - (block_columns - 1) * pace.spread, block_columns),
            .last = floor_div(last_tap - pad + (block_columns - 1) * pace.stride, block_columns)};
  band.first = std::min(std::max(band.first, band.diagonal(0, last_block(axis.output))), band.last);
  band.last = std::max(std::min(band.last, band.diagonal(last_block(axis.input), 0)), band.first);
  return band;
}

// What one step down the filter costs a job, over the chunks that it does not skip.
struct RowCost {
  double chunks;
  double products;  // per row of the job
  double tap_loads;
};

RowCost row_cost(const Oriented& problem, const Band& band, int blocks) {
  const auto mean_over_chunks = [&](auto of_block) {
    return edge_mean(ceil_div(problem.output.extent[column_axis], blocks * block_columns), [&](int job) {
      const int origin = job * blocks * block_columns * band.pace.stride / band.pace.spread;
      double sum = 0;
      for (int chunk = band.first_chunk(); chunk <= band.last_chunk(blocks); ++chunk) {
        const int column = origin + chunk * chunk_columns;
        if (column <= -chunk_columns || column >= problem.input.extent[column_axis]) continue;
        for (int block = 0; block < blocks; ++block) {
          sum += of_block(block, int{band.holds(band.diagonal(2 * chunk, block))} +
                                     int{band.holds(band.diagonal(2 * chunk + 1, block))});
        }
      }
      return sum;
    });
  };
  constexpr std::array products_by_halves{0.0, 0.6, 1.0};  // a product of half the depth saves less than half the time
  return {.chunks = mean_over_chunks([](int block, int) { return block == 0 ? 1 : 0; }),
          .products = mean_over_chunks([&](int, int halves) { return products_by_halves[halves]; }),
          .tap_loads = mean_over_chunks([](int block, int halves) { return std::min(halves, block == 0 ? 2 : 1); })};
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
        band_(band_of(problem.width(), problem.columns)),
        row_cost_(row_cost(problem, band_, shape.blocks)) {}

  // A tile is a whole number of jobs along each axis, and no more of them than a block has warps.
  void offer_tiles(int image_bits) {
    const TileSizes& extent = problem_.output.extent;
    const int phases = problem_.rows.output_step();
    const int band_rows = (pieces >> image_bits) * shape_.rows;
    const TileSizes job{shape_.blocks * block_columns, band_rows * phases, 1, 1 << image_bits};
    const auto cuts = [&](int axis, int most) { return even_cuts(ceil_div(extent[axis], job[axis]), most); };
    image_bits_ = image_bits;
    steps_ = mean_steps(problem_, band_rows);
    for (const int across : cuts(column_axis, most_warps / phases)) {
      for (const int down : cuts(row_axis, most_warps / phases / across)) {
        for (const int deep : cuts(image_axis, most_warps / phases / across / down)) {
          const TileSizes jobs{across, down * phases, 1, deep};
          TileSizes size{across * job[column_axis], down * job[row_axis], 1, deep * job[image_axis]};
          for (int axis = 0; axis < tile_axes; ++axis) size[axis] = std::min(size[axis], extent[axis]);
          offer_teams(size, jobs);
        }
      }
    }
  }

 private:
  void offer_teams(TileSizes size, const TileSizes& jobs) {
    TileSizes read = problem_.input_tile(size);
    const Plane input_plane = plane_of(read, {image_bits_, shape_.rows * problem_.rows.input_step()});
    const Plane output_plane = plane_of(size, {image_bits_, shape_.rows * problem_.rows.output_step()});
    const int channel_pitch = std::max(input_plane.bytes, output_plane.bytes);
    const int job_count = jobs[column_axis] * jobs[row_axis] * jobs[image_axis];
    const auto tap_rows = static_cast<int>(problem_.height().taps);
    for (const int channels : problem_.channel_counts()) {
      size[channel_axis] = read[channel_axis] = channels;
      BandedFilter p{.geometry = problem_.geometry,
                     .tiling = problem_.tiling_of(size),
                     .column_jobs = Divisor::of(jobs[column_axis]),
                     .jobs = Divisor::of(job_count),
                     .filter_walks = Divisor::of(ceil_div(tap_rows, longest_walk)),
                     .has_bias = problem_.problem.bias.has_value()};
      p.tiling.image_bits = image_bits_;
      p.tiling.row_groups = Divisor::of(jobs[row_axis]);
      // The inner loop fetches its taps a step ahead, so one step of spare rows follows the last filter.
      const int filter_bytes = (channels * tap_rows + problem_.rows.tap_step()) * 4 * band_.words();
      p.tiling.first_stage = round_up(zero_bytes + filter_bytes, zero_bytes);
      p.tiling.stage_bytes = channels * channel_pitch;
      for (const int teams : even_cuts(channels, most_warps / job_count)) {
        const int threads = 32 * teams * job_count;
        if (threads < 64 && teams < channels) continue;
        p.team_count = teams;
        const TileCopy input = tile_copy(problem_.input, read, input_plane, channel_pitch, threads);
        const TileCopy output = tile_copy(problem_.output, size, output_plane, channel_pitch, threads);
        Demand copying = demand_of(input, read, threads, Direction::load);
        copying += demand_of(output, size, threads, Direction::store);
        const Demand computing = job_demand(input_plane.conflicts, output_plane.conflicts) * (job_count * channels);
        offer_runs(p, input, output, copying, computing);
      }
    }
  }

  [[nodiscard]] Demand job_demand(int input_conflicts, int output_conflicts) const {
    const double passes = row_cost_.chunks * std::min<double>(problem_.rows.stride, steps_);
    const double row_loads = row_cost_.chunks * steps_ + passes * shape_.rows;
    const double pairs = 2.0 * shape_.rows * shape_.blocks;
    return {.matrix_products = row_cost_.products * shape_.rows * steps_,
            .shared_passes = 4 * input_conflicts * row_loads + row_cost_.tap_loads * steps_ + pairs * output_conflicts,
            .instructions = 150 + 6 * pairs + 40 * passes + 8 * row_loads + 2 * row_cost_.tap_loads * steps_};
  }

  void offer_runs(BandedFilter& p, const TileCopy& input, const TileCopy& output, const Demand& copying,
                  const Demand& computing) {
    Tiling& tiling = p.tiling;
    const int warps = p.team_count * p.jobs.value;
    const int filter_walks = tiling.size[channel_axis] * p.filter_walks.value * band_.words();
    const Demand filters{.shared_passes = filter_walks * 24.0 / 32,
                         .instructions = filter_walks * 130.0 / 32,
                         .round_trips = 0.5 * ceil_div(filter_walks, 32 * warps)};
    for (const int run : even_cuts(tiling.tiles, 16)) {
      for (int stages = 1; stages <= (run > 1 && input.is_asynchronous() ? 2 : 1); ++stages) {
        tiling.run = run;
        tiling.stages = stages;
        Grid grid{.blocks = block_count(tiling),
                  .threads = 32 * warps,
                  .shared_bytes = tiling.first_stage + stages * tiling.stage_bytes,
                  .resident_threads = shape_.resident_threads,
                  .bytes = problem_.bytes(),
                  .copying = copying * run,
                  .computing = computing * run,
                  .busy_warps = 1.0 * warps,
                  .overlapped = stages == 2};
        if (grid.overlapped) grid.copying.round_trips = 1;
        grid.copying += filters;
        shortlist_.offer(grid, 0, [&] { return schedule_of(p, input, output, grid); });
      }
    }
  }

  [[nodiscard]] Schedule schedule_of(BandedFilter p, const TileCopy& input, const TileCopy& output,
                                     const Grid& grid) const {
    p.input = input.layout;
    p.output = output.layout;
    Kernel kernel{.file = "ops/depthwise/banded/filter.cu",
                  .entry = "banded_filter",
                  .constants = problem_.constants(input, output, shape_.resident_threads)};
    kernel.constants.insert(kernel.constants.end(), {{"JOB_ROWS", shape_.rows},
                                                     {"JOB_BLOCKS", shape_.blocks},
                                                     {"FIRST_DIAGONAL", band_.first},
                                                     {"LAST_DIAGONAL", band_.last}});
    return {.label = problem_.label(p.tiling, grid.threads / 32) + " job=" + join({shape_.rows, shape_.blocks}),
            .launches = {{.kernel = kernel,
                          .blocks = static_cast<u32>(grid.blocks),
                          .threads = grid.threads,
                          .shared_bytes = grid.shared_bytes,
                          .parameters = bytes_of(p),
                          .pointers = problem_.pointers}}};
  }

  const Oriented& problem_;
  Shortlist& shortlist_;
  JobShape shape_;
  Band band_;
  RowCost row_cost_;
  int image_bits_ = 0;
  double steps_ = 0;
};

}  // namespace

void offer_filter_schedules(const Oriented& problem, Shortlist& shortlist) {
  const int blocks = ceil_div(problem.output.extent[column_axis], block_columns);
  const int spread = problem.columns.spread;
  for (JobShape shape : job_shapes) {
    if (spread == 3 && shape.blocks == 4) shape.blocks = 3;
    if (shape.blocks % spread != 0 || (shape.blocks >= 2 * blocks && shape.blocks > spread)) continue;
    FilterPlanner planner(problem, shortlist, shape);
    for (const int image_bits : problem.image_bit_counts()) planner.offer_tiles(image_bits);
  }
}

}  // namespace chanwise::depthwise
