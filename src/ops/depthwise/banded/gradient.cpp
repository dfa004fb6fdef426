// The schedules of gradient.cu: the gradients of weight and bias.
#include <cmath>

#include "ops/depthwise/banded/gradient_parameters.h"
#include "ops/depthwise/banded/tiling.h"
#include "ops/depthwise/partial_sums.h"

namespace chanwise::depthwise {
namespace {

// The chunks of the input that each chunk of the gradient meets.
struct Diagonals {
  int first;  // in columns
  int count;
  double inside;  // of them, how many lie in the image, on average
};

Diagonals diagonals_of(const Oriented& problem, int alignment) {
  const Axis& axis = problem.width();
  const int stride = problem.columns.stride;
  const int chunks = ceil_div(problem.output.extent[column_axis], chunk_columns);
  const auto pad = static_cast<int>(axis.pad);
  const auto inputs = static_cast<int>(axis.input);
  const int last_tap = (static_cast<int>(axis.taps) - 1) * problem.columns.dilation;
  const int first = -round_up(std::min(pad, (chunks - 1) * chunk_columns * stride), alignment);
  const int end = std::min(stride * (chunk_columns - 1) + last_tap - pad + 1, inputs);
  const int count = std::max(ceil_div(end - first, chunk_columns), 0);
  return {first, count, edge_mean(chunks, [&](int chunk) {
            const int column = chunk * chunk_columns * stride + first;
            return std::max(
                std::min(ceil_div(inputs - column, chunk_columns), count) - std::max(-column / chunk_columns, 0), 0);
          })};
}

// Starting at an odd block can save a chunk in a wide image, and add one in a narrow image.
Diagonals diagonals_of(const Oriented& problem) {
  const Diagonals even = diagonals_of(problem, chunk_columns);
  const Diagonals odd = diagonals_of(problem, block_columns);
  return std::pair(odd.inside, odd.count) < std::pair(even.inside, even.count) ? odd : even;
}

class GradientPlanner {
 public:
  GradientPlanner(const Oriented& problem, Shortlist& shortlist, int job_taps)
      : problem_(problem),
        shortlist_(shortlist),
        job_taps_(job_taps),
        tap_groups_(problem.rows.tap_step() *
                    ceil_div(static_cast<int>(problem.height().taps), job_taps * problem.rows.tap_step())),
        resident_threads_(job_taps <= 3   ? 768
                          : job_taps <= 5 ? 640
                                          : 512),
        diagonals_(diagonals_of(problem)),
        sums_(partial_sums_of(problem.problem, problem.geometry)),
        most_parts_(most_parts(sums_, problem.problem.input.dtype, problem.request)) {}

  void offer_tiles(int image_bits) {
    const TileSizes& extent = problem_.output.extent;
    const int strips = pieces >> image_bits;
    const int phases = problem_.rows.output_step();
    image_bits_ = image_bits;
    for (const int rows : even_cuts(ceil_div(extent[row_axis], strips * phases), 32)) {
      if (rows < 4 && rows * strips * phases < extent[row_axis]) continue;
      // With few images the strips share the banks, and only an odd distance spreads them over all.
      for (strip_rows_ = rows; strip_rows_ <= (image_bits < 3 ? rows | 1 : rows); ++strip_rows_) {
        const int band = strip_rows_ * strips * phases;
        steps_ = mean_steps();
        for (const int chunks : even_cuts(ceil_div(extent[column_axis], chunk_columns), 16)) {
          if (chunks == 1 && extent[column_axis] > chunk_columns) continue;
          for (const int down : even_cuts(ceil_div(extent[row_axis], band), 4)) {
            for (const int deep : even_cuts(ceil_div(extent[image_axis], 1 << image_bits), 4 / down)) {
              TileSizes size{chunks * chunk_columns, down * band, 1, deep << image_bits};
              for (int axis = 0; axis < tile_axes; ++axis) size[axis] = std::min(size[axis], extent[axis]);
              offer_jobs(size, down * phases, down * phases * deep);
            }
          }
        }
      }
    }
  }

