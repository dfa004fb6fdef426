// Which problems the tiled kernels take, the tiles worth trying, and how long each takes.
#include <algorithm>
#include <bit>
#include <optional>
#include <vector>

#include "ops/causal/planners.h"
#include "ops/causal/tiled/tiled_parameters.h"
#include "ops/shared/cost.h"
#include "ops/shared/partial_sums.h"
#include "ops/shared/steps.h"

namespace chanwise::causal {
namespace tiled {
namespace {

constexpr i64 largest_count = 1 << 29;  // of steps, channels, segments or blocks, so that sums of them fit in an int
constexpr int most_spacing = 64;
constexpr Slot masks_slot = convolution_roles.size();

bool has_states(const Convolution& shape) {
  return shape.initial_states.present ||
         (shape.grad_input.present && (shape.final_states.present || shape.grad_initial_states.present));
}

std::optional<Refusal> refusal_of(const Causal& problem, const Convolution& shape) {
  if (problem.input.dtype == DType::float64) return Refusal{Reason::dtype, "needs float16, bfloat16 or float32"};
  if (element_count(problem.input.sizes) == 0) return Refusal{Reason::size, "needs a non-empty input"};
  if (shape.dilation > shape.steps || shape.taps < 5 || shape.taps > 1 << 12) {
    return Refusal{Reason::window, "needs 5 to 4096 taps, and a dilation within the input"};
  }
  if (std::max(shape.channels, shape.images * (shape.steps / run + shape.dilation)) > largest_count ||
      shape.steps > largest_count) {
    return Refusal{Reason::size, "needs at most 2^29 channels, steps, and runs of 16 in a channel"};
  }
  if (problem.gradients && problem.cu_seqlens && has_states(shape)) {
    return Refusal{Reason::form, "takes no states with cu_seqlens in the backward pass"};
  }
  return std::nullopt;
}

struct Tiling {
  Tile tile;
  int row_tiles = 0;
  int segment_tiles = 0;
  int segments = 0;
  int parts = 0;
  double estimate_us = 0;
};

class Planner {
 public:
  Planner(const Causal& problem, const Convolution& shape, const Request& request)
      : problem_(problem),
        shape_(shape),
        request_(request),
        backward_(problem.gradients.has_value()),
        masked_(problem.seq_idx || problem.cu_seqlens),
        spacing_(spacing_of(shape)),
        phases_(static_cast<int>(shape.dilation) / spacing_),
        grain_(shape.channels_last ? 4
               : phases_ > 1       ? 1
                                   : max_alignment) {
    for (const Operand& operand : operands_of(problem)) {
      const bool is_signal = operand.view->sizes.size() == 3 && !operand.name.ends_with("states");
      if (is_signal) grain_ = std::min(grain_, grain_of(*operand.view, shape.channels_last ? 1 : 2));
    }
  }

  [[nodiscard]] std::size_t mask_bytes() const {
    return masked_ ? shape_.images * shape_.dilation * ceil_div(shape_.taps, run) * mask_runs() * run * sizeof(u16) : 0;
  }

  // With the channels last, a tile's lines must fill a few sectors. A short row leaves a long tile idle.
  [[nodiscard]] std::vector<Tile> tiles() const {
    std::vector<Tile> tiles;
    for (const int lines : shape_.channels_last ? std::array{32, 16, 8} : std::array{8, 16, 32}) {
      for (const int threads : {256, 128, 512}) {
        const Tile tile = tile_of(lines, threads, spacing_);
        const auto is_same = [&](const Tile& other) { return other.lines == lines && other.runs == tile.runs; };
        if (fits(tile) && std::ranges::none_of(tiles, is_same)) tiles.push_back(tile);
      }
    }
    if (request_.batch_invariant && !tiles.empty()) tiles.resize(1);
    return tiles;
  }

  // A block takes a few whole rows, one, or a share of one.
  void add_tilings(const Tile& tile, i64 most_parts, std::vector<Tiling>& tilings) const {
    Tiling tiling{.tile = tile, .row_tiles = static_cast<int>(ceil_div(ceil_div(shape_.steps, phases_), tile.steps()))};
    const i64 groups = ceil_div(shape_.channels, tile.lines);
    const i64 all_tiles = shape_.images * phases_ * tiling.row_tiles;
    for (const int most : {1, 4, 8, 16, 64}) {
      tiling.segment_tiles = even_part(tiling.row_tiles, most);
      tiling.segments = static_cast<int>(shape_.images * phases_ * ceil_div(tiling.row_tiles, tiling.segment_tiles));
      const i64 parts = ceil_div(tiling.segments, std::max(most / tiling.row_tiles, 1));
      tiling.parts = static_cast<int>(std::min({parts, most_parts, largest_count / groups}));
      tiling.estimate_us = estimate_us(tiling);
      tilings.push_back(tiling);
      if (most >= all_tiles) break;
    }
  }

