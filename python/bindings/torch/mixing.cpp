#include <array>
#include <utility>
#include <vector>

#include "ops/mixing/problem.h"
#include "torch/kernels.h"
#include "torch/operator_call.h"

namespace chanwise::torch {
namespace {

using namespace mixing;
using enum Type;

// A pair each of strides, dilations, paddings before and paddings after.
Window window_of(const std::vector<Int>& steps) {
  const auto pair = [&](std::size_t first) { return Dims{steps.at(first), steps.at(first + 1)}; };
  return {pair(0), pair(2), pair(4), pair(6)};
}

// Of the operand that it writes, only the shape and the layout are read. The forward pass needs none.
void local_share(Boxed* stack, std::uint64_t /*arguments*/, std::uint64_t /*results*/) {
  static constexpr std::array types{tensor, tensor, optional_tensor, number, list, number};  // written, steps, mirrored
  OperatorCall call(stack, types);
  const Arguments& arguments = call.arguments();
  LocalShare problem{.input = call.take_required(input_slot, "input"),
                     .weight = call.take_required(weight_slot, "weight"),
                     .output = call.take_required(output_slot, "output"),
                     .window = window_of(arguments.list(4)),
                     .mode = arguments.number(5) != 0 ? Mode::convolution : Mode::correlation};
  const Dims sizes = local_share_output_sizes(problem.input.sizes, problem.weight.sizes, problem.window);
  OwnedTensor result;
  if (arguments.number(3) == input_slot) {
    problem.pass = Pass::grad_input;
    result = call.make(input_slot, problem.input = dense_in_layout_of(problem.input, problem.input.sizes));
  } else if (arguments.number(3) == weight_slot) {
    problem.pass = Pass::grad_weight;
    result = call.make(weight_slot, problem.weight = View::dense(problem.weight.dtype, problem.weight.sizes));
  } else {
    result = call.make(output_slot, problem.output = dense_in_layout_of(problem.input, sizes));
  }
  call.run(problem);
  stack[0] = box(std::move(result));
}

// Its tensors have their channels first, as the problem's views do, and the result has them last in memory.
void fused_wgrad(Boxed* stack, std::uint64_t /*arguments*/, std::uint64_t /*results*/) {
  // x, dy, scale, bias, dw0, kernel, steps, alpha, beta, in_float32
  static constexpr std::array types{tensor, tensor, tensor, tensor, optional_tensor,
                                    list,   list,   number, number, number};
  OperatorCall call(stack, types);
  const Arguments& arguments = call.arguments();
  FusedWgrad problem{.input = call.take_required(input_slot, "x"),
                     .output = call.take_required(output_slot, "dy"),
                     .scale = call.take_required(scale_slot, "scale"),
                     .bias = call.take_required(bias_slot, "bias"),
                     .previous = call.take(previous_slot, "dw0"),
                     .window = window_of(arguments.list(6)),
                     .alpha = arguments.real(7),
                     .beta = arguments.real(8)};
  const std::vector<Int> taps = arguments.list(5);
  problem.weight =
      View::dense(arguments.number(9) != 0 ? DType::float32 : problem.input.dtype,
                  {problem.output.sizes[1], problem.input.sizes[1], taps.at(0), taps.at(1)}, Layout::channels_last);
  OwnedTensor result = call.make(weight_slot, problem.weight);
  call.run(problem);
  stack[0] = box(std::move(result));
}

}  // namespace

void install_mixing_kernels() {
  install_kernels({{"_local_share", noted<local_share>}, {"_fused_wgrad", noted<fused_wgrad>}});
}

}  // namespace chanwise::torch
