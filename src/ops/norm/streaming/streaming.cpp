// The GPU's planner. Each direction is a pass that sums, a small launch that adds up its parts, and a pass that writes.
//
// The first pass walks down from the end of the tensors, which whatever wrote them has left in the L2 cache. The second
// walks up from their start, which the first has left there.
#include <algorithm>
#include <bit>
#include <limits>
#include <numeric>
#include <stdexcept>
#include <string>
#include <vector>

#include "ops/norm/algorithms.h"
#include "ops/norm/streaming/tiling.h"
#include "ops/shared/copy.h"
#include "ops/shared/cost.h"
#include "ops/shared/momentum.h"

namespace chanwise::norm {
namespace {

constexpr int finish_threads = 256;
constexpr Slot unused = workspace_slot;  // for an argument that the kernel does not touch

// What the schedules of a problem differ in. The first style is the best on an H100, on average.
struct Style {
  bool widens;     // whether a long pass that sums gradients has blocks of 512 threads, which halve its parts
  int turns;       // for a block of a long pass that only writes. Short blocks reach 10% more of the memory's rate.
  int mean_turns;  // and of one that also sums the mean
};

constexpr auto styles = std::to_array<Style>({{true, 1, 2}, {true, 2, 4}, {false, 0, 0}});

// Sums over parts of the batch, as (fields, groups, count, channels).
struct Parts {
  Slot slot = workspace_slot;
  i64 count = 0;
};

// What the launch that adds up parts does for one norm.
struct Summary {
  FinishSide side;
  Parts parts;
  std::vector<Slot> tables;
  std::vector<Slot> vectors;  // which are optional
};

class Planner {
 public:
  Planner(const Norm& problem, const Request& request, Style style)
      : problem_(problem), request_(request), style_(style) {
    for (Slot slot = 0; slot < std::ssize(slots_); ++slot) slots_[slot] = slot;
  }

  Schedule plan() && {
    if (shape_.channels == 0) return {.fast = true};
    pack_images();
    if (has_statistics(problem_)) add_statistics();
    if (has_apply(problem_)) add_apply();
    if (has_sums(problem_)) add_sums();
    if (has_grad_input(problem_)) {
      if (problem_.grad_residual) slots_[output_slot] = slots_[grad_residual_slot];
      problem_ = after_sums(problem_);
      add_gradient();
    }
    run_before(schedule_, unpacking_);
    unpacking_.label = schedule_.label;
    unpacking_.fast = true;
    return std::move(unpacking_);
  }

 private:
  View* view(Slot slot) { return roles[slot].field(problem_, false); }
  [[nodiscard]] bool reads_images() const { return !problem_.parts && shape_.values() > 0; }

  bool is_image(Slot slot) {
    return slot != unused && roles[slot].axes.batch && slot != mean_slot && view(slot) != nullptr;
  }
  [[nodiscard]] bool is_written(Slot slot) const {
    return roles[slot].is_written != nullptr && roles[slot].is_written(problem_);
  }
  std::vector<View> images_among(std::span<const Slot> slots) {
    std::vector<View> images;
    for (const Slot slot : slots) {
      if (is_image(slot)) images.push_back(*view(slot));
    }
    return images;
  }

  Slot reserve(i64 count, DType dtype) {
    const Slot slot = workspace_slot_at(schedule_.workspace_bytes);
    schedule_.workspace_bytes += round_up<i64>(count * size_of(dtype), workspace_grain);
    return slot;
  }

  // Images that the kernels cannot take pass through the workspace.
  void pack_images() {
    if (!reads_images()) return;
    std::array<Slot, roles.size()> all{};
    std::iota(all.begin(), all.end(), 0);
    if (matrix_of(shape_, images_among(all), channels_inside_, false, patch_)) return;
    for (const Slot slot : all) {
      View* const image = view(slot);
      if (!is_image(slot) || is_streamable(*image, channels_inside_)) continue;
      const Located given{*image, slot};
      *image = View::dense(dtype_, image->sizes, channels_inside_ ? Layout::channels_last : Layout::channels_first);
      slots_[slot] = reserve(element_count(image->sizes), dtype_);
      if (is_written(slot)) {
        run_before(plan_copy({*image, slots_[slot]}, given, request_), unpacking_);
      } else {
        run_before(plan_copy(given, {*image, slots_[slot]}, request_), schedule_);
      }
    }
  }

