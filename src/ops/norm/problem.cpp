#include "ops/norm/problem.h"

#include <cmath>
#include <string>

#include "core/activation.h"

namespace chanwise {
namespace norm {
namespace {

void check_presence(const Norm& problem, Slot slot, bool allowed, bool required = false) {
  const bool present = roles[slot].field(const_cast<Norm&>(problem), false) != nullptr;
  if (present && !allowed) throw InvalidArgument("this pass takes no " + std::string(roles[slot].name));
  if (required && !present) throw InvalidArgument(std::string(roles[slot].name) + " is missing");
}

void check_contiguous(const View& view, Slot slot) {
  const std::string_view name = roles[slot].name;
  validate(Operand{.name = name, .view = &view});
  if (element_count(view.sizes) > 0 && !lie_alike(view, View::dense(view.dtype, view.sizes))) {
    throw InvalidArgument(std::string(name) + " must be contiguous");
  }
}

void check_side(const Norm& problem, const Side& side) {
  const auto& [norm, first] = side;
  const bool statistics = has_statistics(problem), corrected = !is_forward(problem) && !norm.frozen;
  for (const Slot slot : {weight_slot, bias_slot}) check_presence(problem, first + slot, statistics);
  for (const Slot slot : {running_mean_slot, running_var_slot}) {
    check_presence(problem, first + slot, statistics,
                   statistics && (norm.frozen || norm.running_mean || norm.running_var));
  }
  check_presence(problem, first + correction_slot, corrected, corrected);
  check_presence(problem, first + grad_input_slot, has_grad_input(problem), has_grad_input(problem));
  for (const Slot slot : {grad_weight_slot, grad_bias_slot}) check_presence(problem, first + slot, has_sums(problem));
  check_contiguous(norm.moments, first + moments_slot);
  if (norm.correction) check_contiguous(*norm.correction, first + correction_slot);

  const DType dtype = problem.main.input.dtype;
  const View parameter = any_parameter(norm);
  if (!parameter.sizes.empty() && parameter.dtype != dtype && parameter.dtype != sum_type_of(dtype)) {
    throw InvalidArgument("weight, bias and the running statistics must have the input's dtype, or that of its sums");
  }
  if (!std::isfinite(norm.momentum)) throw InvalidArgument("momentum must be finite");
  if (!std::isfinite(norm.epsilon) || norm.epsilon < 0) throw InvalidArgument("epsilon must be finite and at least 0");
  if (statistics && !norm.frozen && !problem.parts && shape_of(problem).values() == 1) {
    throw InvalidArgument("input must have more than one value for each channel, unless the norm is frozen");
  }
}

}  // namespace

std::vector<Side> sides_of(const Norm& problem) {
  std::vector<Side> sides{{problem.main, 0}};
  if (problem.branch) sides.push_back({*problem.branch, branch_slots});
  return sides;
}

Shape shape_of(const Norm& problem) {
  const Dims& sizes = problem.main.input.sizes;
  return {.images = sizes[0], .channels = sizes[1], .pixels = element_count(sizes_from(sizes, 2))};
}

View any_parameter(const Normed& norm) {
  for (const auto* view :
       {&norm.weight, &norm.bias, &norm.running_mean, &norm.running_var, &norm.grad_weight, &norm.grad_bias}) {
    if (*view && !(*view)->sizes.empty()) return **view;
  }
  return {};
}

bool has_channels_inside(const View& image) {
  return element_count(sizes_from(image.sizes, 2)) == 1 || layout_like(image) == Layout::channels_last;
}

std::optional<i64> pixel_step_of(const View& image) {
  i64 step = 0, inner = 1;
  for (std::size_t axis = image.sizes.size(); axis-- > 2; inner *= image.sizes[axis]) {
    if (inner == 1) step = step_of(image, axis);
    if (image.sizes[axis] > 1 && step_of(image, axis) != step * inner) return std::nullopt;
  }
  return step;
}

i64 pixel_offset(const View& image, i64 pixel) {
  i64 offset = 0;
  for (std::size_t axis = image.sizes.size(); axis-- > 2; pixel /= image.sizes[axis]) {
    if (image.sizes[axis] > 1) offset += pixel % image.sizes[axis] * image.strides[axis];
  }
  return offset;
}

Norm after_sums(Norm problem) {
  problem.pass = NormPass::grad_input;
  if (!problem.grad_residual) return problem;
  problem.output = problem.grad_residual;
  problem.mean = problem.residual = problem.grad_residual = std::nullopt;
  problem.activation = Activation::identity;
  return problem;
}

}  // namespace norm

void validate(const Norm& problem) {
  using namespace norm;
  const View& input = problem.main.input;
  if (input.sizes.size() < 2 || input.sizes.size() > 5 || !is_floating(input.dtype)) {
    throw InvalidArgument("input must be batch x channels with up to three more axes, of a floating-point dtype");
  }
  validate(Operand{.name = "input", .view = &input});
  validate(problem.activation);
  if (problem.pass > NormPass::grad_input) throw InvalidArgument("pass has an unknown value");
  const bool only_adds = in_passes<NormPass::statistics, NormPass::sums>(problem);
  check_presence(problem, parts_slot, only_adds && !problem.branch && !(is_forward(problem) && problem.main.frozen));
  const bool has_output = problem.pass != NormPass::statistics && !problem.parts;
  check_presence(problem, output_slot, has_output, has_output);
  check_presence(problem, mean_slot, has_output);
  check_presence(problem, residual_slot, has_output);
  check_presence(problem, grad_residual_slot, has_output && has_sums(problem));
  if (problem.parts) check_contiguous(*problem.parts, parts_slot);
  for (const Side& side : sides_of(problem)) check_side(problem, side);
}

Work work_of(const Norm& problem) {
  Work work;
  for (const auto& [name, view, written] : operands_of(problem)) {
    if (view == &absent_view() || (problem.parts && view == &problem.main.input)) continue;
    work.bytes += static_cast<double>(element_count(view->sizes)) * size_of(view->dtype);
  }
  work.multiply_adds = work.bytes / size_of(problem.main.input.dtype);
  return work;
}

}  // namespace chanwise
