#include "ops/depthwise/vector/vector.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "ops/depthwise/quantization.h"
#include "ops/depthwise/vector/run.h"

namespace chanwise::depthwise::vector {
namespace {

// Products of two such steps and a size stay far within 64 bits.
constexpr i64 largest_step = 1 << 20;

// Float64 holds any int32, and float32 the sums of a short filter.
DType summed_as(const Depthwise& problem) {
  if (!is_quantized(problem)) return problem.input.dtype;
  const bool is_short = element_count(problem.weight.sizes) <= most_float_taps * problem.weight.sizes[0];
  return is_short && result_type(problem) == DType::int8 ? DType::float32 : DType::float64;
}

}  // namespace

const Kernels* kernels_of(const Target& target, DType dtype) {
  return !is_supported(target.set) ? nullptr : dtype == DType::float64 ? &target.float64 : &target.float32;
}

Verdict verdict_of(const Kernels& kernels, const Work& work, std::function<void(const Operands&)> run) {
  // In proportion to the work, so that the widest vectors win whatever the batch.
  const double multiply_adds_per_us = 4000.0 * kernels.lanes;
  return std::vector{
      Schedule{.on_host = std::move(run), .estimate_us = work.multiply_adds / multiply_adds_per_us, .fast = true}};
}

Verdict plan(const Target& target, const Depthwise& problem) {
  const Kernels* kernels = kernels_of(target, summed_as(problem));
  if (kernels == nullptr) return lacks_instructions;
  for (const Dims& pads : {problem.window.pad_before, problem.window.pad_after}) {
    if (!pads.empty() && std::ranges::max(pads) > largest_step) return Refusal{Reason::window, "needs padding <= 2^20"};
  }
  const Job job = job_of(problem, *kernels);
  for (const Axis& axis : job.axes) {
    if (axis.stride * axis.spread > largest_step || axis.dilation > largest_step) {
      return Refusal{Reason::window, "needs a stride and a dilation of at most 2^20"};
    }
  }
  if (job.units == 0 || job.extent(0) * job.extent(1) * job.extent(2) == 0) {
    return verdict_of(*kernels, {}, [](const Operands& /*operands*/) {});
  }
  const auto tiling = std::make_shared<Tiling>(tiling_of(job));
  if (scratch_bytes(job, *tiling) > most_scratch_bytes) return needs_much_scratch;
  add_sweeps(job, *tiling);
  return verdict_of(*kernels, work_of(problem), [problem, job, tiling](const Operands& operands) {
    check_weight_scales(problem, operands);
    run(job, *tiling, operands);
  });
}

}  // namespace chanwise::depthwise::vector