  // Appends a launch that walks over those of its `operands` that are images, and `sums` times stores parts.
  std::vector<Parts> add_walk(Kernel kernel, const std::vector<Slot>& operands, int fields, int sums) {
    const bool is_first_pass = fields > 1, is_statistics = kernel.entry == "norm_statistics";
    const bool by_image = !is_statistics && problem_.mean;
    const std::vector<View> images = images_among(operands);
    const std::optional<Matrix> found = matrix_of(shape_, images, channels_inside_, by_image, patch_);
    if (!found) throw std::logic_error("a norm's images have not been packed");
    const Matrix& matrix = *found;
    const bool has_branch = is_image(operands[1]);
    const bool aligned = std::ranges::all_of(operands, [&](Slot slot) {
      return slot == unused || roles[slot].axes.batch || view(slot) == nullptr ||
             view(slot)->alignment == max_alignment;
    });

    // Up to two images take 64 registers, and more take 128. So do the statistics, whose threads have much to add up in
    // the end: it pays to have fewer of them, with more rows in flight.
    const bool is_light = is_forward(problem_) && images.size() <= 2 && !is_statistics;
    const bool is_long = shape_.values() * shape_.channels * size_of(dtype_) >= i64{48} << 20;
    const int threads =
        is_first_pass && !is_statistics && is_long && !by_image && matrix.turn == 0 && style_.widens ? 512 : 256;
    const bool consecutive = aligned && matrix.run == 1 && matrix.fold == 1;
    // A thread that gathers its numbers singly, or has twice as many, needs more rows to pay for them.
    const int turns = style_.turns * (by_image || (!consecutive && matrix.width() > 1) ? 2 : 1) *
                      (has_branch && matrix.turn == 0 ? 4 : 1);
    const int unroll = (is_statistics ? 8 : 4) / (has_branch && (is_statistics || !is_forward(problem_)) ? 2 : 1);
    const auto is_planar = [&](Slot slot) { return is_image(slot) && matrix.is_planar(*view(slot)); };
    const auto is_planar_result = [&](Slot slot) { return is_planar(slot) && is_written(slot); };
    const Footprint footprint{.threads = threads,
                              .resident_blocks = (is_light ? 1024 : 512) / threads,
                              .unroll = matrix.turn > 0                       ? matrix.turn
                                        : matrix.grain * size_of(dtype_) <= 4 ? 2 * unroll
                                                                              : unroll,
                              .images = static_cast<int>(images.size()),
                              .fields = fields,
                              .turns = is_first_pass ? 0
                                       : fields == 0 ? turns
                                                     : style_.mean_turns,
                              .planar_images = static_cast<int>(std::ranges::count_if(operands, is_planar)),
                              .planar_results = static_cast<int>(std::ranges::count_if(operands, is_planar_result))};
    auto [walk, estimate_us] = tiling_of(matrix, footprint, request_);
    walk.descending = is_first_pass;

    Streams streams{.walk = walk,
                    .mean_image = step_of(*view_in(problem_.mean), 0),
                    .mean_channel = step_of(*view_in(problem_.mean), 1),
                    .per_pixel = 1 / static_cast<double>(shape_.pixels)};
    const std::array<Slot, stream_count> streamed{operands[0],
                                                  operands[1],
                                                  residual_slot,
                                                  output_slot,
                                                  is_first_pass ? grad_residual_slot : grad_input_slot,
                                                  branch_slots + grad_input_slot};
    int planar = 0;
    for (int stream = 0; stream < stream_count; ++stream) {
      const Slot slot = streamed[stream];
      if (!is_image(slot) || std::ranges::count(operands, slot) == 0) continue;
      streams.steps[stream] = matrix.steps_of(*view(slot));
      if (is_planar(slot)) planar |= 1 << stream;
    }
    i64 largest = (walk.turns + 1) * walk.parts.value * footprint.unroll * walk.block.depth;
    for (const View& image : images)
      largest = std::max(largest, std::abs(matrix.steps_of(image).row) * size_of(dtype_));
    kernel.add({{"Element", dtype_},
                {"THREADS", threads},
                {"RESIDENT_BLOCKS", footprint.resident_blocks},
                {"GRAIN", matrix.grain},
                {"WIDTH", matrix.width()},
                {"CONSECUTIVE", consecutive},
                {"UNROLL", footprint.unroll},
                {"PLANAR", planar},
                {"BRANCH", has_branch},
                {"WIDE_INDICES", largest > std::numeric_limits<int>::max()}});
    Launch launch{.kernel = std::move(kernel),
                  .blocks = static_cast<u32>(i64{walk.tiles.value} * walk.parts.value * walk.groups),
                  .threads = threads,
                  .shared_bytes = fields * matrix.width() * walk.block.pitch * size_of(sum_type_),
                  .parameters = bytes_of(streams)};
    for (const Slot slot : operands) launch.pointers.push_back(slot == unused ? slot : slots_[slot]);
    std::vector<Parts> parts;
    for (int index = 0; index < sums; ++index) {
      const i64 count = i64{walk.groups} * walk.parts.value * matrix.fold;
      const bool is_used = index == 0 || has_branch;
      parts.push_back({reserve(is_used ? fields * count * shape_.channels : 0, sum_type_), count});
      launch.pointers.push_back(parts.back().slot);
    }
    schedule_.launches.push_back(std::move(launch));
    schedule_.estimate_us += estimate_us;
    schedule_.label += (schedule_.label.empty() ? "" : ",") + std::to_string(walk.block.lanes) + "x" +
                       std::to_string(walk.block.depth) + "x" + std::to_string(footprint.unroll) +
                       (matrix.turn > 0 ? "t" + std::to_string(matrix.grain) : "") + (walk.descending ? "-" : "+") +
                       std::to_string(walk.parts.value);
    return parts;
  }

