#include <array>
#include <optional>
#include <utility>

#include "ops/correlation/problem.h"
#include "torch/kernels.h"
#include "torch/operator_call.h"

namespace chanwise::torch {
namespace {

using namespace correlation;
using enum Type;

// The two images are the first arguments, and the comparison is at `index`.
Correlation take_problem(OperatorCall& call, std::size_t index) {
  const Arguments& arguments = call.arguments();
  return {.first = call.take_required(first_slot, "first"),
          .second = call.take_required(second_slot, "second"),
          .comparison =
              comparison_of(arguments.list(index), arguments.number(index + 1) != 0, arguments.number(index + 2) != 0)};
}

void forward(Boxed* stack, std::uint64_t /*arguments*/, std::uint64_t /*results*/) {
  static constexpr std::array types{tensor, tensor, list, number, number};  // a, b, pairs, difference, mean
  OperatorCall call(stack, types);
  Correlation problem = take_problem(call, 2);
  const View& first = problem.first;
  problem.output =
      dense_volume(first.dtype, correlation_output_sizes(first.sizes, problem.comparison), layout_like(first));
  OwnedTensor y = call.make(output_slot, problem.output);
  call.run(problem);
  stack[0] = box(std::move(y));
}

void backward(Boxed* stack, std::uint64_t /*arguments*/, std::uint64_t /*results*/) {
  // a, b, dy, pairs, difference, mean, of_a, of_b
  static constexpr std::array types{tensor, tensor, tensor, list, number, number, number, number};
  OperatorCall call(stack, types);
  Correlation problem = take_problem(call, 3);
  problem.output = call.take_required(output_slot, "output");
  const auto make = [&](std::size_t wanted, Slot slot, const View& image, std::optional<View>& gradient) {
    if (call.arguments().number(wanted) != 0) gradient = dense_in_layout_of(image, image.sizes);
    return call.make(slot, gradient.value_or(View::dense(image.dtype, {0})));
  };
  OwnedTensor da = make(6, first_gradient_slot, problem.first, problem.first_gradient);
  OwnedTensor db = make(7, second_gradient_slot, problem.second, problem.second_gradient);
  if (is_backward(problem)) call.run(problem);
  stack[0] = box(std::move(da));
  stack[1] = box(std::move(db));
}

}  // namespace

void install_correlation_kernels() {
  install_kernels({{"_correlation", noted<forward>}, {"_correlation_grad", noted<backward>}});
}

}  // namespace chanwise::torch
