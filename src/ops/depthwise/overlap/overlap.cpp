// Which of a block's convolutions the overlap-save kernels take, and their launches.
#include <algorithm>
#include <numeric>
#include <string>
#include <utility>

#include "core/activation.h"
#include "ops/depthwise/overlap/overlap_parameters.h"
#include "ops/depthwise/stages.h"
#include "ops/shared/cost.h"
#include "ops/shared/partial_sums.h"

namespace chanwise::depthwise {
namespace overlap {
namespace {

constexpr int most_taps = 33;
// No halo is longer, so a segment starts within one pitch of the first signal, and a run meets at most two.
constexpr int fewest_steps = 32;
constexpr i64 largest_count = 1 << 30;
// A lane adds its terms one after another, so their number bounds the rounding error of a sum.
constexpr int most_segments = 128;
// With more, a warp saves no more of its setup, and the card drains for longer.
constexpr int usual_segments = 16;

bool takes(const Depthwise& problem, const Stages& stages, const Request& request) {
  const bool is_backward = problem.pass == Pass::backward;
  if (problem.input.sizes.size() != 3 || problem.input.dtype == DType::float64 || request.batch_invariant) return false;
  if (stages.prologue || stages.gate || stages.mean_gradient || (is_backward && stages.sums)) return false;
  if ((problem.pass != Pass::forward && !is_backward) || element_count(problem.output.sizes) == 0) return false;
  const Axis axis = geometry_of(problem).axes[2];
  const auto is_row = [](const View& view) {
    return view.strides[2] == 1 && view.sizes[2] >= fewest_steps && step_of(view, 0) >= 0 &&
           view.sizes[0] * step_of(view, 0) <= largest_count &&
           (view.sizes[0] + 2) * (view.sizes[2] + 2 * most_taps) <= largest_count;
  };
  return axis.stride == 1 && axis.dilation == 1 && axis.taps <= most_taps && axis.pad < axis.taps &&
         axis.output <= axis.input + axis.pad && is_row(problem.input) && is_row(problem.output);
}

Signals signals_of(const View& view) {
  return {.steps = static_cast<int>(view.sizes[2]),
          .image_stride = static_cast<int>(step_of(view, 0)),
          .channel_stride = view.strides[1]};
}

class Planner {
 public:
  Planner(const Depthwise& problem, const Stages& stages, const Request& request)
      : problem_(problem),
        stages_(stages),
        request_(request),
        is_backward_(problem.pass == Pass::backward),
        geometry_(geometry_of(problem)),
        taps_(static_cast<int>(geometry_.axes[2].taps)),
        pad_(static_cast<int>(geometry_.axes[2].pad)),
        channels_(static_cast<int>(problem.output.sizes[1])),
        grain_(grain_in(problem, stages)),
        run_(is_backward_ ? 8 : 16) {}

  [[nodiscard]] std::vector<StagedSchedule> schedules() const {
    const i64 steps = std::max(problem_.input.sizes[2], problem_.output.sizes[2]);
    const auto pitch = static_cast<int>(round_up(steps + halo_of(taps_, pad_, 1), grain_));
    const auto images = static_cast<int>(geometry_.images);
    Parameters p{.input = signals_of(problem_.input),
                 .output = signals_of(problem_.output),
                 .images = images,
                 .pitch = Divisor::of(pitch),
                 .channels = Divisor::of(channels_),
                 .segments = ceil_div(images * pitch, 32 * run_ - 2 * halo_of(taps_, pad_, run_)),
                 .has_bias = problem_.bias.has_value(),
                 .sums = static_cast<const FilterSums&>(partial_sums_of(problem_, geometry_))};
    const int room = is_backward_   ? most_parts(p.sums, problem_.input.dtype, request_)
                     : stages_.sums ? static_cast<int>(workspace_allowance / 12 / channels_)
                                    : p.segments;
    std::vector<StagedSchedule> schedules;
    for (int most = 1; most <= (schedules.empty() ? most_segments : usual_segments); most *= 2) {
      const int previous = std::exchange(p.part_segments, even_part(p.segments, most));
      p.sums.parts = ceil_div(p.segments, p.part_segments);
      if (p.part_segments == previous || p.sums.parts > room || i64{p.sums.parts} * channels_ > largest_count) continue;
      p.stages = stage_parameters_of(problem_, stages_, p.sums.parts);
      schedules.push_back({schedule_of(p), stages_.sums ? p.sums.parts : 0});
    }
    return schedules;
  }

 private:
  // The other half of a gate's input lies whole channels away, also where there is only one.
  static int grain_in(const Depthwise& problem, const Stages& stages) {
    const i64 grain = std::gcd(grain_of(problem.input, 2), grain_of(problem.output, 2));
    return static_cast<int>(stages.gate_before ? std::gcd(grain, problem.input.strides[1]) : grain);
  }

