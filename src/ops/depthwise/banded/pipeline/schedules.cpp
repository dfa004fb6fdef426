// The schedules of filter.cu: the forward pass and the input gradient.
#include <array>
#include <bit>
#include <cstring>
#include <numeric>
#include <optional>
#include <utility>

#include "ops/depthwise/banded/pipeline/plan.h"
#include "ops/depthwise/epilogue.h"
#include "ops/depthwise/quantization.h"

namespace chanwise::depthwise::pipeline {
namespace {

constexpr int most_steps = 16;  // that are unrolled
constexpr int line_bytes = 128;

// Without the multipliers, which are the warps that these leave.
constexpr auto copying_roles =
    std::to_array<Roles>({{1, 2, 1}, {2, 1, 1}, {2, 2, 1}, {3, 2, 1}, {4, 3, 1}, {3, 2, 2}, {5, 1, 2}, {7, 1, 4}});

// As many as the registers hold.
constexpr int warps_for(int pairs) { return pairs > 4 ? 16 : 20; }

Tables tables_of(const Oriented& problem) {
  const Band& band = problem.band;
  const int phases = problem.rows.tap_step(), planes = problem.summands() * problem.slice_taps();
  const int steps = ceil_div(static_cast<int>(problem.height().taps), phases) / 2 + 1;
  Tables tables{.sections = ceil_div(steps, most_steps),
                .steps = even_part(steps, most_steps),
                .entries = entry_of(band, band.last - band.first, band.width - band.word_columns(), 0) + 1};
  tables.passes = planes * phases * tables.sections;
  tables.bytes = i64{planes} * phases * tables.entries * table_rows(tables.sections * tables.steps) * entry_bytes;
  return tables;
}

JobShape shape_of(const Oriented& problem, int pairs, int slice_bits) {
  const int strips = job_pieces >> slice_bits, phases = problem.rows.output_step();
  const int rows = ceil_div(problem.output.extent[row_axis], strips * phases);
  // Eight strips of an even height would meet in the banks.
  const int strip_rows = slice_bits == 0 ? even_part(rows, 2 * pairs - 1) | 1 : even_part(rows, 2 * pairs);
  const int distance = block_distance(problem.band);
  JobShape shape{.pairs = pairs,
                 .slice_bits = slice_bits,
                 .strip_rows = strip_rows,
                 .cell = {2 * distance * block_columns, strips * strip_rows * phases, 1, 1 << slice_bits},
                 .cell_jobs = {distance, phases, 1, 1}};
  for (int axis = 0; axis < tile_axes; ++axis)
    shape.cells[axis] = ceil_div(problem.output.extent[axis], shape.cell[axis]);
  return shape;
}

int slot_bytes(i64 bytes) { return static_cast<int>(round_up(std::min<i64>(bytes, 1 << 24), bank_bytes)); }

class Planner {
 public:
  Planner(const Oriented& problem, Shortlist& shortlist)
      : problem_(problem), gpu_(*problem.request.gpu), shortlist_(shortlist), plan_{.tables = tables_of(problem)} {
    const Geometry& geometry = problem.geometry;
    const Depthwise& given = problem.problem;
    if (given.bias && has_full_bias(given)) full_bias_ = problem.tensor(&Axis::output, geometry.full_bias, *given.bias);
    if (given.residual) residual_ = problem.tensor(&Axis::output, geometry.residual, *given.residual);
    if (problem.stages.sums && given.pass == Pass::grad_input) residual_ = problem.output;
    plan_.addends = int{full_bias_.has_value()} + int{residual_.has_value()};
  }

  void offer_shapes() {
    const int most_bits = std::min(problem_.most_slice_bits(), job_piece_bits);
    const int slices = problem_.output.extent[slice_axis];
    for (int slice_bits = most_bits; slice_bits >= 0; --slice_bits) {
      const auto cost = [&](int pairs) {
        return shape_of(problem_, pairs, slice_bits).cells[row_axis] * (pairs + 1.5);
      };
      // Each count is a kernel of its own. Seven suit 14, 28 and 56 rows.
      const int tall = cost(7) <= cost(8) ? 7 : 8;
      const double least = std::min(cost(tall), cost(4));
      for (const int pairs : {tall, 4}) {
        if (cost(pairs) > 1.25 * least && (pairs == tall || !shortlist_.empty())) continue;
        plan_.shape = shape_of(problem_, pairs, slice_bits);
        work_ = work_of(problem_, plan_.tables, plan_.shape);
        offer_channels();
      }
      // Strips skip no padding. They serve a tile that has room for few slices, or fill the pieces that a batch leaves.
      const bool fills_pieces = 16 * slices >= 15 * round_up(slices, 1 << slice_bits);
      if (fills_pieces && !problem_.has_channels_innermost() && !shortlist_.empty()) break;
    }
  }

