// The schedules of patches.cu.
#include <array>
#include <cmath>
#include <limits>
#include <utility>

#include "ops/depthwise/banded/filter_parameters.h"
#include "ops/depthwise/banded/tiling.h"
#include "ops/depthwise/epilogue.h"
#include "ops/depthwise/quantization.h"

namespace chanwise::depthwise {
namespace {

constexpr int group_slices = 8;
constexpr int warpgroup_threads = 128;

struct JobShape {
  int blocks;
  int groups;
  int resident_threads;  // sets the registers per thread: the fewest at which the kernel does not spill
  int batch = 4;
};

constexpr std::array job_shapes{JobShape{1, 8, 512},    JobShape{2, 2, 512},   JobShape{2, 4, 512},
                                JobShape{2, 4, 512, 8}, JobShape{2, 8, 384},   JobShape{4, 2, 512},
                                JobShape{4, 2, 384, 8}, JobShape{4, 4, 384},   JobShape{8, 1, 512},
                                JobShape{8, 2, 384},    JobShape{8, 2, 256, 8}};

int blocks_in(const TiledTensor& tensor) { return ceil_div(tensor.extent[column_axis], block_columns); }

// The pairs of input rows that a row of patches meets, on average.
double mean_steps(const Axis& axis) {
  return edge_mean(ceil_div(static_cast<int>(axis.output), patch_rows), [&](int index) {
    const i64 top = i64{index} * patch_rows;
    const i64 end = std::min(std::min(top + patch_rows, axis.output) - 1 + axis.taps - axis.pad, axis.input);
    return static_cast<double>(ceil_div(std::max<i64>(end - std::max<i64>(top - axis.pad, 0), 0), 2));
  });
}

class PatchPlanner {
 public:
  PatchPlanner(const Oriented& problem, Shortlist& shortlist, JobShape shape)
      : problem_(problem), shortlist_(shortlist), shape_(shape), job_demand_(job_demand()) {}

  void offer_tiles() {
    const int patches = ceil_div(problem_.output.extent[row_axis], patch_rows);
    for (const int jobs : even_cuts(ceil_div(blocks_in(problem_.output), shape_.blocks),
                                    std::min(shape_.resident_threads / warpgroup_threads, 2))) {
      for (const int down : even_cuts(patches, 16)) {
        if (down < std::min(patches, 2)) continue;
        const TileSizes size{jobs * shape_.blocks * block_columns, down * patch_rows, 1, shape_.groups * group_slices};
        for (const int gap : {0, block_bytes}) offer({problem_, size, 0, 1, 1}, jobs, gap);
      }
    }
  }

 private:
  // Of one row of patches.
  [[nodiscard]] Demand job_demand() const {
    const auto over_diagonals = [&](auto of_width) {
      return edge_mean(ceil_div(blocks_in(problem_.output), shape_.blocks), [&](int job) {
        const int blocks = std::min(blocks_in(problem_.output) - job * shape_.blocks, shape_.blocks);
        double sum = 0;
        for (int diagonal = problem_.band.first; diagonal <= problem_.band.last; ++diagonal) {
          const int origin = job * shape_.blocks + diagonal;
          const int end = std::min(blocks_in(problem_.input) - origin, blocks);
          if (std::max(-origin, 0) < end) sum += of_width((origin < 0 ? shape_.blocks + origin : end) * shape_.groups);
        }
        return problem_.terms() * sum;
      });
    };
    const double steps = mean_steps(problem_.height());
    const double diagonals = over_diagonals([](int) { return 1; });
    const double matrices = over_diagonals([](int width) { return width; });
    const double results = shape_.blocks * shape_.groups * problem_.output.parts;
    return {.matrix_products = 2.4 * steps * over_diagonals([](int width) { return std::max(width, 4); }),
            .shared_passes = steps * (2 * matrices + 9 * diagonals) + 8 * results * shape_.groups,
            .instructions = 4 * (100 + 14 * results + 6 * matrices + diagonals * (60 + 14 * steps))};
  }

