#include "ops/layer_norm/problem.h"

#include <cmath>

namespace chanwise {
namespace {

template <const layer_norm::Target& Target>
Verdict plan_on(const LayerNorm& problem, const Request& /*request*/) {
  return plan_vector(Target, problem);
}

}  // namespace

void validate(const LayerNorm& problem) {
  if (problem.input.sizes.size() < 2) {
    throw InvalidArgument("input (" + join(problem.input.sizes) + ") must have a batch axis and a channel axis");
  }
  if (!std::isfinite(problem.epsilon)) throw InvalidArgument("epsilon must be finite");
  if (!problem.input_gradient && (problem.weight_gradient || problem.bias_gradient)) {
    throw InvalidArgument("the gradients of the weight and the bias come only with grad_input");
  }
  if (problem.input_gradient && problem.bias) throw InvalidArgument("the backward pass takes no bias");
  matrix::check_dtypes(operands_of(problem));
}

Work work_of(const LayerNorm& problem) {
  const auto elements = static_cast<double>(element_count(problem.input.sizes));
  const int passes = layer_norm::is_forward(problem) ? 1 : 2;
  return {.bytes = elements * (passes * size_of(problem.input.dtype) + size_of(problem.output.dtype)),
          .multiply_adds = 3 * passes * elements};
}

std::span<const Algorithm<LayerNorm>> algorithms_for(const LayerNorm& /*problem*/) {
  using namespace layer_norm;
  using enum Device::Kind;
  static constexpr auto list = std::to_array<Algorithm<LayerNorm>>({
#ifdef __x86_64__
      {"layer_norm_avx512", cpu, {.batch_invariant = true}, plan_on<avx512>},
      {"layer_norm_avx2", cpu, {.batch_invariant = true}, plan_on<avx2>},
#endif
      {"layer_norm_baseline", cpu, {.batch_invariant = true}, plan_on<baseline>},
      {"reference", cpu, {.batch_invariant = true}, plan_reference},
      {"layer_norm", cuda, {.batch_invariant = true}, plan_streaming},
  });
  return list;
}

const View& layer_norm::first_parameter(const LayerNorm& problem) {
  for (const auto* view : {&problem.weight, &problem.bias, &problem.weight_gradient, &problem.bias_gradient}) {
    if (view->has_value()) return **view;
  }
  return problem.input;
}

matrix::Arrangement layer_norm::arrangement_of(const LayerNorm& problem) {
  const Dims& sizes = problem.input.sizes;
  Dims channel_axis;
  for (std::size_t axis = 0; axis < sizes.size(); ++axis) channel_axis.push_back(axis == 1 ? 0 : -1);
  matrix::Tensors tensors;
  const std::vector<Operand> operands = operands_of(problem);
  for (Slot slot = 0; slot <= input_gradient_slot; ++slot) {
    const View& view = *operands[slot].view;
    if (&view == &absent_view()) continue;
    const bool is_parameter = slot == weight_slot || slot == bias_slot;
    tensors[slot] = {.view = is_parameter ? broadcast_to(rearranged(view, channel_axis), sizes) : view,
                     .slot = slot,
                     .per_column = is_parameter};
  }
  return matrix::arrange(tensors, is_forward(problem) ? output_slot : input_gradient_slot, ~0b10U);
}

}  // namespace chanwise