 private:
  // With the channels innermost, a tile takes from a packet to a line of them. Fewer are a last resort.
  void offer_channels() {
    const int channels = problem_.output.extent[channel_axis], bytes = problem_.input.element_bytes();
    if (problem_.geometry.multiplier > 1 || !problem_.has_channels_innermost()) return offer_tiles(1);
    for (int count = block_bytes / bytes; count * bytes <= line_bytes; count *= 2) {
      offer_tiles(std::min(count, channels));
      if (count >= channels) break;
    }
    for (int count = block_bytes / bytes / 2; count > 0 && shortlist_.empty(); count /= 2)
      offer_tiles(std::min(count, channels));
  }

  [[nodiscard]] int outputs_in(int axis, int cells) const {
    return static_cast<int>(std::min<i64>(i64{cells} * plan_.shape.cell[axis], problem_.output.extent[axis]));
  }

  [[nodiscard]] int inputs_in(int axis, int cells) const {
    const int outputs = outputs_in(axis, cells);
    if (axis == column_axis) return largest_read(problem_.width(), problem_.band.pace, outputs, problem_.band.width);
    if (axis == row_axis) return largest_read(problem_.height(), problem_.rows, outputs, 1);
    if (axis == channel_axis) return outputs * problem_.summands();
    return problem_.volumes ? largest_read(problem_.geometry.axes[0], problem_.slices, outputs, 1) : outputs;
  }

  // A tile doubles along the axis where that saves the most halo, while two fit and the card has enough of them.
  void offer_tiles(int channels) {
    constexpr int offered = 3;
    const TileSizes& whole = plan_.shape.cells;
    const bool channels_grow = problem_.geometry.multiplier == 1 && !problem_.has_channels_innermost();
    const int innermost = problem_.input.innermost();
    struct Size {
      TileSizes cells;
      TileSizes inputs;
    };
    Size size{.cells = {1, 1, channels, 1}};
    for (int axis = 0; axis < tile_axes; ++axis) size.inputs[axis] = inputs_in(axis, size.cells[axis]);
    std::array<Size, offered> largest{};
    int count = 0;
    while (true) {
      double bytes = problem_.input.element_bytes(), tiles = static_cast<double>(problem_.geometry.images);
      for (int axis = 0; axis < tile_axes; ++axis) {
        bytes *= size.inputs[axis];
        tiles *= ceil_div(whole[axis], size.cells[axis]);
      }
      if (bytes > gpu_.shared_bytes_per_block * (count > 0 ? 0.4 : 1)) break;
      largest[count++ % offered] = size;
      if (tiles <= gpu_.multiprocessors) break;

      Size best{};
      double best_saving = 0;
      for (const int axis : {column_axis, row_axis, slice_axis, channel_axis}) {
        if (size.cells[axis] == whole[axis] || (axis == channel_axis && !channels_grow)) continue;
        Size next = size;
        next.cells[axis] = even_part(whole[axis], 2 * size.cells[axis]);
        next.inputs[axis] = inputs_in(axis, next.cells[axis]);
        // Each run wastes about a sector, and one of rows moves in whole packets only if it is not cut.
        const int waste = axis != innermost ? 0 : axis == row_axis ? 1024 : 16;
        const auto read = [&](const Size& of) {
          return 1.0 * (of.inputs[axis] + waste) / outputs_in(axis, of.cells[axis]);
        };
        if (const double saving = read(size) / read(next); saving > best_saving) best = next, best_saving = saving;
      }
      if (best_saving == 0) break;
      size = best;
    }
    for (int i = 0; i < std::min(count, offered); ++i) offer_boxes(largest[i].cells, largest[i].inputs);
  }

  void offer_boxes(const TileSizes& cells, const TileSizes& inputs) {
    const JobShape& shape = plan_.shape;
    const MatrixRows rows{shape.slice_bits, problem_.slices.stride, shape.strip_rows * problem_.rows.input_step()};
    plan_.tiles = {.cells = cells, .size = inputs, .pitches = column_pitches_of(problem_.input, inputs, rows)};
    deal_tiles();
    TileSizes previous{};
    for (const int bytes : {8 << 10, 16 << 10}) {
      plan_.boxes = boxes_of(bytes);
      if (std::exchange(previous, plan_.boxes.cells) == plan_.boxes.cells) continue;
      plan_.tiles.jobs = plan_.boxes.jobs;
      for (int axis = 0; axis < tile_axes; ++axis) plan_.tiles.jobs *= ceil_div(cells[axis], plan_.boxes.cells[axis]);
      plan_.tiles.bytes = slot_bytes(tile_start() + plan_.tiles.pitches.bytes(inputs[channel_axis]));
      offer_roles();
    }
  }