  [[nodiscard]] Schedule schedule_of(const Tiling& tiling) const {
    const Tile& tile = tiling.tile;
    March march{.shape = shape_,
                .phases = Divisor::of(phases_),
                .groups = Divisor::of(static_cast<int>(ceil_div(shape_.channels, tile.lines))),
                .row_segments = Divisor::of(ceil_div(tiling.row_tiles, tiling.segment_tiles)),
                .row_tiles = tiling.row_tiles,
                .segment_tiles = tiling.segment_tiles,
                .segments = tiling.segments,
                .parts = tiling.parts,
                .mask_runs = mask_runs(),
                .sums = problem_.gradients ? sums_of(*problem_.gradients) : FilterSums{}};
    march.sums.parts = tiling.parts;
    Schedule schedule{.label = "tile=" + join({tile.lines, tile.steps()}) + number_word("tiles", tiling.segment_tiles) +
                               number_word("parts", tiling.parts),
                      .estimate_us = tiling.estimate_us,
                      .fast = true};
    if (masked_) {
      const auto count = static_cast<i64>(mask_bytes() / sizeof(u16));
      schedule.launches.push_back(launch_of(problem_, {"ops/causal/tiled/masks.cu", "causal_tiled_masks"}, count, march,
                                            {seq_idx_slot, cu_seqlens_slot, masks_slot}));
      schedule.estimate_us += general_us(*request_.gpu, static_cast<double>(count * run));
    }
    schedule.launches.push_back({.kernel = kernel_of(tile),
                                 .blocks = static_cast<u32>(tiling.parts * march.groups.value),
                                 .threads = tile.threads(),
                                 .shared_bytes = shared_bytes_of(tile),
                                 .parameters = bytes_of(march),
                                 .pointers = pointers()});
    if (backward_) {
      add_up_parts(march.sums, problem_.weight.dtype, schedule, grad_weight_slot, grad_bias_slot);
    } else {
      Convolution ends = shape_;
      ends.ends_only = true;
      ends.states_only = !problem_.cu_seqlens;
      add_steps(problem_, ends, *request_.gpu, schedule);
    }
    add_scratch(schedule, masks_slot, mask_bytes());
    return schedule;
  }

 private:
  // With the steps innermost, phases would scatter the accesses. So a tile keeps the dilation, if it has room.
  [[nodiscard]] int spacing_of(const Convolution& shape) const {
    if (shape.channels_last || shape.dilation > most_spacing) return 1;
    const auto spacing = static_cast<int>(shape.dilation);
    return fits(tile_of(8, 128, spacing)) ? spacing : 1;
  }

  [[nodiscard]] Tile tile_of(int lines, int threads, int spacing) const {
    Tile tile{.taps = static_cast<int>(shape_.taps), .lines = lines, .spacing = spacing};
    tile.runs = static_cast<int>(std::bit_floor(static_cast<u32>(std::max(threads / lines / spacing, 1))));
    while (tile.threads() % 32 != 0) tile.runs *= 2;
    return tile;
  }

  [[nodiscard]] bool fits(const Tile& tile) const {
    return tile.threads() <= 512 && (!backward_ || tile.team_chunks() <= 4) &&
           shared_bytes_of(tile) <= request_.gpu->shared_bytes_per_block;
  }

  [[nodiscard]] int mask_runs() const { return static_cast<int>(ceil_div(shape_.steps, shape_.dilation * run)); }

  [[nodiscard]] int shared_bytes_of(const Tile& tile) const {
    if (!backward_) return tile.gradient_offset();
    const int activations = problem_.output_gate ? tile.lines * Tile::pitch_of(tile.steps()) : 0;
    return std::max(tile.activation_offset() + activations, tile.threads() * tile.thread_sums() * 4);
  }

  // Read off the code for sm_90.
  [[nodiscard]] int registers_of(const Tile& tile) const {
    return (backward_ ? 96 + run * tile.team_chunks() : 80) + (masked_ ? 16 : 0);
  }

  [[nodiscard]] Grid grid_of(const Tile& tile) const {
    return {.threads = tile.threads(),
            .shared_bytes = shared_bytes_of(tile),
            .resident_threads = std::max(resident_threads(registers_of(tile)), tile.threads())};
  }

