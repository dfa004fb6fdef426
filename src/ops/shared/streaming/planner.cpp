// Which problems the streaming kernels take, and the launches that a tiling stands for.
#include <algorithm>
#include <limits>
#include <numeric>
#include <string>

#include "core/activation.h"
#include "core/line.h"
#include "core/view.h"
#include "ops/shared/epilogue.h"
#include "ops/shared/partial_sums.h"
#include "ops/shared/streaming/task.h"
#include "ops/shared/streaming/tiling.h"

namespace chanwise::streaming {
namespace {

constexpr i64 largest_extent = 1 << 30;

// From the signal's length on, only the last tap meets it. A single tap has no use for a dilation.
i64 dilation_of(const Task& task) { return task.taps == 1 ? 1 : std::min<i64>(task.dilation, task.input.sizes[2]); }

std::optional<Refusal> refusal_of(const Task& task) {
  if (task.input.dtype == DType::float64 || !is_floating(task.input.dtype)) {
    return Refusal{Reason::dtype, "needs float16, bfloat16 or float32"};
  }
  if (element_count(task.input.sizes) == 0) return Refusal{Reason::size, "needs a non-empty input"};
  if (task.taps > most_taps || task.pad >= task.taps) {
    return Refusal{Reason::window, "needs at most 16 taps and less padding than taps"};
  }
  if (std::max({task.input.sizes[2], task.output.sizes[2], task.input.sizes[1]}) > largest_extent) {
    return Refusal{Reason::size, "needs at most 2^30 channels and steps"};
  }
  if (task.taps * dilation_of(task) > largest_extent / 2) {
    return Refusal{Reason::window, "needs a filter that spans at most 2^29 steps"};
  }
  return std::nullopt;
}

Track track_of(const View& view) {
  const Extent extent = extent_of(view);
  return {{step_of(view, 0), step_of(view, 1), step_of(view, 2)},
          static_cast<int>(view.sizes[2]),
          extent.lowest,
          extent.highest};
}

Track track_of(const std::optional<View>& view) { return view ? track_of(*view) : Track{}; }

class Planner {
 public:
  explicit Planner(const Task& task)
      : task_(task),
        backward_(task.sums.has_value()),
        images_(task.input.sizes[0]),
        channels_(task.input.sizes[1]),
        outputs_(task.output.sizes[2]) {}

  [[nodiscard]] i64 mask_bytes() const {
    return task_.masked ? images_ * mask_pitch(outputs_) * i64{sizeof(TapMask)} : 0;
  }

  [[nodiscard]] Workload workload() const {
    const int element_bytes = size_of(task_.input.dtype);
    const int run = max_alignment / element_bytes;
    Workload work{.images = images_,
                  .channels = channels_,
                  .steps = outputs_ + (backward_ ? task_.taps - 1 - task_.pad : 0),
                  .taps = static_cast<int>(task_.taps),
                  .dilation = static_cast<int>(dilation_of(task_)),
                  .element_bytes = element_bytes,
                  .backward = backward_,
                  .writes_steps = !backward_ || task_.grad_input,
                  .activated = task_.epilogue.activation != Activation::identity &&
                               !traits_of(task_.epilogue.activation).is_clamp,
                  .masked = task_.masked,
                  .gates = int{task_.input_gate.has_value()} + int{task_.output_gate.has_value()},
                  .rows = true,
                  .aligned = true,
                  .channel_grain = std::gcd(run, static_cast<int>(channels_)),
                  .most_parts = std::numeric_limits<int>::max()};
    const auto admit = [&](const View& view) {
      const Track track = track_of(view);
      const i64 grain = std::gcd(view.alignment / element_bytes, track.image);
      ++work.tensors;
      work.rows = work.rows && (track.step == 1 || track.steps == 1);
      work.aligned = work.aligned && std::gcd(grain, std::gcd(track.channel, track.steps)) == run;
      work.channel_grain =
          track.channel == 1 ? static_cast<int>(std::gcd(work.channel_grain, std::gcd(grain, track.step))) : 1;
      work.scattered_tensors += track.channel != 0 && track.channel != 1 ? 1 : 0;
    };
    admit(task_.input);
    admit(task_.output);
    for (const auto* view : {&task_.grad_input, &task_.residual, &task_.full_bias, &task_.input_gate,
                             &task_.output_gate, &task_.grad_input_gate, &task_.grad_output_gate}) {
      if (*view) admit(**view);
    }
    work.aligned = work.aligned && (work.dilation <= run || work.dilation % run == 0);
    return work;
  }