  void deal_tiles() {
    const TileSizes& cells = plan_.tiles.cells;
    plan_.groups = ceil_div(plan_.shape.cells[channel_axis], cells[channel_axis]);
    plan_.group_tiles = static_cast<int>(problem_.geometry.images);
    for (const int axis : {column_axis, row_axis, slice_axis})
      plan_.group_tiles *= ceil_div(plan_.shape.cells[axis], cells[axis]);
    const int group_bytes = cells[channel_axis] * problem_.input.element_bytes();
    const int wanted = problem_.has_channels_innermost() ? ceil_div(line_bytes, group_bytes)
                                                         : static_cast<int>(problem_.geometry.multiplier);
    plan_.sharers = even_part(plan_.groups, std::min(wanted, gpu_.multiprocessors));
    const int groups = ceil_div(plan_.groups, plan_.sharers), blocks = gpu_.multiprocessors / plan_.sharers;
    plan_.longest_run = ceil_div(groups * plan_.group_tiles, blocks);
    // Where that takes no longer, each group has runs of its own, so that no table is filled a second time.
    plan_.deals = groups * ceil_div(plan_.group_tiles, plan_.longest_run) <= blocks ? groups : 1;
    plan_.runs = ceil_div(tiles_in_deal(), plan_.longest_run);
  }

  [[nodiscard]] int tiles_in_deal() const {
    return ceil_div(plan_.groups, plan_.sharers) / plan_.deals * plan_.group_tiles;
  }

  // Of about so many bytes, and in runs as long as can be.
  [[nodiscard]] Buffers boxes_of(int most_bytes) const {
    const JobShape& shape = plan_.shape;
    const int innermost = problem_.output.innermost();
    Buffers boxes{.jobs = 1};
    double bytes = problem_.output.element_bytes();
    for (int axis = 0; axis < tile_axes; ++axis) bytes *= outputs_in(axis, 1);
    const int second = innermost == column_axis ? row_axis : column_axis;
    for (const int axis :
         {innermost, second, int{innermost == channel_axis ? row_axis : channel_axis}, int{slice_axis}}) {
      const int cells = plan_.tiles.cells[axis];
      const bool is_whole = axis == innermost && axis != column_axis;
      boxes.cells[axis] = is_whole ? cells : even_part(cells, std::max(static_cast<int>(most_bytes / bytes), 1));
      boxes.size[axis] = outputs_in(axis, boxes.cells[axis]);
      bytes *= 1.0 * boxes.size[axis] / outputs_in(axis, 1);
      boxes.jobs *= boxes.cells[axis] * shape.cell_jobs[axis];
    }
    const MatrixRows rows{shape.slice_bits, 1, shape.strip_rows * problem_.rows.output_step()};
    boxes.pitches = column_pitches_of(problem_.output, boxes.size, rows);
    boxes.bytes = (1 + plan_.addends) * slot_bytes(boxes.pitches.bytes(boxes.size[channel_axis]));
    return boxes;
  }

  void offer_roles() {
    const Estimate estimate(problem_, plan_, work_);
    const int warps = warps_for(plan_.shape.pairs);
    for (const Roles movers : copying_roles) {
      plan_.roles = movers;
      plan_.roles.multipliers = warps - 1 - movers.loaders - movers.crews * movers.crew_warps;
      if (!fit_slots()) continue;
      shortlist_.offer(estimate.us(plan_), [&] { return schedule(); });
    }
  }

  [[nodiscard]] int first_slot() const { return end_of_zeros(plan_.tables.steps, plan_.shape.pairs, problem_.rows); }
  [[nodiscard]] i64 tile_start() const { return i64{plan_.tiles.jobs} * descriptor_bytes; }
  [[nodiscard]] int table_bytes() const { return slot_bytes(plan_.tables.bytes * plan_.tiles.cells[channel_axis]); }