  // Appends a launch that adds up the parts of one norm or, if their parameters have one type, of both.
  void add_finish(std::string_view entry, Finish finish, std::span<const Summary> summaries) {
    const auto parameter_of = [&](const Summary& summary) {
      const auto found = std::ranges::find_if(summary.vectors, [&](Slot slot) { return view(slot) != nullptr; });
      return found != summary.vectors.end() ? view(*found)->dtype : sum_type_;
    };
    if (summaries.empty()) return;
    const DType parameter = parameter_of(summaries.front());
    if (parameter != parameter_of(summaries.back())) {
      add_finish(entry, finish, summaries.first(1));
      return add_finish(entry, finish, summaries.last(1));
    }
    std::vector<Slot> pointers;
    for (FinishSide* side = finish.sides; const Summary& summary : summaries) {
      *side = summary.side;
      side->parts = summary.parts.count / finish.groups;
      pointers.push_back(summary.parts.slot);
      pointers.insert(pointers.end(), summary.tables.begin(), summary.tables.end());
      pointers.insert(pointers.end(), summary.vectors.begin(), summary.vectors.end());
      for (std::size_t index = 0; index < summary.vectors.size(); ++index) {
        const View* vector = view(summary.vectors[index]);
        side->present[index] = vector != nullptr;
        if (vector != nullptr) side->steps[index] = step_of(*vector, 0);
      }
      ++side;
    }
    if (summaries.size() == 1 && entry != "norm_finish_mean") pointers.resize(2 * pointers.size(), unused);
    if (entry == "norm_finish_statistics") pointers.push_back(momentum_slot);
    const i64 parts = std::max(finish.sides[0].parts, finish.sides[1].parts);
    finish.channels = static_cast<int>(shape_.channels);
    // One batch of loads for each thread, unless that would leave a block a single channel.
    const auto depth = static_cast<int>(
        std::bit_ceil(static_cast<u64>(std::clamp<i64>(ceil_div(parts, finish_batch), 1, finish_threads / 2))));
    finish.block = block_of(finish_threads, finish_threads / depth, depth, 1, 1);
    finish.tiles = Divisor::of(ceil_div(finish.channels, finish.block.lanes));
    schedule_.launches.push_back(
        {.kernel = {.file = "ops/norm/streaming/finish.cu",
                    .entry = entry,
                    .constants = {{"Element", dtype_}, {"Parameter", parameter}, {"THREADS", finish_threads}}},
         .blocks = static_cast<u32>(finish.tiles.value * finish.groups * summaries.size()),
         .threads = finish_threads,
         .shared_bytes = 3 * finish.block.pitch * size_of(sum_type_),
         .parameters = bytes_of(finish),
         .pointers = std::move(pointers)});
    schedule_.estimate_us += launch_us;
  }

  [[nodiscard]] Parts given_parts() const { return {parts_slot, problem_.parts ? problem_.parts->sizes[1] : 0}; }

  // One of those that compute the activation's argument, and the operands that they start with.
  [[nodiscard]] Kernel kernel_of(std::string_view file, std::string_view entry) const {
    return {.file = file,
            .entry = entry,
            .constants = {{"ACTIVATION", static_cast<int>(problem_.activation)},
                          {"RESIDUAL", problem_.residual.has_value()},
                          {"MEAN", problem_.mean.has_value()}}};
  }
  static std::vector<Slot> sources_and(std::initializer_list<Slot> others) {
    std::vector<Slot> slots{
        input_slot, branch_slots + input_slot, moments_slot, branch_slots + moments_slot, residual_slot, output_slot};
    slots.insert(slots.end(), others);
    return slots;
  }