  [[nodiscard]] Launch launch(const Workload& work, const Tiling& tiling, const WorkspaceMap& map) const {
    Launch launch{.kernel = kernel(work, tiling),
                  .blocks = static_cast<u32>(tiling.parts * tiling.groups),
                  .threads = tiling.threads};
    const Slots& slots = task_.slots;
    launch.pointers = {slots.input, slots.weight, slots.output, slots.bias};
    if (backward_) {
      launch.pointers.insert(launch.pointers.end(),
                             {slots.grad_input, slots.grad_weight, slots.grad_bias, workspace_slot, slots.input_gate,
                              slots.output_gate, slots.grad_input_gate, slots.grad_output_gate});
      const int sums_per_warp = (tiling.channels << tiling.lane_bits) * (work.taps + 1);
      launch.shared_bytes = tiling.threads / 32 * sums_per_warp * int{sizeof(float)};
      const int first_output = task_.skips_head ? (work.taps - 1) * (tiling.rows ? work.dilation : 1) : 0;
      launch.parameters = bytes_of(Backward{stream(tiling, map), track_of(task_.grad_input), first_output, map.sums,
                                            track_of(task_.grad_input_gate), track_of(task_.grad_output_gate)});
    } else {
      launch.pointers.insert(launch.pointers.end(),
                             {workspace_slot, slots.residual, slots.input_gate, slots.output_gate});
      const Epilogue& epilogue = task_.epilogue;
      launch.parameters = bytes_of(Forward{stream(tiling, map),
                                           track_of(task_.full_bias),
                                           track_of(task_.residual),
                                           {epilogue.alpha, epilogue.beta, epilogue.gamma}});
    }
    return launch;
  }

 private:
  [[nodiscard]] Kernel kernel(const Workload& work, const Tiling& tiling) const {
    Kernel kernel = tiling.rows ? (backward_ ? Kernel{"ops/shared/streaming/rows_backward.cu", "stream_rows_backward"}
                                             : Kernel{"ops/shared/streaming/rows_forward.cu", "stream_rows_forward"})
                    : backward_ ? Kernel{"ops/shared/streaming/columns_backward.cu", "stream_columns_backward"}
                                : Kernel{"ops/shared/streaming/columns_forward.cu", "stream_columns_forward"};
    const int run = max_alignment / work.element_bytes;
    kernel.constants = {{"Element", task_.input.dtype},
                        {"Weight", task_.weight_dtype},
                        {"TAPS", work.taps},
                        {"PAD", static_cast<int>(task_.pad)},
                        {"DILATED", work.dilation > (tiling.rows ? run : 1)},
                        {"SPACING", tiling.rows ? std::min(work.dilation, run) : 1},
                        {"INPUT_GATE", task_.input_gate.has_value()},
                        {"OUTPUT_GATE", task_.output_gate.has_value()},
                        {"LATE_RESIDUAL", task_.late_residual},
                        {"ADDS_INPUT", task_.adds_input},
                        {"MASKED", work.masked},
                        {"WRITES_STEPS", work.writes_steps},
                        {"DEPTH", tiling.depth},
                        {"LENDERS", tiling.lenders},
                        tiling.rows ? Constant{"ALIGNED", work.aligned} : Constant{"CHANNELS", tiling.channels}};
    add_epilogue(task_.epilogue,
                 {.full_bias = task_.full_bias.has_value(), .residual = task_.residual && !task_.late_residual},
                 kernel);
    return kernel;
  }

