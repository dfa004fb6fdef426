// What every operator's algorithms have in common.
#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <limits>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "chanwise/device.h"
#include "chanwise/error.h"
#include "runtime/gpu.h"
#include "runtime/launch.h"

namespace chanwise {

struct Work {
  double bytes = 0;          // each activation moved once
  double multiply_adds = 0;  // those that touch no padding
};

enum class Reason : std::uint8_t {
  architecture,
  dtype,
  rank,
  multiplier,
  window,
  form,
  size,
  workspace,
  attribute,
  not_named
};

struct Refusal {
  Reason reason;
  std::string_view message;
};

inline constexpr Refusal lacks_tensor_cores{Reason::architecture, "needs sm_80, or sm_75 in float16 and int8"};

/// What the CPU's planners refuse. Only a dilation in the hundreds on several axes needs that much scratch memory.
inline constexpr Refusal lacks_instructions{Reason::architecture, "needs instructions that this CPU lacks"};
inline constexpr Refusal needs_much_scratch{Reason::size, "needs too much scratch memory"};
inline constexpr std::int64_t most_scratch_bytes = 256 << 20;

/// The library promises a workspace of at most the operands' size plus this.
inline constexpr std::size_t workspace_allowance = std::size_t{16} << 20;

/// One way to run a problem: launches on a GPU, or a function on the CPU.
struct Schedule {
  std::string label;  // tells the schedules of one algorithm apart
  std::vector<Launch> launches;
  std::function<void(const Operands&)> on_host;
  std::size_t workspace_bytes = 0;
  double estimate_us = 0;
  bool fast = false;  // expected to beat a vendor library
};

/// Makes `schedule` begin with all of `first`.
inline void run_before(const Schedule& first, Schedule& schedule) {
  schedule.launches.insert(schedule.launches.begin(), first.launches.begin(), first.launches.end());
  schedule.workspace_bytes = std::max(schedule.workspace_bytes, first.workspace_bytes);
  schedule.estimate_us += first.estimate_us;
  if (!schedule.on_host) return;
  schedule.on_host = [before = first.on_host, after = std::move(schedule.on_host)](const Operands& operands) {
    before(operands);
    after(operands);
  };
}

/// What a planner is given beside the problem.
struct Request {
  const Gpu* gpu = nullptr;  // null for the CPU
  std::size_t workspace_limit = std::numeric_limits<std::size_t>::max();
  std::size_t schedules = 1;  // how many to return at most
  bool batch_invariant = false;
};

/// A refusal, or at least one schedule, the lowest estimate first.
using Verdict = std::variant<Refusal, std::vector<Schedule>>;

/// As many as the request wants, of at least one.
inline Verdict best_of(std::vector<Schedule> schedules, const Request& request) {
  std::ranges::stable_sort(schedules, {}, &Schedule::estimate_us);
  schedules.resize(std::min(schedules.size(), request.schedules));
  return schedules;
}

enum class Precision : std::uint8_t {
  split,     // float32 products made of three 16-bit ones
  standard,  // sums in float32 or better
};

/// Determinism is not among them, since every algorithm has it.
struct Attributes {
  bool batch_invariant = false;  // if the request asks for it. Of several, the first in the operator's list is taken.
  Precision precision = Precision::standard;
};

template <class Operator>
struct Algorithm {
  std::string_view name;
  Device::Kind device;  // cuda stands for any GPU
  Attributes attributes;
  /// A pure function of a valid problem and the request.
  Verdict (*plan)(const Operator&, const Request&);
};

}  // namespace chanwise