  // Shares out the shared memory, most urgent slots first. Returns whether each ring has one.
  bool fit_slots() {
    Roles& roles = plan_.roles;
    const int run = plan_.longest_run;
    const int boxes = static_cast<int>(std::min<i64>(i64{run} * plan_.tiles.jobs / plan_.boxes.jobs, most_slots + 1));
    const int groups = std::min(ceil_div(run - 1, plan_.group_tiles) + 1, tiles_in_deal() / plan_.group_tiles);
    int left = gpu_.shared_bytes_per_block - first_slot();
    const auto grow = [&](int& slots, int bytes, int wanted, int most) {
      for (; slots < std::min({wanted, most, most_slots}) && bytes <= left; ++slots) left -= bytes;
    };
    plan_.tiles.slots = plan_.boxes.slots = plan_.table_slots = 0;
    const auto grow_all = [&](int tiles, int outputs) {
      grow(plan_.tiles.slots, plan_.tiles.bytes, tiles, run);
      grow(plan_.boxes.slots, plan_.boxes.bytes, outputs, boxes);
      grow(plan_.table_slots, table_bytes(), ceil_div(plan_.tiles.slots - 1, plan_.group_tiles) + 1, groups);
    };
    grow_all(1, 1);
    if (plan_.tiles.slots * plan_.boxes.slots * plan_.table_slots == 0) return false;
    const int tiles_in_use = ceil_div(roles.multipliers, plan_.tiles.jobs);
    const int boxes_in_use = ceil_div(roles.multipliers, plan_.boxes.jobs);
    grow_all(tiles_in_use + 1, std::max(boxes_in_use, 2));
    grow_all(tiles_in_use + 2, boxes_in_use + 1);
    // Loads of under 16 bytes, and those to registers, pass through the L1 cache, which has what is left.
    left -= gpu_.shared_bytes_per_block / 7;
    constexpr int bytes_in_flight = 48 << 10;
    grow_all(tiles_in_use + 1 + ceil_div(bytes_in_flight, plan_.tiles.bytes), boxes_in_use + roles.crews + 1);
    grow(plan_.table_slots, table_bytes(), groups, groups);
    plan_.starves_cache = left < 0;

    if (plan_.tiles.slots < run) roles.multipliers = std::min(roles.multipliers, plan_.tiles.slots * plan_.tiles.jobs);
    if (plan_.boxes.slots < boxes)
      roles.multipliers = std::min(roles.multipliers, plan_.boxes.slots * plan_.boxes.jobs);
    return roles.crews <= plan_.boxes.slots;
  }

  [[nodiscard]] Pipeline parameters() const {
    const auto& [loaders, crews, crew_warps, multipliers] = plan_.roles;
    const Buffers &tiles = plan_.tiles, &boxes = plan_.boxes;
    const int first_box = first_slot() + tiles.slots * tiles.bytes;
    Pipeline p{
        .geometry = problem_.geometry,
        .unfolded = problem_.unfolded,
        .tiling = {.tiles = plan_.group_tiles, .slice_bits = plan_.shape.slice_bits},
        .tiles = {first_slot(), tiles.bytes, Divisor::of(tiles.slots), first_barrier},
        .boxes = {first_box, boxes.bytes, Divisor::of(boxes.slots), first_barrier + most_slots * Ring::barrier_bytes},
        .tables = {first_box + boxes.slots * boxes.bytes, table_bytes(), Divisor::of(plan_.table_slots)},
        .sharers = Divisor::of(plan_.sharers),
        .group_tiles = Divisor::of(plan_.group_tiles),
        .group_channels = Divisor::of(tiles.cells[channel_axis]),
        .deal_runs = Divisor::of(plan_.runs),
        .run = tiles_in_deal() / plan_.runs,
        .longer_runs = tiles_in_deal() % plan_.runs,
        .boxes_in_tile = tiles.jobs / boxes.jobs,
        .jobs_in_box = boxes.jobs,
        .tile_jobs = Divisor::of(tiles.jobs),
        .strip_rows = plan_.shape.strip_rows,
        .first_diagonal = problem_.band.first,
        .last_diagonal = problem_.band.last,
        .entries = Divisor::of(plan_.tables.entries),
        .multipliers = multipliers,
        .loaders = loaders,
        .crew_warps = Divisor::of(crew_warps),
        .crews = crews,
        .has_bias = problem_.problem.bias.has_value(),
        .stages = {.channels = problem_.output.extent[channel_axis], .parts = plan_.group_tiles}};
    for (int axis = 0; axis < tile_axes; ++axis) {
      p.tiling.extent[axis] = problem_.output.extent[axis];
      p.tiling.size[axis] = outputs_in(axis, tiles.cells[axis]);
      p.tiling.count[axis] = Divisor::of(ceil_div(plan_.shape.cells[axis], tiles.cells[axis]));
      p.box_size[axis] = boxes.size[axis];
      p.tile_boxes[axis] = Divisor::of(ceil_div(tiles.cells[axis], boxes.cells[axis]));
      p.box_jobs[axis] = Divisor::of(boxes.cells[axis] * plan_.shape.cell_jobs[axis]);
      if (axis != channel_axis) p.stages.parts *= p.tile_boxes[axis].value * p.box_jobs[axis].value;
    }
    return p;
  }

