#include "plan/timing.h"

#include <algorithm>
#include <future>
#include <random>

#include "core/element.h"
#include "device/arithmetic.h"
#include "plan/problem.h"
#include "runtime/gpu/runtime.h"
#include "runtime/gpu/tools.h"

namespace chanwise {
namespace {

constexpr std::size_t pattern_bytes = std::size_t{4} << 20;

// Random float16 numbers, whose bits are modest finite numbers in the other floating types too. Zeros would flatter a
// card that is held back by its power limit.
const std::vector<std::uint16_t>& pattern() {
  static const auto values = [] {
    std::vector<std::uint16_t> made(pattern_bytes / 2);
    std::mt19937 random(1);
    std::normal_distribution normal(0.0, 0.5);
    std::ranges::generate(made, [&] { return Float16Format::encode(normal(random)); });
    return made;
  }();
  return values;
}

// Memory for one set of operands.
class Sample {
 public:
  Sample(Device device, const std::vector<Operand>& roles, const gpu::Memory& fill) {
    for (std::size_t slot = 0; slot < roles.size(); ++slot) {
      const View& view = *roles[slot].view;
      if (element_count(view.sizes) == 0) continue;
      const Extent extent = extent_of(view);
      const std::int64_t origin = round_up(-extent.lowest * size_of(view.dtype), max_alignment);
      const std::size_t bytes = origin + (extent.highest + 1) * size_of(view.dtype);
      auto* data = static_cast<std::byte*>(memories_.emplace_back(device, bytes).data());
      for (std::size_t done = 0; done < bytes; done += pattern_bytes) {
        gpu::copy_async(device.kind, data + done, fill.data(), std::min(pattern_bytes, bytes - done),
                        gpu::own_stream(device));
      }
      operands_[slot] = data + origin;
    }
  }

  [[nodiscard]] const Operands& operands() const { return operands_; }

 private:
  std::vector<gpu::Memory> memories_;
  Operands operands_{};
};

}  // namespace

std::vector<double> time_schedules(Device device, const Problem& problem, std::span<const Schedule> schedules) {
  std::vector<std::future<gpu::Program>> programs;
  std::size_t workspace_bytes = 0;
  for (const Schedule& schedule : schedules) {
    programs.push_back(
        std::async(std::launch::async, [device, &schedule] { return gpu::Program(device, schedule.launches); }));
    workspace_bytes = std::max(workspace_bytes, schedule.workspace_bytes);
  }

  // Short calls are timed several at a go, each on operands of its own, so that they do not find them in the cache.
  const int calls = static_cast<int>(std::clamp(400 / schedules.front().estimate_us, 1.0, 8.0));
  const auto roles = operands_in(problem);
  gpu::Memory fill(device, pattern_bytes);
  fill.upload(pattern().data());
  std::vector<Sample> samples;
  for (int call = 0; call < calls; ++call) samples.emplace_back(device, roles, fill);
  const gpu::Memory workspace(device, workspace_bytes);

  // Loading a kernel holds up the card, so all are loaded before any is timed.
  for (const auto& program : programs) program.wait();
  std::vector<double> times;
  for (auto& loaded : programs) {
    const gpu::Program program = loaded.get();
    times.push_back(gpu::time_us(device, calls, [&](int call, void* stream) {
      program.run(samples[call].operands(), workspace.data(), stream);
    }));
  }
  return times;
}

}  // namespace chanwise
