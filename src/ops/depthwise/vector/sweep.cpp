#include "ops/depthwise/vector/sweep.h"

#include <algorithm>
#include <numeric>

#include "device/arithmetic.h"

namespace chanwise::depthwise::vector {
namespace {

// One phase of the taps, as one phase of the results sees it: in their steps, tap k of result o meets element
// `shift` + o + k of the `length` in one phase of the signal.
struct Strand {
  i64 first_tap;
  i64 taps;
  i64 first_signal;
  i64 length;
  i64 shift;
};

std::vector<Strand> strands_of(const Axis& axis, const Sweep& steps, i64 first_result) {
  std::vector<Strand> strands;
  for (i64 tap = 0; tap < std::min(steps.tap_step, axis.taps); ++tap) {
    const i64 position = first_result * axis.stride + tap * axis.dilation - axis.pad;
    if (position % axis.spread != 0) continue;
    const i64 shift = floor_div(position / axis.spread, steps.signal_step);
    const i64 first = position / axis.spread - shift * steps.signal_step;
    if (first >= axis.input) continue;
    strands.push_back({.first_tap = tap,
                       .taps = ceil_div(axis.taps - tap, steps.tap_step),
                       .first_signal = first,
                       .length = ceil_div(axis.input - first, steps.signal_step),
                       .shift = shift});
  }
  return strands;
}

}  // namespace

Phases Phases::of(const Axis& axis) {
  const i64 period = std::lcm(axis.stride * axis.spread, axis.dilation);  // One of the two factors is 1.
  return {.results = period / axis.stride, .taps = period / axis.dilation, .signal = period / axis.spread};
}

SweepPlan SweepPlan::meetings(const Axis& axis) {
  const i64 common = std::gcd(axis.spread, axis.dilation);
  SweepPlan plan;
  plan.steps_ = {.count = axis.output, .tap_step = axis.spread / common, .signal_step = axis.dilation / common};
  for (i64 result = 0; result < axis.output; ++result) {
    const i64 origin = result * axis.stride - axis.pad;
    const i64 end = std::min(floor_div((axis.input - 1) * axis.spread - origin, axis.dilation) + 1, axis.taps);
    i64 tap = std::max<i64>(ceil_div(-origin, axis.dilation), 0);
    while (tap < end && (origin + tap * axis.dilation) % axis.spread != 0) ++tap;
    plan.meetings_.push_back(tap >= end ? Meeting{}
                                        : Meeting{.tap = tap,
                                                  .signal = (origin + tap * axis.dilation) / axis.spread,
                                                  .count = ceil_div(end - tap, plan.steps_.tap_step)});
  }
  return plan;
}

SweepPlan SweepPlan::spans(const Axis& axis) {
  const SweepPlan each = meetings(axis);
  SweepPlan plan;
  plan.steps_ = each.steps_;
  plan.steps_.result_step = axis.spread;
  plan.steps_.window_step = axis.stride;
  for (i64 first = 0; first < std::min(axis.spread, axis.output); ++first) {
    for (i64 result = first; result < axis.output; result += axis.spread) {
      const Meeting& meeting = each.meetings_[result];
      if (result == first || meeting.tap != plan.spans_.back().meeting.tap ||
          meeting.count != plan.spans_.back().meeting.count) {
        plan.spans_.push_back({.result = result, .meeting = meeting});
      }
      ++plan.spans_.back().size;
    }
  }
  plan.steps_.count = std::ssize(plan.spans_);
  return plan;
}

SweepPlan SweepPlan::blocks(const Axis& axis, int largest_block) {
  const Phases phases = Phases::of(axis);
  SweepPlan plan;
  plan.steps_ = {.result_step = phases.results, .tap_step = phases.taps, .signal_step = phases.signal};
  for (i64 result = 0; result < std::min(phases.results, axis.output); ++result) {
    plan.add_blocks(axis, result, largest_block);
  }
  plan.steps_.count = std::ssize(plan.blocks_);
  return plan;
}

void SweepPlan::add_blocks(const Axis& axis, i64 first_result, int largest_block) {
  const std::vector<Strand> strands = strands_of(axis, steps_, first_result);
  i64 largest = largest_block;
  for (const Strand& strand : strands) largest = std::min(largest, strand.length + 1);  // No tap overhangs both ends.
  const i64 results = ceil_div(axis.output - first_result, steps_.result_step);

  for (i64 done = 0, blocks = ceil_div(results, largest); blocks > 0; --blocks) {
    const i64 size = ceil_div(results - done, blocks);
    Block block{.result = first_result + done * steps_.result_step, .repeats = 1, .size = static_cast<int>(size)};
    for (const Strand& strand : strands) {
      // What the block's first result meets, from the first tap that reaches any result to just past the last.
      const i64 shift = strand.shift + done;
      const i64 begin = std::max(shift, 1 - size);
      const i64 end = std::min(shift + strand.taps, strand.length);
      if (begin >= end) continue;
      const i64 body = std::clamp<i64>(0, begin, end);
      const i64 tail = std::clamp(strand.length - size + 1, body, end);
      Run run{.tap = strand.first_tap + (begin - shift) * steps_.tap_step,
              .signal = strand.first_signal + std::max<i64>(begin, 0) * steps_.signal_step,
              .body = tail - body};
      if (begin < body) {
        run.head_first = static_cast<int>(size + begin);
        run.head_last = static_cast<int>(size + body - 1);
      }
      if (tail < end) {
        run.tail_first = static_cast<int>(strand.length - tail);
        run.tail_last = static_cast<int>(strand.length - end + 1);
      }
      runs_.push_back(run);
      ++block.runs;
    }
    blocks_.push_back(block);
    if (done > 0) merge_last_block();
    done += size;
  }
}

// Away from the ends of the signal, blocks of one size differ only by a shift.
void SweepPlan::merge_last_block() {
  const Block& last = blocks_.back();
  Block& before = blocks_.end()[-2];
  if (last.size != before.size || last.runs != before.runs) return;
  const i64 shift = before.repeats * before.size * steps_.signal_step;
  const auto follows = [&](const Run& run, const Run& earlier) {
    const int edges = run.head_last + run.tail_first + earlier.head_last + earlier.tail_first;
    return edges == 0 && run.tap == earlier.tap && run.body == earlier.body && run.signal == earlier.signal + shift;
  };
  const auto runs = runs_.end() - last.runs;
  if (!std::equal(runs, runs_.end(), runs - last.runs, follows)) return;
  ++before.repeats;
  runs_.erase(runs, runs_.end());
  blocks_.pop_back();
}

}  // namespace chanwise::depthwise::vector