  void add_statistics() {
    std::vector<Slot> inputs;
    for (const auto& [norm, first] : sides_of(problem_)) {
      if (reads_images() && !norm.frozen) inputs.push_back(first + input_slot);
    }
    std::vector<Parts> parts;
    if (!inputs.empty()) {
      inputs.resize(2, unused);
      parts = add_walk({.file = "ops/norm/streaming/statistics.cu", .entry = "norm_statistics"}, inputs, 3, 2);
    }
    std::vector<Summary> summaries;
    for (std::size_t walked = 0; const auto& [norm, first] : sides_of(problem_)) {
      summaries.push_back(
          {.side = {.frozen = norm.frozen, .momentum = norm.momentum, .epsilon = norm.epsilon},
           .parts = reads_images() && !norm.frozen ? parts[walked++] : given_parts(),
           .tables = {first + moments_slot},
           .vectors = {first + weight_slot, first + bias_slot, first + running_mean_slot, first + running_var_slot}});
    }
    add_finish("norm_finish_statistics", {}, summaries);
  }

  void add_apply() {
    const Kernel kernel = kernel_of("ops/norm/streaming/apply.cu", "norm_apply");
    const Parts parts = reads_images() ? add_walk(kernel, sources_and({}), problem_.mean ? 1 : 0, 1)[0] : given_parts();
    if (!problem_.mean || shape_.images == 0) return;
    const Finish finish{.groups = static_cast<int>(shape_.images), .per_value = 1 / static_cast<double>(shape_.pixels)};
    const Summary summary{.side = {.steps = {step_of(*problem_.mean, 0), step_of(*problem_.mean, 1)}},
                          .parts = parts,
                          .tables = {mean_slot}};
    add_finish("norm_finish_mean", finish, {&summary, 1});
  }

  void add_sums() {
    const std::vector<Side> sides = sides_of(problem_);
    std::vector<Parts> parts(2, given_parts());
    if (reads_images() && (problem_.grad_residual || std::ranges::any_of(sides, &Side::needs_sums))) {
      Kernel kernel = kernel_of("ops/norm/streaming/sums.cu", "norm_sums");
      kernel.add({{"GRAD_RESIDUAL", problem_.grad_residual.has_value()}});
      parts = add_walk(kernel, sources_and({mean_slot, grad_residual_slot}), 2, 2);
    }
    std::vector<Summary> summaries;
    for (const Side& side : sides) {
      const auto& [norm, first] = side;
      if (!side.needs_sums()) continue;
      summaries.push_back({.side = {.frozen = norm.frozen},
                           .parts = parts[first == 0 ? 0 : 1],
                           .tables = {first + moments_slot, first + correction_slot},
                           .vectors = {first + grad_weight_slot, first + grad_bias_slot}});
    }
    add_finish("norm_finish_sums", {.per_value = 1 / static_cast<double>(std::max<i64>(shape_.values(), 1))},
               summaries);
  }

  void add_gradient() {
    if (!reads_images()) return;
    Kernel kernel = kernel_of("ops/norm/streaming/gradient.cu", "norm_gradient");
    kernel.add({{"CORRECTED", updates_main(problem_)}, {"BRANCH_CORRECTED", updates_branch(problem_)}});
    add_walk(kernel,
             sources_and({mean_slot, correction_slot, branch_slots + correction_slot, grad_input_slot,
                          branch_slots + grad_input_slot}),
             0, 0);
  }

  Norm problem_;  // with the views of its packed images
  const Request& request_;
  Style style_;
  Shape shape_ = shape_of(problem_);
  DType dtype_ = problem_.main.input.dtype;
  DType sum_type_ = sum_type_of(dtype_);
  bool channels_inside_ = has_channels_inside(problem_.main.input);
  // A pair leaves no registers for the numbers of 8 channels.
  Patch patch_ = problem_.branch ? Patch{4, 8} : Patch{8, 4};
  std::array<Slot, roles.size()> slots_{};  // where each operand is
  Schedule schedule_, unpacking_;
};

}  // namespace

Verdict plan_streaming(const Norm& problem, const Request& request) {
  constexpr i64 most_count = std::numeric_limits<int>::max();
  const Shape shape = shape_of(problem);
  if (shape.channels > most_count / max_alignment || (shape.images > most_count && shape.pixels > 1)) {
    return Refusal{Reason::size, "takes fewer than 2^27 channels and 2^31 images"};
  }
  std::vector<Schedule> schedules;
  for (const Style& style : styles) {
    if (schedules.size() == request.schedules) break;
    Schedule schedule = Planner(problem, request, style).plan();
    if (schedule.workspace_bytes > request.workspace_limit) continue;
    if (std::ranges::count(schedules, schedule.label, &Schedule::label) > 0) continue;
    // The estimate does not tell the styles apart, so their order does.
    if (!schedules.empty()) schedule.estimate_us = std::max(schedule.estimate_us, schedules.back().estimate_us);
    schedules.push_back(std::move(schedule));
  }
  if (schedules.empty()) return Refusal{Reason::workspace, "needs a workspace for its partial sums"};
  return schedules;
}

}  // namespace chanwise::norm