  // The rows that one row of patches reads and those that the next adds, in whole copies. Those start at an even
  // distance from the patches' windows.
  [[nodiscard]] int ring_rows(const TilePair& tile) const {
    const auto pad = static_cast<int>(std::max<i64>(problem_.height().pad, 0));
    const int lead = (pad % 2 - pad) & (patch_rows - 1);
    const int reach = lead + static_cast<int>(problem_.height().taps) - 1 + 2 * patch_rows;
    return std::min(round_up(reach, patch_rows), round_up(tile.input[row_axis] + pad % 2, 2));
  }

  // A gap after each group and row spreads a copy's packets over the banks.
  [[nodiscard]] TileCopy ring_copy(const TilePair& tile, int threads, int gap) const {
    const int blocks = std::max(ceil_div(tile.input[column_axis], block_columns), shape_.blocks - 1);
    const int group = group_slices * block_bytes + gap;
    const int row = blocks * shape_.groups * group | gap;
    const TileSizes size{tile.input[column_axis], patch_rows, 1, tile.input[slice_axis]};
    TileCopy copy = tile_copy(problem_.input, size, {.row = row, .slice = group, .part = ring_rows(tile) * row},
                              threads, shape_.groups);
    copy.layout.gap[column_axis] = shape_.groups * group - block_bytes;
    copy.layout.step_pitch = block_bytes;
    return copy;
  }

  void offer(const TilePair& tile, int jobs, int gap) {
    const int threads = jobs * warpgroup_threads;
    const int parts = problem_.input.parts;
    const auto tap_rows = static_cast<int>(problem_.height().taps);
    const int row_words = words_in_row(problem_.band);
    const TileSizes room{jobs * shape_.blocks * block_columns, patch_rows, 1, shape_.groups * group_slices};
    const TileSizes size{tile.output[column_axis], patch_rows, 1, tile.output[slice_axis]};
    const Pitches pitches = pitches_of(problem_.output, room, {3, shape_.groups, 0});
    const i64 filters = zero_bytes + i64{4} * row_words * (parts * (tap_rows + patch_filter_gap) + patch_filter_gap);
    TileCopy input = ring_copy(tile, threads, gap);
    TileCopy output = tile_copy(problem_.output, size, pitches, threads);
    const i64 ring = round_up(round_up(filters, block_bytes) + pitches.channel, bank_bytes);
    const i64 shared_bytes = ring + i64{parts} * ring_rows(tile) * input.layout.pitch[row_axis];
    if (shared_bytes > problem_.request.gpu->shared_bytes_per_block) return;
    output.layout.offset = static_cast<int>(round_up(filters, block_bytes));
    input.layout.offset = static_cast<int>(ring);

    const double patches = 1.0 * ceil_div(tile.tiling.extent[row_axis], patch_rows) / tile.tiling.count[row_axis].value;
    const double filter_loads = ceil_div(tap_rows, filter_walk) * row_words / 32.0;
    Demand loading =
        demand_of(input, {tile.input[column_axis], patch_rows, 1, tile.input[slice_axis]}, threads, Direction::load);
    loading.round_trips = 0;
    Grid grid{.blocks = 1.0 * tile.tiling.count[channel_axis].value * tile.tiling.tiles,
              .threads = threads,
              .shared_bytes = static_cast<int>(shared_bytes),
              .resident_threads = shape_.resident_threads,
              .bytes = problem_.bytes,
              .copying = {.shared_passes = 27 * filter_loads,
                          .instructions = 145.0 * threads / 32 + 265 * filter_loads,
                          .round_trips = std::ceil(32 * filter_loads / threads)},
              .computing = job_demand_ * (jobs * patches),
              .busy_warps = threads / 32.0};
    grid.computing += loading * ceil_div(tile.input[row_axis], patch_rows);
    grid.computing += demand_of(output, size, threads, Direction::store) * patches;
    shortlist_.offer(grid, 0, [&] { return schedule_of(tile, input, output, grid, gap); });
  }

