#include "chanwise/plan.h"

#include <atomic>
#include <optional>
#include <set>
#include <utility>

#include "ops/depthwise/causal/problem.h"
#include "ops/depthwise/problem.h"
#include "plan/choice.h"
#include "plan/counters.h"
#include "plan/lru_cache.h"
#include "plan/takeover.h"
#include "plan/tuner.h"
#include "runtime/cpu/threads.h"
#include "runtime/cuda/runtime.h"
#include "runtime/log.h"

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
  std::size_t operator()(const Key& key) const {
    return std::visit([](const auto& operation) { return hash_of(operation); }, key.problem) + key.device.index;
  }
};

// Never destroyed: a framework's threads may still run convolutions while the process exits.
template <class Value>
LruCache<Key, Value, KeyHash>& cache_of() {
  static auto* const cache = new LruCache<Key, Value, KeyHash>(cache_capacity);
  return *cache;
}

const Gpu* gpu_of(Device device) { return device.kind == Device::Kind::cuda ? &cuda::describe(device.index) : nullptr; }

std::optional<Winner> winner_for(const Problem& problem, Device device) {
  const Gpu* gpu = gpu_of(device);
  return gpu != nullptr ? user_tuning_file(*gpu).find(problem) : std::nullopt;
}

// What `run` must check of an operand's address.
struct Expectation {
  std::size_t slot;
  std::string_view name;
  int alignment;
  bool written;
};

std::vector<Expectation> expectations_of(const Problem& problem) {
  const auto operands = std::visit([](const auto& operation) { return operands_of(operation); }, problem);
  std::vector<Expectation> expectations;
  for (std::size_t slot = 0; slot < operands.size(); ++slot) {
    const auto& [name, view, written] = operands[slot];
    if (element_count(view->sizes) == 0) continue;
    expectations.push_back({.slot = slot, .name = name, .alignment = view->alignment, .written = written});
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

}  // namespace

struct Plan::Prepared {
  std::string_view algorithm;
  std::size_t workspace_bytes;
  std::vector<Expectation> expectations;
  std::function<void(const Operands&)> on_host;
  std::optional<cuda::Program> on_gpu;
  std::atomic<std::uint64_t>* calls;
};

Plan::Plan(const Problem& problem, Device device, const Options& options) {
  *this = cache_of<Plan>().get({problem, device, options}, [&] {
    auto [algorithm, schedule] = choose(problem, gpu_of(device), options, winner_for(problem, device));
    if (log_enabled()) log(to_string(problem) + " -> " + std::string(algorithm));
    Prepared prepared{.algorithm = algorithm,
                      .workspace_bytes = schedule.workspace_bytes,
                      .expectations = expectations_of(problem),
                      .on_host = std::move(schedule.on_host),
                      .calls = &counter(algorithm)};
    if (device.kind == Device::Kind::cuda) prepared.on_gpu.emplace(device.index, std::move(schedule.launches));
    prepared_ = std::make_shared<const Prepared>(std::move(prepared));
    return *this;
  });
}

std::string_view Plan::algorithm() const { return prepared_->algorithm; }

std::size_t Plan::workspace_bytes() const { return prepared_->workspace_bytes; }

void Plan::run(const Operands& operands, void* workspace, void* stream) const {
  for (const Expectation& operand : prepared_->expectations) {
    check_address(operand.name, operands[operand.slot], operand.alignment);
    for (const Expectation& other : prepared_->expectations) {
      if (operand.written && other.slot != operand.slot && operands[other.slot] == operands[operand.slot]) {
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
  std::vector<Candidate> candidates;
  for (const auto& [algorithm, verdict] :
       ranked_offers(problem, gpu_of(device), options, winner_for(problem, device))) {
    Candidate& candidate = candidates.emplace_back(Candidate{.algorithm = std::string(algorithm)});
    if (const auto* refusal = std::get_if<Refusal>(&verdict)) {
      candidate.refusal = refusal->message;
    } else {
      const Schedule& best = std::get<std::vector<Schedule>>(verdict).front();
      candidate.estimate_us = best.estimate_us;
      candidate.workspace_bytes = best.workspace_bytes;
    }
  }
  return candidates;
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
    const Schedule schedule = choose(problem, gpu_of(device), options, winner_for(problem, device)).schedule;
    return Forecast{.fast = schedule.fast, .estimate_us = schedule.estimate_us};
  });
}

}  // namespace chanwise
