// Turns a design of the weight gradient into its kernel, parameters and label.
#include <string>

#include "core/line.h"
#include "ops/depthwise/banded/gradient/planning.h"
#include "ops/shared/partial_sums.h"

namespace chanwise::depthwise::gradient {
namespace {

// A slot holds the input's tile, the gradient's, and perhaps the saved output's.
struct Copies {
  TileCopy input;
  TileCopy gradient;
  TileCopy kept;
};

TileCopy copy_of(const TiledTensor& tensor, const Placed& tile, int offset, int threads, Direction direction) {
  TileCopy copy = tile_copy(tensor, tile.size, tile.pitches, threads, direction);
  copy.layout.offset = offset;
  return copy;
}

Copies copies_of(const Phased& phased, const Design& design) {
  const Tiles& tiles = design.tiles;
  const int threads = design.warps.crew_threads(), walkers = design.in_place ? threads / block_columns : threads;
  return {copy_of(phased.input, tiles.input, 0, walkers, Direction::load),
          copy_of(phased.gradient, tiles.gradient, tiles.input.bytes(), walkers, Direction::load),
          copy_of(phased.gradient, tiles.gradient, tiles.input.bytes(), threads, Direction::store)};
}

Operand operand_of(const TileLayout& layout, const TileSizes& size, const View& view, const Strides& strides,
                   i64 length) {
  // A block's vectors reach less than 8 elements before it, and 16 from its start.
  const auto [lowest, highest] = extent_of(view);
  return {.layout = layout,
          .counts = {.blocks = Divisor::of(ceil_div(size[column_axis], block_columns)),
                     .rows = Divisor::of(size[row_axis]),
                     .channels = Divisor::of(size[channel_axis]),
                     .first_inner = lowest + block_columns,
                     .inner = static_cast<u64>(std::max<i64>(highest - lowest - 3 * i64{block_columns}, 0))},
          .row_stride = strides.spatial[1],
          .slice_stride = strides.spatial[0],
          .volume_stride = strides.image,
          .length = static_cast<int>(length)};
}

template <class Along>
Along cut(Along along, const Tiles& tiles, int axis) {
  along.tile = tiles.step[axis];
  along.tiles = Divisor::of(tiles.count[axis]);
  return along;
}

Parameters parameters_of(const Phased& phased, const Design& design, const Copies& copies, int run) {
  const Oriented& problem = phased.problem;
  const Job& job = design.job;
  const Warps& warps = design.warps;
  const Tiles& tiles = design.tiles;
  const Axis& signal = problem.unfolded.axes[2];
  const int parts = ceil_div(design.tile_count, run);
  Parameters p{.sums = phased.sums,
               .slices = cut(job.slices, tiles, slice_axis),
               .rows = cut(job.rows, tiles, row_axis),
               .columns = cut(job.columns, tiles, column_axis),
               .input = operand_of(copies.input.layout, tiles.input.size, problem.problem.input, problem.geometry.input,
                                   signal.input),
               .gradient = operand_of(copies.gradient.layout, tiles.gradient.size, problem.problem.output,
                                      problem.geometry.output, signal.output),
               .kept = copies.kept.layout,
               .saved_distance = tiles.gradient.bytes(),
               .ring = {.offset = design.ring_offset,
                        .slot_bytes = tiles.bytes(),
                        .slots = Divisor::of(design.slots),
                        .barriers = zero_bytes},
               .totals = totals_offset,
               .fold_origin = fold_origin(signal, problem.height()),
               .items = static_cast<int>(design.items_per_run()) * parts,
               .channels = warps.channels(),
               .channel_groups = Divisor::of(tiles.count[channel_axis]),
               .tiles = design.tile_count,
               .run = run,
               .multipliers = warps.multipliers(),
               .team = Divisor::of(warps.splits * warps.row_sets),
               .splits = Divisor::of(warps.splits),
               .row_splits = Divisor::of(warps.splits / design.piece_splits),
               .piece_splits = design.piece_splits,
               .crews = Divisor::of(warps.crews),
               .crew_warps = warps.loaders / warps.crews,
               .slice_bits = tiles.slice_bits,
               .strips = Divisor::of(tiles.strips),
               .strip_rows = tiles.strip_rows};
  p.sums.parts = parts;
  return p;
}

Kernel kernel_of(const Oriented& problem, const Design& design, const Copies& copies) {
  const Job& job = design.job;
  Kernel kernel{.file = job.band ? "ops/depthwise/banded/gradient/band.cu" : "ops/depthwise/banded/gradient/shifts.cu",
                .entry = job.band ? "banded_weight_gradient" : "shifted_weight_gradient",
                .constants = {{"Element", problem.problem.input.dtype},
                              {"VOLUMES", problem.volumes},
                              {"FOLDED", problem.orientation == Orientation::folded},
                              {"MULTIPLIER", static_cast<int>(problem.geometry.multiplier)},
                              {"SLICE_STRIDE", problem.slices.stride},
                              {"SLICE_DILATION", problem.slices.dilation},
                              {"ROW_STRIDE", problem.rows.stride},
                              {"ROW_DILATION", problem.rows.dilation},
                              {"COLUMN_STRIDE", static_cast<int>(problem.width().stride)},
                              {"COLUMN_DILATION", static_cast<int>(problem.width().dilation)},
                              {"TAP_SLICES", job.taps.slices},
                              {"TAP_ROWS", job.taps.rows},
                              {"TAP_COLUMNS", job.taps.columns},
                              {"TAP_MARGIN", job.taps.margin},
                              {"ROW_SETS", job.row_sets},
                              {"WARP_CHANNELS", design.warps.warp_channels},
                              {"MOST_THREADS", design.warps.threads() > 384 ? 512 : 384},  // with 128 or 168 registers
                              {"IN_PLACE", design.in_place},
                              {"INPUT_INNERMOST", copies.input.innermost},
                              {"INPUT_GRAIN", copies.input.compiled_grain()},
                              {"GRADIENT_INNERMOST", copies.gradient.innermost},
                              {"GRADIENT_GRAIN", copies.gradient.compiled_grain()},
                              {"KEPT_GRAIN", problem.stages.norm_gradient ? copies.kept.compiled_grain() : 1}}};
  add_stages(problem.problem, problem.stages, kernel);
  if (job.band) {
    kernel.add({{"INPUT_BLOCKS", job.band->input_blocks},
                {"GRADIENT_BLOCKS", job.band->gradient_blocks},
                {"FIRST_DIAGONAL", job.band->first},
                {"DIAGONALS", job.band->diagonals},
                {"SKIPS", job.skips()},
                {"LEFT_OUT", job.band->left_out}});
  } else {
    kernel.add({{"STEP_ROWS", job.shape.rows},
                {"PAIRS", job.shape.pairs},
                {"WINDOW_BLOCKS", job.shape.blocks},
                {"READ_PACKET", job.reading.packet},
                {"READ_OFFSET", job.reading.offset}});
  }
  return kernel;
}

std::string label_of(const Oriented& problem, const Design& design, int run) {
  constexpr std::array bands{"band=width", "band=height", "band=folded"};
  const Job& job = design.job;
  const TileSizes& step = design.tiles.step;
  return bands[static_cast<int>(problem.orientation)] +
         (job.band ? " rows=" + join({job.row_sets, job.taps.rows, design.tiles.strips})
                   : " shifts=" + join({job.shape.rows, job.shape.pairs, job.shape.blocks, job.shape.slices})) +
         " tile=" + join({step[slice_axis], step[channel_axis], step[row_axis], step[column_axis]}) +
         " warps=" + join({design.warps.multipliers(), design.warps.loaders}) +
         number_word("crews", design.warps.crews) + number_word("slots", design.slots) +
         (design.in_place ? " in_place" : "") + number_word("run", run);
}

}  // namespace

Schedule schedule_of(const Phased& phased, const Design& design, int run) {
  const Oriented& problem = phased.problem;
  const Copies copies = copies_of(phased, design);
  const Parameters p = parameters_of(phased, design, copies, run);
  Launch launch{.kernel = kernel_of(problem, design, copies),
                .blocks = static_cast<u32>(std::min(p.items, problem.request.gpu->multiprocessors)),
                .threads = design.warps.threads(),
                .shared_bytes = design.ring_offset + design.slots * design.tiles.bytes(),
                .parameters = bytes_of(p),
                .pointers = {input_slot, output_slot, weight_slot, bias_slot, workspace_slot}};
  // Without stages, these are not read.
  for (const Slot slot :
       {saved_output_slot, moments_before_slot, moments_after_slot, correction_slot, kept_gradient_slot})
    launch.pointers.push_back(problem.stages.any() ? slot : weight_slot);
  Schedule schedule{.label = label_of(problem, design, run)};
  schedule.launches.push_back(std::move(launch));
  add_up_parts(p.sums, problem.problem.input.dtype, schedule, weight_slot, bias_slot);
  return schedule;
}

}  // namespace chanwise::depthwise::gradient
