// The planner of streaming.cu.
#include <algorithm>

#include "core/line.h"
#include "core/view.h"
#include "ops/correlation/algorithms.h"
#include "ops/correlation/streaming_parameters.h"
#include "ops/shared/cost.h"

namespace chanwise::correlation {
namespace streaming {
namespace {

constexpr i64 largest_extent = 1 << 28;
constexpr i64 most_terms = 256;  // of a sum, as they are added one by one

i64 parts_of(const Correlation& problem, const Geometry& geometry, int section, int channels) {
  return is_backward(problem) ? ceil_div(geometry.channels, channels) : ceil_div(geometry.axes[1].patch, section);
}

i64 blocks_of_image(const Geometry& geometry) {
  return ceil_div(geometry.axes[0].window.input * (geometry.axes[1].window.input / run), threads);
}

std::optional<Refusal> refusal_of(const Correlation& problem, const Geometry& geometry) {
  if (element_count(problem.first.sizes) == 0) return Refusal{Reason::size, "needs a non-empty input"};
  if (size_of(problem.first.dtype) > 4) return Refusal{Reason::dtype, "needs float16, bfloat16 or float32"};
  const auto& [down, across] = geometry.axes;
  const auto is_plain = [](const Axis& axis) { return axis.taps == 1 && axis.stride == 1 && axis.pad == 0; };
  if (problem.comparison.measure != Measure::product || down.patch > 1 || across.patch_dilation > 1 ||
      !is_plain(down.window) || !is_plain(across.window)) {
    return Refusal{Reason::window, "needs products of single pixels with their neighbours in a row"};
  }
  for (const Operand& operand : operands_of(problem)) {
    if (operand.view != &absent_view() && grain_of(*operand.view, operand.view->sizes.size() - 1) % run != 0)
      return Refusal{Reason::form, "needs contiguous, aligned rows of a multiple of 4 columns"};
  }
  if (std::max(geometry.channels, across.patch) > most_terms)
    return Refusal{Reason::size, "needs at most 256 channels in a group, and 256 displacements"};
  const double blocks = static_cast<double>(geometry.images) * static_cast<double>(blocks_of_image(geometry)) *
                        static_cast<double>(parts_of(problem, geometry, run, 1));
  if (down.window.input * across.window.input > largest_extent || blocks > largest_extent)
    return Refusal{Reason::size, "needs a smaller input"};
  return std::nullopt;
}

int registers_of(const Correlation& problem, int section, int channels) {
  if (is_backward(problem)) return run * (section + channels) + 56;
  const int words = size_of(problem.first.dtype);  // of a run
  return channels * (section / run + 2) * words + run * section + 32;
}

Schedule schedule_of(const Correlation& problem, const Sides& sides, int section, int channels, const Gpu& gpu) {
  const Geometry& geometry = sides.geometry;
  const bool backward = is_backward(problem);
  const i64 entries = geometry.axes[1].patch;
  const auto lead = [&](const Side& side) { return static_cast<int>(side.first_shift[1] & (run - 1)); };
  const Parameters parameters{.sides = sides,
                              .reciprocal = static_cast<float>(1 / geometry.divisor),
                              .parts = Divisor::of(static_cast<int>(parts_of(problem, geometry, section, channels))),
                              .blocks = Divisor::of(static_cast<int>(blocks_of_image(geometry))),
                              .runs = Divisor::of(static_cast<int>(geometry.axes[1].window.input / run))};
  const int resident = resident_threads(registers_of(problem, section, channels)) / threads;
  const i64 blocks = sides.count * geometry.images * parameters.blocks.value * parameters.parts.value;
  const Launch launch{.kernel = {.file = "ops/correlation/streaming.cu",
                                 .entry = "streaming_correlation",
                                 .constants = {{"Element", problem.first.dtype},
                                               {"DIFFERENCE", false},
                                               {"BACKWARD", backward},
                                               {"MEAN", geometry.divisor != 1},
                                               {"SECTION", section},
                                               {"CHANNELS", channels},
                                               {"RESIDENT_BLOCKS", resident},
                                               {"RAGGED", entries % section != 0},
                                               {"FIRST_LEAD", lead(sides.at[0])},
                                               {"SECOND_LEAD", lead(sides.at[sides.count - 1])}}},
                      .blocks = static_cast<u32>(blocks),
                      .threads = threads,
                      .parameters = bytes_of(parameters),
                      .pointers = {first_slot, second_slot, output_slot, first_gradient_slot, second_gradient_slot}};

  // For each channel and section, a thread loads a segment, widens it and multiplies.
  const auto segments = static_cast<double>(backward ? channels * ceil_div(entries, section) : geometry.channels);
  const auto volume_runs = static_cast<double>(backward ? 3 * round_up(entries, section) / 2 : section);
  const double runs = segments * (static_cast<double>(section) / run + 2) + volume_runs;
  const int bytes = size_of(problem.first.dtype);
  constexpr double warps = threads / 32.0;
  const Grid grid{.blocks = static_cast<double>(blocks),
                  .threads = threads,
                  .resident_threads = resident * threads,
                  .bytes = work_of(problem).bytes,
                  .computing = {.shared_passes = warps * runs * bytes,
                                .instructions = warps * (segments * section * run + runs * (bytes == 2 ? 7 : 3)),
                                .round_trips = segments / channels},
                  .busy_warps = warps};
  return {.label = "section=" + std::to_string(section) + number_word("channels", channels),
          .launches = {launch},
          .estimate_us = estimate_us(grid, gpu),
          .fast = true};
}

}  // namespace
}  // namespace streaming

Verdict plan_streaming(const Correlation& problem, const Request& request) {
  const Sides sides = sides_of(problem);
  if (auto refusal = streaming::refusal_of(problem, sides.geometry)) return *refusal;
  std::vector<Schedule> schedules;
  for (const int section : {4, 8, 12, 16}) {
    // Longer ones save few loads there, and leave too few warps to hide them.
    if (is_backward(problem) && section > 8) break;
    for (int channels = 1; channels <= 12; ++channels) {
      if (sides.geometry.channels % channels == 0 && streaming::registers_of(problem, section, channels) <= 224)
        schedules.push_back(streaming::schedule_of(problem, sides, section, channels, *request.gpu));
    }
  }
  std::ranges::stable_sort(schedules, {}, &Schedule::estimate_us);
  schedules.resize(std::min(schedules.size(), request.schedules));
  return schedules;
}

}  // namespace chanwise::correlation