  [[nodiscard]] Schedule schedule() const {
    const auto& [loaders, crews, crew_warps, multipliers] = plan_.roles;
    const Buffers &tiles = plan_.tiles, &boxes = plan_.boxes;
    Pipeline p = parameters();
    TiledTensor source = problem_.input;
    if (source.innermost() == row_axis && p.tiling.count[row_axis].value > 1) source.grain = 1;
    const TileCopy input = tile_copy(source, tiles.size, tiles.pitches, 32 * loaders, Direction::load);
    int offset = 0;
    const auto box_copy = [&](std::optional<TiledTensor> tensor, Direction direction) {
      if (!tensor) return TileCopy{};
      if (tensor->innermost() == channel_axis) tensor->grain = std::gcd(tensor->grain, tiles.cells[channel_axis]);
      TileCopy copy = tile_copy(*tensor, boxes.size, boxes.pitches, 32 * crew_warps, direction);
      copy.layout.offset = std::exchange(offset, offset + boxes.bytes / (1 + plan_.addends));
      return copy;
    };
    const TileCopy output = box_copy(problem_.output, Direction::store);
    const TileCopy full_bias = box_copy(full_bias_, Direction::load), residual = box_copy(residual_, Direction::load);
    p.input = input.layout;
    p.input.offset = static_cast<int>(tile_start());
    p.output = output.layout;
    p.full_bias = full_bias.layout;
    p.residual = residual.layout;
    if (residual_ && !problem_.problem.residual) p.geometry.residual = p.geometry.output;

    Launch launch{.kernel = {.file = "ops/depthwise/banded/pipeline/filter.cu",
                             .entry = "banded_pipeline",
                             .constants = problem_.constants(input, output, 32 * warps_for(plan_.shape.pairs))},
                  .blocks = static_cast<u32>(plan_.deals * plan_.runs * plan_.sharers),
                  .threads = 32 * (multipliers + 1 + loaders + crews * crew_warps),
                  .shared_bytes = p.tables.offset + plan_.table_slots * p.tables.slot_bytes,
                  .parameters = bytes_of(p),
                  .pointers = problem_.pointers};
    launch.kernel.add({{"BIAS_INNERMOST", full_bias.innermost},
                       {"BIAS_GRAIN", full_bias.compiled_grain()},
                       {"RESIDUAL_INNERMOST", residual.innermost},
                       {"RESIDUAL_GRAIN", residual.compiled_grain()},
                       {"PAIRS", plan_.shape.pairs},
                       {"STEPS", plan_.tables.steps},
                       {"SECTIONS", plan_.tables.sections}});
    add_epilogue(problem_.problem, launch);
    if (residual_ && !problem_.problem.residual) launch.pointers.back() = saved_input_slot;
    add_quantization(problem_.problem, launch);
    add_stages(problem_.problem, problem_.stages, launch.kernel);
    const bool staged = problem_.stages.any();
    for (const Slot slot : {moments_before_slot, moments_after_slot, parts_slot})
      launch.pointers.push_back(staged ? slot : weight_slot);
    constexpr std::array bands{"band=width", "band=height", "band=folded"};
    const auto sizes = [](const int* size) {
      return join({size[slice_axis], size[channel_axis], size[row_axis], size[column_axis]});
    };
    return {.label = "pipeline " + std::string(bands[static_cast<int>(problem_.orientation)]) +
                     (problem_.margin > 0 ? number_word("margin", problem_.margin) : "") +
                     " tile=" + sizes(p.tiling.size) + " box=" + sizes(p.box_size) +
                     " job=" + join({plan_.shape.strips(), 2 * plan_.shape.pairs}) +
                     " warps=" + join({loaders, multipliers, crews, crew_warps}) +
                     " slots=" + join({tiles.slots, boxes.slots, plan_.table_slots}),
            .launches = {std::move(launch)}};
  }

  const Oriented& problem_;
  const Gpu& gpu_;
  Shortlist& shortlist_;
  std::optional<TiledTensor> full_bias_;
  std::optional<TiledTensor> residual_;
  Arrangement plan_;
  JobWork work_{};
};

}  // namespace

void offer_schedules(const Oriented& problem, Shortlist& shortlist) { Planner(problem, shortlist).offer_shapes(); }

int parts_summed_by(const Schedule& filter) {
  Pipeline parameters;
  std::memcpy(&parameters, filter.launches.front().parameters.data(), sizeof parameters);
  return parameters.stages.parts;
}

}  // namespace chanwise::depthwise::pipeline
