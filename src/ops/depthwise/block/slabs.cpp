// On the CPU, a block's steps are bound by memory. Its channels are independent, so a slab of a few goes through all
// steps while it is in the cache, and what passes between them needs only a slab's memory.
#include <algorithm>
#include <bit>
#include <cstring>
#include <memory>
#include <numeric>
#include <utility>
#include <vector>

#include "device/arithmetic.h"
#include "ops/depthwise/block/problem.h"
#include "runtime/cpu/threads.h"

namespace chanwise::block {
namespace {

constexpr i64 slab_bytes = 256 << 10;  // of one image operand, of which a step has up to four
constexpr i64 lanes = 16;              // of the convolution's widest vectors
constexpr i64 moment_rows = 4;

bool is_moments(Slot slot) { return slot == before.moments || slot == after.moments; }
std::size_t channel_axis(Slot slot) { return roles[slot].axes.batch ? 1 : 0; }

bool has_planes(const View& image) {
  return element_count(sizes_from(image.sizes, 2)) > 1 && layout_like(image) == Layout::channels_first;
}

// The convolution fills its vectors with channels, and then with images.
i64 slab_channels(const View& input) {
  const i64 fitting =
      std::max<i64>(slab_bytes / (element_count(input.sizes) / input.sizes[1] * size_of(input.dtype)), 1);
  if (fitting >= lanes) return fitting / lanes * lanes;
  const i64 least = lanes / std::gcd(lanes, input.sizes[0]);
  return std::max(static_cast<i64>(std::bit_floor(static_cast<std::size_t>(fitting))), least);
}

// A slab of `count` channels that starts at any multiple of `pitch`.
Block slab_of(Block problem, i64 count, i64 pitch) {
  for (Slot slot = 0; slot < std::ssize(roles); ++slot) {
    View* const view = roles[slot].field(problem, false);
    if (view == nullptr) continue;
    if (is_moments(slot)) {
      *view = View::dense(view->dtype, {moment_rows, count});
      continue;
    }
    const i64 step = step_of(*view, channel_axis(slot)) * pitch * size_of(view->dtype);
    view->alignment = static_cast<int>(std::gcd<i64>(view->alignment, step));
    view->sizes[channel_axis(slot)] = count;
  }
  return problem;
}

// Runs `schedule` on `count` channels from `first`. A slab's moments must be contiguous, so they are copies.
void run_slab(const Block& problem, const Schedule& schedule, Operands operands, i64 first, i64 count) {
  const i64 all = problem.convolution.input.sizes[1];
  const Operands whole = operands;
  std::vector<double> copies(2 * moment_rows * count);
  for (Slot slot = 0; slot < std::ssize(roles); ++slot) {
    const View* const view = roles[slot].field(const_cast<Block&>(problem), false);
    if (view == nullptr) continue;
    const i64 offset = first * step_of(*view, channel_axis(slot)) * size_of(view->dtype);
    operands[slot] = is_moments(slot) ? static_cast<void*>(&copies[slot == after.moments ? moment_rows * count : 0])
                                      : static_cast<std::byte*>(whole[slot]) + offset;
  }
  const auto copy_moments = [&] {
    for (const Side& side : {before, after}) {
      const auto& norm = problem.*side.norm;
      for (i64 row = 0; norm && row < moment_rows; ++row) {
        const i64 size = size_of(norm->moments.dtype);
        std::byte* const own = static_cast<std::byte*>(operands[side.moments]) + row * count * size;
        std::byte* const given = static_cast<std::byte*>(whole[side.moments]) + (row * all + first) * size;
        std::memcpy(is_forward(problem) ? given : own, is_forward(problem) ? own : given, count * size);
      }
    }
  };
  if (is_backward(problem)) copy_moments();
  schedule.on_host(operands);
  if (is_forward(problem)) copy_moments();
}

}  // namespace

Verdict plan_in_slabs(const Block& problem, const Request& request) {
  const View &input = problem.convolution.input, &output = problem.convolution.output;
  const i64 all = input.sizes[1];
  const bool can_cut = output.sizes[1] == all && element_count(input.sizes) > 0 && !request.batch_invariant &&
                       has_planes(input) && has_planes(output);
  if (!can_cut || 2 * slab_channels(input) > all) return plan_separate(problem, request);

  const i64 pitch = slab_channels(input), slabs = ceil_div(all, pitch), rest = all - (slabs - 1) * pitch;
  std::vector<Schedule> parts;  // of a whole slab, and perhaps of the last
  for (const i64 count : {pitch, rest}) {
    Verdict verdict = plan_separate(slab_of(problem, count, pitch), request);
    if (std::holds_alternative<Refusal>(verdict)) return verdict;
    parts.push_back(std::move(std::get<std::vector<Schedule>>(verdict).front()));
    if (rest == pitch) break;
  }
  Schedule schedule{
      .label = "slabs " + parts.front().label,
      .estimate_us = static_cast<double>(slabs - 1) * parts.front().estimate_us + parts.back().estimate_us,
      .fast = true};
  schedule.on_host =
      [=, parts = std::make_shared<const std::vector<Schedule>>(std::move(parts))](const Operands& operands) {
        cpu::share_out_jobs(slabs, [&](i64 slab) {
          const bool is_last = slab + 1 == slabs;
          run_slab(problem, is_last ? parts->back() : parts->front(), operands, slab * pitch, is_last ? rest : pitch);
        });
      };
  return std::vector{std::move(schedule)};
}

}  // namespace chanwise::block
