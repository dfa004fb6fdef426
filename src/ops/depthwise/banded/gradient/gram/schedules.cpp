// Lists the schedules of the Gram product.
#include <limits>
#include <string>
#include <utility>

#include "core/line.h"
#include "ops/depthwise/banded/gradient/gram/planning.h"
#include "ops/shared/partial_sums.h"

namespace chanwise::depthwise::gradient::gram {
namespace {

constexpr int most_side = 2 * span_columns;  // of a plane
constexpr int least_taps = 26;               // Fewer leave most products unused.
constexpr int longest_sum = 1024;            // of products. Tensor cores truncate as they add.
constexpr int most_crews = 2;

Reach reach_of(const Axis& axis) {
  return {static_cast<int>(axis.input), static_cast<int>(axis.output), static_cast<int>(axis.taps),
          static_cast<int>(axis.pad)};
}

bool is_plain(const Axis& axis) {
  return axis.stride == 1 && axis.dilation == 1 && std::max(axis.input, axis.output) <= most_side &&
         axis.taps <= 2 * i64{most_side} && axis.pad >= 0 && reach_of(axis).count() > 0;
}

// Whether its planes are dense, and all its images' vectors lie alike.
bool is_dense(const TiledTensor& tensor, const View& view, bool channels_last) {
  const auto& [columns, rows, channels, images] = tensor.extent;
  const auto& stride = tensor.stride;
  const int vector = block_bytes / tensor.element_bytes();
  if (view.alignment < block_bytes || stride[slice_axis] % vector != 0 ||
      stride[row_axis] != columns * stride[column_axis] || stride[column_axis] < 1 ||
      std::max(rows * stride[row_axis], channels * stride[channel_axis]) > std::numeric_limits<int>::max() / 2)
    return false;
  if (channels_last) return stride[channel_axis] == 1 && stride[column_axis] % vector == 0 && channels % vector == 0;
  return stride[column_axis] == 1 && stride[channel_axis] == i64{rows} * columns &&
         channels * stride[channel_axis] % vector == 0;
}

// Each size is a kernel of its own, and small batches are often of many sizes.
bool suits(const Oriented& problem) {
  const bool channels_last = problem.has_channels_innermost();
  return problem.request.gpu->architecture == 90 && !problem.volumes && problem.orientation != Orientation::folded &&
         !problem.stages.any() && problem.geometry.multiplier == 1 && problem.input.extent[slice_axis] >= pieces &&
         problem.height().taps * problem.width().taps >= least_taps && is_plain(problem.height()) &&
         is_plain(problem.width()) && is_dense(problem.input, problem.problem.input, channels_last) &&
         is_dense(problem.output, problem.problem.output, channels_last);
}

class Planner {
 public:
  Planner(const Oriented& problem, Shortlist& shortlist)
      : problem_(problem),
        shortlist_(shortlist),
        gpu_(*problem.request.gpu),
        sums_(partial_sums_of(problem.problem, problem.unfolded)),
        most_parts_(most_parts(sums_, problem.problem.input.dtype, problem.request)),
        channels_last_(problem.has_channels_innermost()),
        tile_images_(pieces / problem.input.parts) {}

  void offer(const Job& job, int multipliers, int channels) {
    if (channels * job.sets * job.warps() < multipliers || !fits_registers(job, multipliers)) return;
    const Operand input = operand_of(problem_.input, channels, 0);
    const Operand gradient = operand_of(problem_.output, channels, 2 * input.half_pitch);
    const int offset = round_up(totals_offset + channels * job.sets * job.warps() * job.total_bytes(), bank_bytes);
    const int slot_bytes = gradient.offset + 2 * gradient.half_pitch;
    const int slots = std::min((gpu_.shared_bytes_per_block - offset) / slot_bytes, most_slots);
    if (slots < 2) return;
    Design design{
        .job = job,
        .multipliers = multipliers,
        .channels = channels,
        .input = input,
        .gradient = gradient,
        .ring = {.offset = offset, .slot_bytes = slot_bytes, .slots = Divisor::of(slots), .barriers = block_bytes},
        .channel_groups = ceil_div(problem_.input.extent[channel_axis], channels),
        .tiles = ceil_div(problem_.input.extent[slice_axis], tile_images_),
        .longest_run = (problem_.terms() > 1 ? longest_float_sum / 2 : longest_sum) / job.lines().output};
    // A warp with several jobs goes over the same tiles again, while the next arrives.
    if (design.passes() > 1) design.longest_run = std::min(design.longest_run, slots - 1);
    offer_runs(design);
  }

 private:
  [[nodiscard]] bool fits_registers(const Job& job, int multipliers) const {
    const int registers = multiplier_registers(channels_last_, multipliers);
    if (job.paired) return job.held_lines(registers, problem_.terms()) >= 3;
    const int window = std::min(ceil_div(job.rows.output, job.sets), job.distances() + 1);
    return 4 * job.distances() * job.blocks() + (2 + 2 * problem_.input.parts) * window + 32 <= registers;
  }

