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
#include "runtime/background.h"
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

// A forecast, a compile ahead and a plan share one run of the planners.
std::shared_ptr<const Choice> choice_for(const Problem& problem, Device device, const Options& options) {
  return cache_of<std::shared_ptr<const Choice>>().get({problem, device, options}, [&] {
    return std::make_shared<const Choice>(tuned_choice(problem, gpu_of(device), options));
  });
}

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

// Where an operator has a pass for each gradient, one that gives them all is used only if it is faster.
std::vector<Problem> expected_gradients(const Problem& forward, Device device, const Options& options,
                                        Wanted wanted) try {
  std::vector<Problem> singles;
  const std::vector<std::string_view> passes = gradient_passes(forward);
  for (const std::string_view pass : passes) {
    if ((pass == "grad_input" && !wanted.input) || (pass == "grad_weight" && !wanted.weight)) continue;
    const bool is_joint = pass == "backward" && passes.size() > 1;
    const std::optional<Problem> gradient = is_joint && singles.size() < 2 ? std::nullopt : gradient_of(forward, pass);
    if (!gradient) continue;
    if (is_joint) return joins_gradients(*gradient, device, options) ? std::vector{*gradient} : singles;
    if (!wanted.only_if_fast || is_fast(*gradient, device, options) == true) singles.push_back(*gradient);
  }
  return singles;
} catch (const InvalidArgument&) {
  return {};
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
    Choice choice = *choice_for(problem, device, options);
    std::optional<gpu::Program> program;
    if (device.is_gpu()) std::tie(choice, program) = load_choice(choice, problem, device, options);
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

std::optional<bool> is_fast(const Problem& problem, Device device, const Options& options) {
  if (device.is_gpu() && !can_run_kernels(device)) return std::nullopt;
  return choice_for(problem, device, options)->schedule.fast || keeps_invariance(problem, options);
}

bool joins_gradients(const Problem& backward, Device device, const Options& options) {
  const auto joint = choice_for(backward, device, options);
  if (!joint->schedule.fast) return false;
  double singly_us = 0;
  for (const std::string_view pass : {"grad_input", "grad_weight"}) {
    const std::optional<Problem> single = gradient_of(backward, pass);
    if (!single) return true;
    singly_us += choice_for(*single, device, options)->schedule.estimate_us;
  }
  return joint->schedule.estimate_us < singly_us;
}

void compile_ahead(const Problem& problem, Device device, const Options& options) try {
  if (device.is_gpu())
    gpu::compile_ahead(choice_for(problem, device, options)->schedule.launches, gpu::describe(device));
} catch (const InvalidArgument&) {
  return;
}

void compile_gradients_ahead(const Problem& forward, Device device, const Options& options, Wanted wanted) {
  // A problem that shares a hash with another is only compiled later.
  static auto& seen = *new LruCache<std::size_t, bool>(cache_capacity);
  if (!device.is_gpu()) return;
  seen.get(4 * hash_of(forward) + (wanted.input ? 2 : 0) + (wanted.weight ? 1 : 0), [&] {
    in_background([=] {
      for (const Problem& gradient : expected_gradients(forward, device, options, wanted))
        compile_ahead(gradient, device, options);
    });
    return true;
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