 private:
  // The rows of a strip that a job does not skip, on average.
  [[nodiscard]] double mean_steps() const {
    const Axis& axis = problem_.height();
    const Pace pace = problem_.rows;
    const int strips = pieces >> image_bits_;
    const int band = strip_rows_ * strips * pace.output_step();
    return edge_mean(ceil_div(problem_.output.extent[row_axis], band), [&](int index) {
      return edge_mean(tap_groups_ / pace.tap_step(), [&](int group) {
        const i64 top = i64{index} * band * pace.stride + i64{group} * job_taps_ * pace.period() - axis.pad;
        const i64 first =
            std::max<i64>(ceil_div(-top, pace.period()) - ((strips - 1) * strip_rows_ + job_taps_ - 1), 0);
        const i64 end = std::min({ceil_div(axis.input - top, pace.period()), i64{strip_rows_},
                                  ceil_div(axis.output - i64{index} * band, pace.output_step())});
        return static_cast<double>(std::max<i64>(end - first, 0));
      });
    });
  }

  void offer_jobs(TileSizes size, int row_groups, int groups) {
    TileSizes read = problem_.input_tile(size);
    const Plane input_plane = plane_of(read, {image_bits_, strip_rows_ * problem_.rows.input_step()});
    const Plane gradient_plane = plane_of(size, {image_bits_, strip_rows_ * problem_.rows.output_step()});
    for (const int channels : problem_.channel_counts()) {
      size[channel_axis] = read[channel_axis] = channels;
      BandedGradient p{.sums = sums_,
                       .tiling = problem_.tiling_of(size),
                       .strip_rows = strip_rows_,
                       .groups = groups,
                       .tap_groups = Divisor::of(tap_groups_),
                       .diagonals = diagonals_.count,
                       .first_diagonal = diagonals_.first,
                       .slots = static_cast<int>(sums_.taps) + tap_groups_};
      p.tiling.image_bits = image_bits_;
      p.tiling.row_groups = Divisor::of(row_groups);
      p.tiling.stage_bytes = channels * (input_plane.bytes + gradient_plane.bytes);
      if (p.tiling.stage_bytes > problem_.request.gpu->shared_bytes_per_block) break;
      for (const int splits : even_cuts(groups, 4)) {
        p.splits = Divisor::of(splits);
        const int jobs = channels * splits * tap_groups_;
        const Demand computing =
            job_demand(size, static_cast<double>(groups) / splits, input_plane.conflicts, gradient_plane.conflicts) *
            jobs;
        for (const int warps : even_cuts(jobs, most_warps)) {
          if (warps < 3 && warps < jobs) continue;
          p.totals = zero_bytes + warps * scratch_bytes(problem_.columns.stride);
          p.tiling.first_stage = round_up(p.totals + 4 * channels * splits * p.slots, zero_bytes);
          const TileCopy input = tile_copy(problem_.input, read, input_plane, input_plane.bytes, 32 * warps);
          TileCopy gradient = tile_copy(problem_.output, size, gradient_plane, gradient_plane.bytes, 32 * warps);
          gradient.layout.offset = channels * input_plane.bytes;
          Demand copying = demand_of(input, read, 32 * warps, Direction::load);
          copying += demand_of(gradient, size, 32 * warps, Direction::load);
          if (input.is_asynchronous()) copying.round_trips -= 1;
          offer_runs(p, input, gradient,
                     {.threads = 32 * warps,
                      .copying = copying,
                      .computing = computing,
                      .busy_warps = static_cast<double>(jobs) / ceil_div(jobs, warps)});
        }
      }
    }
  }

  [[nodiscard]] Demand job_demand(const TileSizes& size, double groups, int input_conflicts,
                                  int gradient_conflicts) const {
    const double passes = groups * ceil_div(size[column_axis], chunk_columns) * diagonals_.inside;
    const double input_loads = passes * (steps_ + job_taps_);
    const double gradient_loads = passes * (steps_ + 1);
    const double sums = diagonals_.count * job_taps_ * problem_.columns.stride;
    return {.matrix_products = passes * steps_ * 2 * job_taps_,
            .shared_passes = 4 * (input_conflicts * input_loads + gradient_conflicts * gradient_loads) + 16 * sums,
            .instructions = 50 + 80 * passes + 7 * (input_loads + gradient_loads) + 40 * sums};
  }

