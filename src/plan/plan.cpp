#include "chanwise/plan.h"

#include <atomic>
#include <optional>
#include <set>
#include <tuple>
#include <utility>

#include "core/overlap.h"
#include "plan/choice.h"
#include "plan/counters.h"
#include "plan/forecast.h"
#include "plan/loading.h"
#include "plan/lru_cache.h"
#include "plan/problem.h"
#include "plan/tuner.h"
#include "runtime/cpu/threads.h"
#include "runtime/driver_call.h"
#include "runtime/gpu/compiler.h"
#include "runtime/gpu/runtime.h"
#include "runtime/log.h"
#include "runtime/once_map.h"

namespace chanwise {
namespace {

// A network has a few hundred distinct problems at one input size; an entry takes about 3 KB.
constexpr std::size_t cache_capacity = 4096;

struct Key {
  Problem problem;
  Device device;
  Options options;
  std::uint64_t tunings = tuning_count();  // so that tuning retires the choices made before it

  bool operator==(const Key&) const = default;
};

struct KeyHash {
  std::size_t operator()(const Key& key) const { return hash_of(key.problem) + key.device.index; }
};

template <class Value>
LruCache<Key, Value, KeyHash>& cache_of() {
  static auto* const cache = new LruCache<Key, Value, KeyHash>(cache_capacity);
  return *cache;
}

const Gpu* gpu_of(Device device) { return device.is_gpu() ? &gpu::describe(device) : nullptr; }

// What `run` must check of an operand's address.
struct Expectation {
  std::size_t slot;
  std::string_view name;
  View view;
  bool written;
  std::int64_t first_byte;  // from its address, like the next
  std::int64_t end_byte;
};

// Nearly all pairs lie far apart, and a run may have a hundred of them.
bool share_memory(const Expectation& a, const Expectation& b, const Operands& operands) {
  const auto apart = static_cast<std::int64_t>(reinterpret_cast<std::uintptr_t>(operands[b.slot]) -
                                               reinterpret_cast<std::uintptr_t>(operands[a.slot]));
  return apart + b.first_byte < a.end_byte && a.first_byte < apart + b.end_byte &&
         overlap(a.view, operands[a.slot], b.view, operands[b.slot]);
}

std::vector<Expectation> expectations_of(const Problem& problem) {
  const auto operands = operands_in(problem);
  std::vector<Expectation> expectations;
  for (std::size_t slot = 0; slot < operands.size(); ++slot) {
    const auto& [name, view, written] = operands[slot];
    if (element_count(view->sizes) == 0) continue;
    const Extent extent = extent_of(*view);
    expectations.push_back({.slot = slot,
                            .name = name,
                            .view = *view,
                            .written = written,
                            .first_byte = extent.lowest * size_of(view->dtype),
                            .end_byte = (extent.highest + 1) * size_of(view->dtype)});
  }
  return expectations;
}

void check_address(std::string_view name, const void* address, int alignment) {
  if (address == nullptr) throw InvalidArgument(std::string(name) + " is null");
  if (alignment_of(address) < alignment) {
    throw InvalidArgument(std::string(name) + " is not aligned to the " + std::to_string(alignment) +
                          " bytes that the plan relies on");
  }
}

void warn_of(const DeviceError& obstacle) {
  static std::atomic<bool> warned = false;
  if (warned.exchange(true)) return;
  warn_once(std::string("convolutions that chanwise cannot run stay with the framework: ") + obstacle.what());
}

// Without a compiler, only kernels that are stored already can run. Finding that out for each new shape would be slow.
bool can_run_kernels(Device device) {
  static auto& verdicts = *new OnceMap<int, bool>;
  return verdicts.get(device.index, [&] {
    try {
      const Gpu& gpu = gpu::describe(device);
      if (user_kernel_cache().is_empty()) gpu::compiler_for(gpu);
      return true;
    } catch (const DeviceError& obstacle) {
      warn_of(obstacle);
      return false;
    }
  });
}

}  // namespace

struct Plan::Prepared {
  std::string_view algorithm;
  std::size_t workspace_bytes;
  std::vector<Expectation> expectations;
  std::function<void(const Operands&)> on_host;
  std::optional<gpu::Program> on_gpu;
  std::atomic<std::uint64_t>* calls;
};

Plan::Plan(const Problem& problem, Device device, const Options& options) {
  *this = cache_of<Plan>().get({problem, device, options}, [&] {
    Choice choice;
    std::optional<gpu::Program> program;
    if (device.is_gpu()) {
      std::tie(choice, program) = choose_and_load(problem, device, options);
    } else {
      choice = choose(problem, nullptr, options);
    }
    if (log_enabled()) log(to_string(problem) + " -> " + std::string(choice.algorithm));
    prepared_ = std::make_shared<const Prepared>(Prepared{.algorithm = choice.algorithm,
                                                          .workspace_bytes = choice.schedule.workspace_bytes,
                                                          .expectations = expectations_of(problem),
                                                          .on_host = std::move(choice.schedule.on_host),
                                                          .on_gpu = std::move(program),
                                                          .calls = &counter(choice.algorithm)});
    return *this;
  });
}

std::string_view Plan::algorithm() const { return prepared_->algorithm; }

std::size_t Plan::workspace_bytes() const { return prepared_->workspace_bytes; }

void Plan::run(const Operands& operands, void* workspace, void* stream) const {
  for (const Expectation& operand : prepared_->expectations) {
    check_address(operand.name, operands[operand.slot], operand.view.alignment);
    for (const Expectation& other : prepared_->expectations) {
      if (operand.written && other.slot != operand.slot && share_memory(operand, other, operands)) {
        throw InvalidArgument(std::string(operand.name) + " is written, so it cannot share memory with " +
                              std::string(other.name));
      }
    }
  }
  if (prepared_->workspace_bytes > 0) check_address("workspace", workspace, max_alignment);
  if (prepared_->on_gpu) {
    prepared_->on_gpu->run(operands, workspace, stream);
  } else {
    prepared_->on_host(operands);
  }
  prepared_->calls->fetch_add(1, std::memory_order_relaxed);
}

void Plan::run(const Operands& operands, void* workspace, ThreadPool& threads) const {
  if (prepared_->on_gpu) throw InvalidArgument("a plan for a GPU runs on a stream, not on a thread pool");
  const cpu::PoolScope scope(threads);
  run(operands, workspace);
}

std::vector<Candidate> explain(const Problem& problem, Device device, const Options& options) {
  return candidates_for(problem, gpu_of(device), options);
}

std::vector<Problem> used_problems(Device device) {
  std::vector<Problem> problems;
  std::set<std::string> lines;
  for (const Key& key : cache_of<Plan>().keys()) {
    if (key.device == device && lines.insert(to_string(key.problem)).second) problems.push_back(key.problem);
  }
  return problems;
}

Forecast forecast(const Problem& problem, Device device, const Options& options) {
  return cache_of<Forecast>().get({problem, device, options}, [&] {
    if (device.is_gpu() && !can_run_kernels(device)) return Forecast{};
    const Schedule schedule = tuned_choice(problem, gpu_of(device), options).schedule;
    return Forecast{.fast = schedule.fast, .estimate_us = schedule.estimate_us};
  });
}

std::optional<Plan> plan_if_possible(const Problem& problem, Device device, const Options& options) {
  return cache_of<std::optional<Plan>>().get({problem, device, options}, [&]() -> std::optional<Plan> {
    try {
      return Plan(problem, device, options);
    } catch (const OutOfDeviceMemory&) {
      throw;
    } catch (const DeviceError& obstacle) {
      warn_of(obstacle);
      return std::nullopt;
    }
  });
}

}  // namespace chanwise