  [[nodiscard]] Stream stream(const Tiling& tiling, const WorkspaceMap& map) const {
    const auto dilation = static_cast<int>(dilation_of(task_));
    const i64 pitch = mask_pitch(outputs_);
    return {.input = track_of(task_.input),
            .output = track_of(task_.output),
            .masks = {{.image = pitch, .step = 1}, static_cast<int>(outputs_), 0, images_ * pitch - 1},
            .masks_offset = map.masks_offset,
            .filters = task_.filters,
            .channels = static_cast<int>(channels_),
            .groups = Divisor::of(static_cast<int>(tiling.groups)),
            .segments_per_image = Divisor::of(static_cast<int>(tiling.segments_per_image)),
            .segments = static_cast<int>(images_ * (tiling.rows ? 1 : dilation) * tiling.segments_per_image),
            .segments_per_part = static_cast<int>(tiling.segments_per_part),
            .segment_steps = static_cast<int>(tiling.segment_steps),
            .lane_bits = tiling.lane_bits,
            .input_gate = track_of(task_.input_gate),
            .output_gate = track_of(task_.output_gate),
            .dilation = Divisor::of(dilation)};
  }

  const Task& task_;
  bool backward_;
  i64 images_;
  i64 channels_;
  i64 outputs_;
};

std::string label_of(const Tiling& tiling) {
  return (tiling.rows ? "rows"
                      : "columns" + number_word("channels", tiling.channels) +
                            number_word("lanes", 1 << tiling.lane_bits) + number_word("steps", tiling.segment_steps)) +
         number_word("depth", tiling.depth) + number_word("threads", tiling.threads) +
         number_word("parts", tiling.parts);
}

}  // namespace

Verdict plan(const Task& task, const Request& request,
             const std::function<void(Schedule&, const WorkspaceMap&)>& amend) {
  if (const auto refusal = refusal_of(task)) return *refusal;
  const Planner planner(task);
  const DType weight_type = task.weight_dtype;
  Workload work = planner.workload();

  // The masks come after the sums, on a whole vector.
  const std::size_t reserved = task.masked ? planner.mask_bytes() + max_alignment : 0;
  const Refusal no_room{Reason::workspace, "needs a workspace for sequences and states"};
  if (reserved > request.workspace_limit) return no_room;
  if (task.sums) {
    Request rest = request;
    rest.workspace_limit -= reserved;
    work.most_parts = most_parts(*task.sums, weight_type, rest) - task.spare_parts;
    if (work.most_parts < 1) return no_room;
  }

  std::vector<Schedule> schedules;
  for (const Tiling& tiling : (request.batch_invariant ? invariant_tilings_for : tilings_for)(work, *request.gpu)) {
    if (schedules.size() == request.schedules) break;
    Schedule& schedule = schedules.emplace_back(
        Schedule{.label = label_of(tiling),
                 .estimate_us = tiling.estimate_us,
                 .fast = (work.rows && (tiling.rows || work.dilation == 1)) || work.scattered_tensors == 0});
    WorkspaceMap map{.sums = task.sums.value_or(FilterSums{})};
    if (work.backward) {
      map.sums.parts = static_cast<int>(tiling.parts) + task.spare_parts;
      add_up_parts(map.sums, weight_type, schedule, task.slots.grad_weight, task.slots.grad_bias);
    }
    if (task.masked) {
      map.masks_offset = round_up<i64>(static_cast<i64>(schedule.workspace_bytes), max_alignment);
      schedule.workspace_bytes = map.masks_offset + planner.mask_bytes();
    }
    schedule.launches.insert(schedule.launches.begin(), planner.launch(work, tiling, map));
    if (amend) amend(schedule, map);
  }
  if (schedules.empty()) return Refusal{Reason::size, "needs at most 2^30 blocks and 2^29 segments"};
  return schedules;
}

}  // namespace chanwise::streaming
