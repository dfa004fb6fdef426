// Which problems the streaming kernels take, and the launches that a tiling stands for.
#include <algorithm>
#include <limits>
#include <numeric>
#include <string>

#include "ops/depthwise/algorithms.h"
#include "ops/depthwise/epilogue.h"
#include "ops/shared/partial_sums.h"
#include "ops/shared/streaming/task.h"
#include "ops/shared/streaming/tiling.h"

namespace chanwise::depthwise {
namespace streaming {
namespace {

constexpr i64 largest_extent = 1 << 30;

std::optional<Refusal> refusal_of(const Depthwise& problem) {
  if (problem.input.sizes.size() != 3) return Refusal{Reason::rank, "needs one spatial axis"};
  if (problem.input.dtype == DType::float64 || !is_floating(problem.input.dtype))
    return Refusal{Reason::dtype, "needs float16, bfloat16 or float32"};
  if (element_count(problem.input.sizes) == 0) return Refusal{Reason::size, "needs a non-empty input"};
  const Geometry geometry = geometry_of(problem);
  const Axis& axis = geometry.axes[2];
  if (geometry.multiplier != 1) return Refusal{Reason::multiplier, "needs multiplier 1"};
  if (axis.stride != 1 || axis.dilation != 1 || axis.taps > most_taps || axis.pad >= axis.taps) {
    return Refusal{Reason::window, "needs stride 1, dilation 1, at most 16 taps and less padding than taps"};
  }
  if (std::max({axis.input, axis.output, geometry.channels}) > largest_extent) {
    return Refusal{Reason::size, "needs at most 2^30 channels and steps"};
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

class Planner {
 public:
  explicit Planner(const Task& task)
      : task_(task),
        problem_(task.problem),
        backward_(problem_.pass == Pass::grad_weight),
        geometry_(backward_ ? geometry_of(problem_) : filtering_of(problem_).geometry),
        axis_(geometry_.axes[2]) {}

  [[nodiscard]] i64 mask_bytes() const {
    return task_.masked ? geometry_.images * mask_pitch(axis_.output) * i64{sizeof(TapMask)} : 0;
  }

  [[nodiscard]] Workload workload() const {
    const int element_bytes = size_of(problem_.input.dtype);
    const int run = max_alignment / element_bytes;
    Workload work{.images = geometry_.images,
                  .channels = geometry_.channels,
                  .steps = axis_.output + (backward_ ? axis_.taps - 1 - axis_.pad : 0),
                  .taps = static_cast<int>(axis_.taps),
                  .element_bytes = element_bytes,
                  .backward = backward_,
                  .writes_steps = !backward_ || task_.grad_input,
                  .activated = problem_.epilogue.activation != Activation::identity &&
                               !traits_of(problem_.epilogue.activation).is_clamp,
                  .masked = task_.masked,
                  .rows = true,
                  .aligned = true,
                  .channel_grain = std::gcd(run, static_cast<int>(geometry_.channels)),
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
    admit(problem_.input);
    admit(problem_.output);
    if (task_.grad_input) admit(*task_.grad_input);
    if (problem_.residual) admit(*problem_.residual);
    if (problem_.bias && has_full_bias(problem_)) admit(*problem_.bias);
    return work;
  }

  [[nodiscard]] Launch launch(const Workload& work, const Tiling& tiling, const WorkspaceMap& map) const {
    Launch launch{.kernel = kernel(work, tiling),
                  .blocks = static_cast<u32>(tiling.parts * tiling.groups),
                  .threads = tiling.threads,
                  .pointers = task_.pointers};
    add_epilogue(problem_, launch);
    if (backward_) {
      launch.pointers = task_.pointers;
      const int sums_per_warp = (tiling.channels << tiling.lane_bits) * (work.taps + 1);
      launch.shared_bytes = tiling.threads / 32 * sums_per_warp * int{sizeof(float)};
      const Track grad_input = task_.grad_input ? track_of(*task_.grad_input) : Track{};
      launch.parameters = bytes_of(Backward{stream(tiling, map), grad_input, task_.first_output, map.sums});
    } else {
      const Track full_bias = problem_.bias && has_full_bias(problem_) ? track_of(*problem_.bias) : Track{};
      const Track residual = problem_.residual ? track_of(*problem_.residual) : Track{};
      launch.parameters = bytes_of(Forward{stream(tiling, map), full_bias, residual, geometry_.scales});
    }
    return launch;
  }

 private:
  [[nodiscard]] Kernel kernel(const Workload& work, const Tiling& tiling) const {
    Kernel kernel = tiling.rows ? (backward_ ? Kernel{"ops/shared/streaming/rows_backward.cu", "stream_rows_backward"}
                                             : Kernel{"ops/shared/streaming/rows_forward.cu", "stream_rows_forward"})
                    : backward_ ? Kernel{"ops/shared/streaming/columns_backward.cu", "stream_columns_backward"}
                                : Kernel{"ops/shared/streaming/columns_forward.cu", "stream_columns_forward"};
    kernel.constants = {{"Element", problem_.input.dtype},
                        {"Weight", problem_.weight.dtype},
                        {"TAPS", work.taps},
                        {"PAD", static_cast<int>(axis_.pad)},
                        {"MASKED", work.masked},
                        {"WRITES_STEPS", work.writes_steps},
                        {"DEPTH", tiling.depth},
                        tiling.rows ? Constant{"ALIGNED", work.aligned} : Constant{"CHANNELS", tiling.channels}};
    return kernel;
  }

  [[nodiscard]] Stream stream(const Tiling& tiling, const WorkspaceMap& map) const {
    const bool reversed = problem_.pass == Pass::grad_input;
    const i64 pitch = mask_pitch(axis_.output);
    return {.input = track_of(reversed ? problem_.output : problem_.input),
            .output = track_of(reversed ? problem_.input : problem_.output),
            .masks = {{.image = pitch, .step = 1}, static_cast<int>(axis_.output), 0, geometry_.images * pitch - 1},
            .masks_offset = map.masks_offset,
            .filters = {.channel = geometry_.weight.channel,
                        .tap = geometry_.weight.spatial[2],
                        .first_tap = geometry_.first_tap,
                        .bias = geometry_.bias_stride,
                        .has_bias = problem_.bias && !has_full_bias(problem_)},
            .channels = static_cast<int>(geometry_.channels),
            .groups = Divisor::of(static_cast<int>(tiling.groups)),
            .segments_per_image = Divisor::of(static_cast<int>(tiling.segments_per_image)),
            .segments = static_cast<int>(geometry_.images * tiling.segments_per_image),
            .segments_per_part = static_cast<int>(tiling.segments_per_part),
            .segment_steps = static_cast<int>(tiling.segment_steps),
            .lane_bits = tiling.lane_bits};
  }

  const Task& task_;
  const Depthwise& problem_;
  bool backward_;
  Geometry geometry_;
  const Axis& axis_;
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
  if (const auto refusal = refusal_of(task.problem)) return *refusal;
  const Planner planner(task);
  const DType weight_type = task.problem.weight.dtype;
  Workload work = planner.workload();

  // The masks come after the sums, on a whole vector.
  const std::size_t reserved = task.masked ? planner.mask_bytes() + max_alignment : 0;
  const Refusal no_room{Reason::workspace, "needs a workspace for sequences and states"};
  if (reserved > request.workspace_limit) return no_room;
  if (work.backward) {
    Request rest = request;
    rest.workspace_limit -= reserved;
    work.most_parts = most_parts(task.sums, weight_type, rest) - task.spare_parts;
    if (work.most_parts < 1) return no_room;
  }

  std::vector<Schedule> schedules;
  for (const Tiling& tiling : tilings_for(work, *request.gpu)) {
    if (schedules.size() == request.schedules) break;
    Schedule& schedule = schedules.emplace_back(Schedule{.label = label_of(tiling),
                                                         .estimate_us = tiling.estimate_us,
                                                         .fast = work.rows || work.scattered_tensors == 0});
    WorkspaceMap map{.sums = task.sums};
    if (work.backward) {
      map.sums.parts = static_cast<int>(tiling.parts) + task.spare_parts;
      add_up_parts(map.sums, weight_type, schedule);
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

}  // namespace streaming

Verdict plan_streaming(const Depthwise& problem, const Request& request) {
  streaming::Task task{.problem = problem};
  if (problem.pass == Pass::grad_weight) {
    // The kernel reads no filter and writes no input gradient, so those three pointers go unused.
    task.pointers = {input_slot, weight_slot, output_slot, bias_slot, input_slot, weight_slot, bias_slot};
    task.sums = partial_sums_of(problem, geometry_of(problem));
  } else {
    task.pointers = filtering_of(problem).pointers;
  }
  task.pointers.push_back(workspace_slot);
  return streaming::plan(task, request);
}

}  // namespace chanwise::depthwise