  [[nodiscard]] int input_tensors() const { return stages_.gate_before ? 2 : 1; }
  [[nodiscard]] int output_tensors() const { return stages_.norm_gradient ? 2 : 1; }

  [[nodiscard]] int registers() const {
    const int words = run_ / grain_ * ceil_div(grain_ * size_of(problem_.input.dtype), 4);
    if (!is_backward_) return taps_ + 2 * run_ + input_tensors() * words + 36;
    return 2 * (taps_ + run_) + (2 * input_tensors() + output_tensors() + 1) * words + 60;
  }

  [[nodiscard]] Schedule schedule_of(const Parameters& p) const {
    Schedule schedule{.label = "overlap" + number_word("run", run_) + number_word("grain", grain_) +
                               number_word("parts", p.sums.parts),
                      .fast = true};
    Launch& launch = schedule.launches.emplace_back(Launch{
        .kernel = {.file = is_backward_ ? "ops/depthwise/overlap/backward.cu" : "ops/depthwise/overlap/forward.cu",
                   .entry = is_backward_ ? "overlap_backward" : "overlap_forward",
                   .constants = {{"Element", problem_.input.dtype},
                                 {"TAPS", taps_},
                                 {"PAD", pad_},
                                 {"RUN", run_},
                                 {"GRAIN", grain_}}},
        .blocks = static_cast<u32>(p.sums.parts * channels_),
        .threads = threads,
        .shared_bytes = (is_backward_ ? 3 : 2) * buffer_bytes(run_),
        .parameters = bytes_of(p),
        .pointers = {input_slot, weight_slot, output_slot, bias_slot, moments_after_slot, parts_slot}});
    add_stages(problem_, stages_, launch.kernel);
    schedule.estimate_us = estimate_of(p, launch);
    if (!is_backward_) return schedule;
    launch.kernel.add({{"RESIDENT_BLOCKS", std::clamp(resident_threads(registers()) / threads, 8, 16)}});
    launch.pointers = {input_slot, weight_slot,    output_slot,       input_gradient_slot, weight_gradient_slot,
                       bias_slot,  workspace_slot, saved_output_slot, moments_after_slot,  correction_slot};
    add_up_parts(p.sums, problem_.input.dtype, schedule, weight_gradient_slot, bias_slot);
    schedule.estimate_us += adding_us(p.sums.parts, p.sums.filters * p.sums.results, *request_.gpu);
    return schedule;
  }

  [[nodiscard]] double estimate_of(const Parameters& p, const Launch& launch) const {
    const CostWeights weights(*request_.gpu);
    const int passes = is_backward_ ? 2 : 1;
    const int stages = passes * int{stages_.gate_before.has_value()} + int{stages_.sums || stages_.normalizes} +
                       2 * int{stages_.norm_gradient};
    const double step = passes * taps_ + weights["overlap.stage"] * stages +
                        passes * (weights["overlap.step"] + weights["overlap.access"] / grain_);
    const double elements = static_cast<double>(p.images) * channels_ *
                            (passes * input_tensors() * p.input.steps + output_tensors() * p.output.steps);
    return estimate_us({.blocks = static_cast<double>(launch.blocks),
                        .threads = threads,
                        .shared_bytes = launch.shared_bytes,
                        .resident_threads = resident_threads(std::min(registers(), 255)),
                        .bytes = weights["overlap.traffic"] * elements * size_of(problem_.input.dtype),
                        .copying = {.instructions = weights["overlap.setup"], .round_trips = 1},
                        .computing = {.instructions = step * run_ * p.part_segments},
                        .busy_warps = 1},
                       *request_.gpu);
  }

  const Depthwise& problem_;
  const Stages& stages_;
  const Request& request_;
  bool is_backward_;
  Geometry geometry_;
  int taps_;
  int pad_;
  int channels_;
  int grain_;
  int run_;  // A longer one wastes less on the halo, but backward it leaves registers for too few warps.
};

}  // namespace
}  // namespace overlap

std::vector<StagedSchedule> plan_overlap_stages(const Depthwise& problem, const Stages& stages,
                                                const Request& request) {
  if (!overlap::takes(problem, stages, request)) return {};
  std::vector<StagedSchedule> schedules = overlap::Planner(problem, stages, request).schedules();
  std::ranges::stable_sort(schedules, {}, [](const StagedSchedule& staged) { return staged.schedule.estimate_us; });
  schedules.resize(std::min(schedules.size(), request.schedules));
  return schedules;
}

}  // namespace chanwise::depthwise