  // `tile` holds the demands of one tile.
  void offer_runs(BandedGradient& p, const TileCopy& input, const TileCopy& gradient, const Grid& tile) {
    Tiling& tiling = p.tiling;
    const Gpu& gpu = *problem_.request.gpu;
    const double results = 1.0 * tiling.size[channel_axis] * static_cast<double>(sums_.results);
    const Demand totals{
        .shared_passes = results * p.splits.value / 16, .instructions = results * 3, .sectors = results / 8};
    const int enough_parts = ceil_div(16 * gpu.multiprocessors, tiling.count[channel_axis].value);
    for (const int parts : even_cuts(tiling.tiles, std::min(most_parts_, enough_parts))) {
      tiling.run = ceil_div(tiling.tiles, parts);
      p.sums.parts = ceil_div(tiling.tiles, tiling.run);
      const double adding_us =
          p.sums.parts == 1
              ? 0
              : 2.5 + 4.0 * p.sums.parts * static_cast<double>(sums_.filters * sums_.results) / gpu.bytes_per_us;
      const bool asynchronous = input.is_asynchronous() || gradient.is_asynchronous();
      for (tiling.stages = 1; tiling.stages <= (tiling.run > 1 && asynchronous ? 2 : 1); ++tiling.stages) {
        Grid grid = tile;
        grid.blocks = block_count(tiling);
        grid.shared_bytes = tiling.first_stage + tiling.stages * tiling.stage_bytes;
        grid.resident_threads = resident_threads_;
        grid.bytes = problem_.bytes();
        grid.copying = tile.copying * tiling.run;
        grid.computing = tile.computing * tiling.run;
        grid.overlapped = tiling.stages == 2;
        if (grid.overlapped) grid.copying.round_trips -= tiling.run - 1;
        grid.copying += totals;
        shortlist_.offer(grid, adding_us, [&] { return schedule_of(p, input, gradient, grid); });
      }
    }
  }

  [[nodiscard]] Schedule schedule_of(BandedGradient p, const TileCopy& input, const TileCopy& gradient,
                                     const Grid& grid) const {
    p.input = input.layout;
    p.gradient = gradient.layout;
    Kernel kernel{.file = "ops/depthwise/banded/gradient.cu",
                  .entry = "banded_weight_gradient",
                  .constants = problem_.constants(input, gradient, resident_threads_)};
    kernel.constants.push_back({"JOB_TAPS", job_taps_});
    Schedule schedule{.label = problem_.label(p.tiling, grid.threads / 32) + " job=" + join({job_taps_, strip_rows_}) +
                               " splits=" + std::to_string(p.splits.value),
                      .launches = {{.kernel = kernel,
                                    .blocks = static_cast<u32>(grid.blocks),
                                    .threads = grid.threads,
                                    .shared_bytes = grid.shared_bytes,
                                    .parameters = bytes_of(p),
                                    .pointers = {input_slot, output_slot, weight_slot, bias_slot, workspace_slot}}}};
    add_up_parts(p.sums, problem_.problem.input.dtype, schedule);
    return schedule;
  }

  const Oriented& problem_;
  Shortlist& shortlist_;
  int job_taps_;
  int tap_groups_;
  int resident_threads_;
  Diagonals diagonals_;
  PartialSums sums_;
  int most_parts_;
  int image_bits_ = 0;
  int strip_rows_ = 0;
  double steps_ = 0;
};

}  // namespace

void offer_gradient_schedules(const Oriented& problem, Shortlist& shortlist) {
  const int taps = ceil_div(static_cast<int>(problem.height().taps), problem.rows.tap_step());
  for (const int job_taps : even_cuts(taps, 8)) {
    if (job_taps < std::min(taps, 3)) continue;
    GradientPlanner planner(problem, shortlist, job_taps);
    for (const int image_bits : problem.image_bit_counts()) planner.offer_tiles(image_bits);
  }
}

}  // namespace chanwise::depthwise