  [[nodiscard]] double estimate_us(const Tiling& tiling) const {
    const Tile& tile = tiling.tile;
    const Gpu& gpu = *request_.gpu;
    const CostWeights weights(gpu);
    const double segments = ceil_div(tiling.segments, tiling.parts);
    const double tiles = segments * tiling.segment_tiles;
    const double halo = segments * tile.neighbours();
    const bool activated = problem_.activation != Activation::identity;
    // Runs of one thread, each of which meets the whole filter.
    double filtered = tiles * (backward_ ? 2 : 1);
    if (backward_ && (activated || problem_.output_gate)) {
      filtered += tiles + (tiling.segment_tiles < tiling.row_tiles ? halo : 0);
    }
    const Work work = work_of(problem_);
    const int element_bytes = size_of(problem_.input.dtype);
    const double signals = work.bytes / static_cast<double>(element_count(problem_.input.sizes)) / element_bytes;
    const double moved = (tiles + halo / 2) * signals * run;
    const double chunk = weights["causal_tiled.chunk"] * (masked_ ? 2 : 1) + (spacing_ > 1 ? run : 0);
    const double instructions = weights["causal_tiled.setup"] + filtered * (run * tile.taps + chunk * tile.chunks()) +
                                moved * (weights["causal_tiled.element"] + weights["causal_tiled.access"] / grain_) +
                                (activated ? tiles * run * weights["causal_tiled.activation"] : 0);
    const double run_bytes = element_bytes * (shape_.channels_last ? tile.lines : phases_ > 1 ? 1 : tile.steps());
    const double warps = tile.threads() / 32.0;
    Grid grid = grid_of(tile);
    grid.blocks = static_cast<double>(tiling.parts * ceil_div(shape_.channels, tile.lines));
    grid.bytes = work.bytes * (1 + weights["causal_tiled.run_bytes"] / run_bytes);
    grid.copying.round_trips = 1;
    grid.computing = {.shared_passes = warps * (filtered * run * (2 * tile.chunks() + 2) + 2 * moved),
                      .instructions = warps * instructions,
                      .round_trips = weights["causal_tiled.tile_trips"] * (tiles + halo)};
    grid.busy_warps = warps;
    return chanwise::estimate_us(grid, gpu) +
           (backward_ ? adding_us(tiling.parts, shape_.channels * (shape_.taps + 1), gpu) : 0);
  }

  [[nodiscard]] Kernel kernel_of(const Tile& tile) const {
    Kernel kernel = backward_ ? Kernel{"ops/causal/tiled/backward.cu", "causal_tiled_backward"}
                              : Kernel{"ops/causal/tiled/forward.cu", "causal_tiled_forward"};
    kernel.add({{"TAPS", tile.taps},
                {"LINES", tile.lines},
                {"RUNS", tile.runs},
                {"SPACING", tile.spacing},
                {"ALONG_STEPS", !shape_.channels_last},
                {"GRAIN", grain_},
                {"MASKED", masked_},
                {"STATES", has_states(shape_) && !problem_.cu_seqlens},
                {"BLOCKS", resident_blocks(grid_of(tile), *request_.gpu)}});
    return with_constants(problem_, kernel);
  }

  [[nodiscard]] std::vector<Slot> pointers() const {
    const auto [input_gate, output_gate, residual] = convolution_gates;
    std::vector<Slot> slots{input_slot,          weight_slot, output_slot, bias_slot,
                            initial_states_slot, masks_slot,  input_gate,  output_gate};
    if (backward_) {
      slots.insert(slots.end(),
                   {final_states_slot, grad_input_slot, grad_weight_slot, grad_bias_slot, grad_initial_states_slot,
                    grad_input_gate_slot, grad_output_gate_slot, workspace_slot});
    } else {
      slots.push_back(residual);
    }
    return slots;
  }

  const Causal& problem_;
  const Convolution& shape_;
  const Request& request_;
  bool backward_;
  bool masked_;
  int spacing_;
  int phases_;
  int grain_;
};

}  // namespace
}  // namespace tiled

Verdict plan_tiled(const Causal& problem, const Request& request) {
  using namespace tiled;
  const Convolution shape = shape_of(problem);
  if (const auto refusal = refusal_of(problem, shape)) return *refusal;
  const Planner planner(problem, shape, request);
  const std::size_t reserved = planner.mask_bytes() > 0 ? planner.mask_bytes() + workspace_grain : 0;
  if (reserved > request.workspace_limit) return Refusal{Reason::workspace, "needs a workspace for sequences"};
  const Request rest{.workspace_limit = request.workspace_limit - reserved};
  const i64 parts =
      problem.gradients ? most_parts(sums_of(*problem.gradients), problem.weight.dtype, rest) : largest_count;

  std::vector<Tiling> tilings;
  for (const Tile& tile : planner.tiles()) planner.add_tilings(tile, parts, tilings);
  if (tilings.empty()) return Refusal{Reason::window, "needs the filter's span to fit in shared memory"};
  std::ranges::stable_sort(tilings, {}, &Tiling::estimate_us);
  std::vector<Schedule> schedules;
  for (const Tiling& tiling : tilings) {
    if (schedules.size() == request.schedules) break;
    Schedule schedule = planner.schedule_of(tiling);
    if (schedules.empty() || schedule.label != schedules.back().label) schedules.push_back(std::move(schedule));
  }
  return schedules;
}

}  // namespace chanwise::causal
