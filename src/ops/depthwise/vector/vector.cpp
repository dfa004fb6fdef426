#include "ops/depthwise/vector/vector.h"

#include <algorithm>
#include <memory>

#include "core/view.h"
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

// Where oneDNN or a matrix product is as fast or faster, going by timings beside PyTorch 2.11 on an AVX-512 core.
bool has_a_better_rival(const Depthwise& problem) {
  const Dims& filter = problem.weight.sizes;
  const i64 channels = std::min(problem.input.sizes[1], problem.output.sizes[1]);
  const i64 multiplier = filter[0] / channels;
  const i64 side = *std::max_element(filter.begin() + 2, filter.end());
  const bool is_last = problem.output.strides[1] == 1 || problem.input.strides[1] == 1;
  // Below these sizes, we are done in about the 50 microseconds that they take to start.
  const i64 moved = element_count(problem.input.sizes) + element_count(problem.output.sizes);
  const double size = static_cast<double>(moved) + work_of(problem).multiply_adds / 16;
  // A bank of filters is a matrix product.
  if (multiplier >= (is_last ? 4 : channels == 1 ? 5 : 8)) return size > 1 << 14;
  if (size < 1 << 17) return false;
  if (side == 1) return channels <= 16;

  // oneDNN has float32 kernels for small filters with the channels last, which neither copy nor waste lanes.
  if (!is_last || problem.input.dtype != DType::float32 || channels < 4 || side > 8) return false;
  const bool wastes_lanes = channels < 16;
  if (multiplier > 1) return wastes_lanes;
  if (problem.pass == Pass::grad_weight) return wastes_lanes && side <= 3;
  const bool is_strided = std::ranges::any_of(problem.window.stride, [](i64 stride) { return stride > 1; });
  if (wastes_lanes || problem.pass != Pass::forward) return wastes_lanes || is_strided;
  return side > 3 && (is_strided || (side < 7 && channels % 16 != 0));
}

}  // namespace

Verdict plan(const Target& target, const Depthwise& problem) {
  const Kernels* kernels = kernels_of(target, summed_as(problem));
  if (kernels == nullptr) return lacks_instructions;
  for (const Dims& pads : {problem.window.pad_before, problem.window.pad_after}) {
    if (!pads.empty() && std::ranges::max(pads) > largest_step) return Refusal{Reason::window, "needs padding <= 2^20"};
  }
  const CpuPlan plan = cpu_plan_of(problem, *kernels);
  for (const Axis& axis : plan.axes) {
    if (axis.stride * axis.spread > largest_step || axis.dilation > largest_step) {
      return Refusal{Reason::window, "needs a stride and a dilation of at most 2^20"};
    }
  }
  if (plan.units == 0 || plan.extent(0) * plan.extent(1) * plan.extent(2) == 0) {
    return verdict_of(*kernels, {}, [](const Operands& /*operands*/) {});
  }
  const auto tiling = std::make_shared<Tiling>(tiling_of(plan));
  if (scratch_bytes(plan, *tiling) > most_scratch_bytes) return needs_much_scratch;
  add_sweeps(plan, *tiling);
  Verdict verdict = verdict_of(*kernels, work_of(problem), [problem, plan, tiling](const Operands& operands) {
    check_weight_scales(problem, operands);
    run(plan, *tiling, operands);
  });
  std::get<std::vector<Schedule>>(verdict).front().fast = !has_a_better_rival(problem);
  return verdict;
}

}  // namespace chanwise::depthwise::vector
