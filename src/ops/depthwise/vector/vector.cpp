#include "ops/depthwise/vector/vector.h"

#include <memory>
#include <utility>

#include "ops/depthwise/vector/run.h"

namespace chanwise::depthwise::vector {
namespace {

// Products of two such steps and a size stay far within 64 bits.
constexpr i64 largest_step = 1 << 20;

}  // namespace

const Kernels* kernels_of(const Target& target, DType dtype) {
  return !is_supported(target.set) ? nullptr : dtype == DType::float64 ? &target.float64 : &target.float32;
}

Verdict verdict_of(const Kernels& kernels, const Work& work, std::function<void(const Operands&)> run) {
  // In proportion to the work, so that the widest vectors win whatever the batch, which keeps the choice invariant too.
  const double multiply_adds_per_us = 4000.0 * kernels.lanes;
  return std::vector{
      Schedule{.on_host = std::move(run), .estimate_us = work.multiply_adds / multiply_adds_per_us, .fast = true}};
}

Verdict plan(const Target& target, const Depthwise& problem) {
  const Kernels* kernels = kernels_of(target, problem.input.dtype);
  if (kernels == nullptr) return lacks_instructions;
  const Job job = job_of(problem, *kernels);
  for (const Axis& axis : job.axes) {
    if (axis.stride * axis.spread > largest_step || axis.dilation > largest_step) {
      return Refusal{Reason::window, "needs a stride and a dilation of at most 2^20"};
    }
  }
  if (job.units == 0 || job.extent(0) * job.extent(1) * job.extent(2) == 0) {
    return verdict_of(*kernels, {}, [](const Operands& /*operands*/) {});
  }
  const auto tiling = std::make_shared<const Tiling>(tiling_of(job));
  if (scratch_bytes(job, *tiling) > most_scratch_bytes) return needs_much_scratch;
  return verdict_of(*kernels, work_of(problem),
                    [job, tiling](const Operands& operands) { run(job, *tiling, operands); });
}

}  // namespace chanwise::depthwise::vector