  [[nodiscard]] Schedule schedule_of(const TilePair& tile, const TileCopy& input, const TileCopy& output,
                                     const Grid& grid, int gap) const {
    const PatchFilter parameters{
        .filter = {.geometry = problem_.geometry,
                   .unfolded = problem_.unfolded,
                   .tiling = tile.tiling,
                   .input = input.layout,
                   .output = output.layout,
                   .filter_walks = Divisor::of(ceil_div(static_cast<int>(problem_.height().taps), filter_walk)),
                   .has_bias = problem_.problem.bias.has_value()},
        .ring_rows = ring_rows(tile)};
    Launch launch{.kernel = {.file = "ops/depthwise/banded/patches.cu",
                             .entry = "banded_patches",
                             .constants = problem_.constants(input, output, shape_.resident_threads)},
                  .blocks = static_cast<u32>(grid.blocks),
                  .threads = grid.threads,
                  .shared_bytes = grid.shared_bytes,
                  .parameters = bytes_of(parameters),
                  .pointers = problem_.pointers};
    launch.kernel.add({{"FILTER_GAP", patch_filter_gap},
                       {"BATCH", shape_.batch},
                       {"JOB_BLOCKS", shape_.blocks},
                       {"JOB_GROUPS", shape_.groups},
                       {"FIRST_DIAGONAL", problem_.band.first},
                       {"LAST_DIAGONAL", problem_.band.last}});
    add_epilogue(problem_.problem, launch);
    add_quantization(problem_.problem, launch);
    const int* size = tile.tiling.size;
    return {.label = "patches tile=" + join({size[slice_axis], size[row_axis], size[column_axis]}) +
                     " job=" + join({shape_.groups, shape_.blocks, shape_.batch}) + number_word("gap", gap),
            .launches = {std::move(launch)}};
  }

  const Oriented& problem_;
  Shortlist& shortlist_;
  JobShape shape_;
  Demand job_demand_;
};

}  // namespace

std::optional<Refusal> refusal_of_patches(const Oriented& problem) {
  const Depthwise& given = problem.problem;
  if (problem.request.gpu->architecture != 90) return Refusal{Reason::architecture, "needs sm_90"};
  if (is_quantized(given)) return Refusal{Reason::dtype, "takes no int8"};
  if (given.input.sizes.size() != 4) return Refusal{Reason::rank, "needs two spatial axes"};
  if (given.pass == Pass::grad_weight || given.residual || has_full_bias(given) || problem.summands() > 1)
    return Refusal{Reason::form, "takes no weight gradient, residual, full bias or sum over channels"};
  if (problem.rows.period() * problem.band.pace.stride * problem.band.pace.spread != 1 ||
      blocks_in(problem.output) > blocks_in(problem.input) + 1)
    return Refusal{Reason::window,
                   "needs stride 1, no dilation down the rows, and an output about as wide as the input"};
  constexpr i64 farthest_slices = std::numeric_limits<int>::max() / 32;  // for the step of a walk
  if (problem.input.innermost() != column_axis || problem.output.innermost() != column_axis ||
      std::abs(problem.input.stride[slice_axis]) > farthest_slices)
    return Refusal{Reason::form, "needs the columns innermost, and images at most 2^26 elements apart"};
  return std::nullopt;
}

void offer_patch_schedules(const Oriented& problem, Shortlist& shortlist) {
  for (const JobShape shape : job_shapes) {
    const bool too_wide = shape.blocks >= 2 * blocks_in(problem.output);
    const bool too_narrow = 2 * shape.blocks < std::min(blocks_in(problem.output), 8);
    const bool too_deep =
        shape.groups * group_slices >= 2 * std::max(problem.output.extent[slice_axis], 2 * group_slices);
    if (!too_wide && !too_narrow && !too_deep) PatchPlanner(problem, shortlist, shape).offer_tiles();
  }
}

}  // namespace chanwise::depthwise