  [[nodiscard]] Operand operand_of(const TiledTensor& tensor, int channels, int offset) const {
    const int pixels = channels * tensor.extent[row_axis] * tensor.extent[column_axis];
    // A run may start within a vector, and the last block of a pair of rows may end beyond it.
    const bool is_aligned = pixels % block_columns == 0 && (channels > 1 || tensor.extent[column_axis] % 4 == 0);
    const int blocks =
        channels_last_ ? pixels : round_up(pixels + (is_aligned ? 0 : 2 * block_columns), 4 * block_columns);
    return {.image_stride = tensor.stride[slice_axis],
            .pixel_stride = static_cast<int>(tensor.stride[column_axis]),
            .offset = offset,
            .half_pitch = blocks * block_bytes};
  }

  // Shorter runs fill the card better, but leave more parts to add up.
  void offer_runs(const Design& design) {
    const Estimate estimate(problem_, sums_, design);
    int previous = 0;
    for (const int rounds : {0, 1, 2, 3, 4, 6}) {
      const int run =
          ceil_div(design.tiles, std::clamp(rounds * gpu_.multiprocessors / design.channel_groups, 1, most_parts_));
      if (std::exchange(previous, run) == run) continue;
      for (int crews = 1; crews <= most_crews; ++crews)
        shortlist_.offer(estimate.us(crews, run), [&] { return schedule_of(design, crews, run); });
    }
  }

  [[nodiscard]] Kernel kernel_of(const Design& design) const {
    const Job& job = design.job;
    return {.file = job.paired ? "ops/depthwise/banded/gradient/gram/row_pairs.cu"
                               : "ops/depthwise/banded/gradient/gram/rows.cu",
            .entry = job.paired ? "paired_gram_weight_gradient" : "gram_weight_gradient",
            .constants = {{"Element", problem_.problem.input.dtype},
                          {"CHANNELS_LAST", channels_last_},
                          {"CHANNELS", design.channels},
                          {"MULTIPLIERS", design.multipliers},
                          {"PAIRED", job.paired},
                          {"ROW_SETS", job.sets},
                          {"INPUT_ROWS", job.rows.input},
                          {"OUTPUT_ROWS", job.rows.output},
                          {"TAP_ROWS", job.rows.taps},
                          {"ROW_PAD", job.rows.pad},
                          {"INPUT_COLUMNS", job.columns.input},
                          {"OUTPUT_COLUMNS", job.columns.output},
                          {"TAP_COLUMNS", job.columns.taps},
                          {"COLUMN_PAD", job.columns.pad}}};
  }

  [[nodiscard]] Schedule schedule_of(const Design& design, int crews, int run) const {
    const Job& job = design.job;
    const int parts = ceil_div(design.tiles, run);
    Parameters p{.sums = sums_,
                 .input = design.input,
                 .gradient = design.gradient,
                 .ring = design.ring,
                 .line_pitch = (job.paired ? 2 : 1) * job.columns.output * block_bytes,
                 .images = problem_.input.extent[slice_axis],
                 .items = design.channel_groups * parts,
                 .channel_groups = Divisor::of(design.channel_groups),
                 .run = run * tile_images_,
                 .kept_run = even_part(run, design.longest_run),
                 .crews = Divisor::of(crews),
                 .crew_warps = loaders / crews};
    p.sums.parts = parts;
    Schedule schedule{.label = (job.paired ? "gram=pairs" : "gram=rows") + number_word("channels", design.channels) +
                               number_word("sets", job.sets) + number_word("warps", design.multipliers) +
                               number_word("crews", crews) + number_word("run", run)};
    schedule.launches.push_back({.kernel = kernel_of(design),
                                 .blocks = static_cast<u32>(std::min(p.items, gpu_.multiprocessors)),
                                 .threads = 32 * (design.multipliers + loaders),
                                 .shared_bytes = design.ring.offset + design.ring.slots.value * design.ring.slot_bytes,
                                 .parameters = bytes_of(p),
                                 .pointers = {input_slot, output_slot, weight_slot, bias_slot, workspace_slot}});
    add_up_parts(p.sums, problem_.problem.input.dtype, schedule, weight_slot, bias_slot);
    return schedule;
  }

  const Oriented& problem_;
  Shortlist& shortlist_;
  const Gpu& gpu_;
  FilterSums sums_;
  int most_parts_;
  bool channels_last_;
  int tile_images_;
};

}  // namespace

void offer_schedules(const Oriented& problem, Shortlist& shortlist) {
  if (!suits(problem)) return;
  Planner planner(problem, shortlist);
  const Reach rows = reach_of(problem.height()), columns = reach_of(problem.width());
  const bool channels_last = problem.has_channels_innermost();
  if (std::max(columns.input, columns.output) <= span_columns) {
    constexpr int warps = 8;
    for (int sets = 1; sets <= warps; sets *= 2)
      planner.offer({rows, columns, sets, false}, warps,
                    channels_last ? block_columns / problem.input.parts : warps / sets);
  } else if (!channels_last && columns.input > span_columns && rows.input % 2 == 0 && rows.output % 2 == 0) {
    for (const int warpgroups : {2, 3}) {
      for (const int passes : {1, 2, 3}) planner.offer({rows, columns, warpgroups * passes, true}, 4 * warpgroups, 1);
    }
  }
}

}  // namespace chanwise::depthwise::gradient::gram
