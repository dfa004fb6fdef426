#include <array>
#include <string>
#include <utility>
#include <vector>

#include "core/line.h"
#include "ops/depthwise/problem.h"
#include "torch/kernels.h"
#include "torch/operator_call.h"

namespace chanwise::torch {
namespace {

using namespace depthwise;
using enum Type;

// `SAME`, in python/chanwise/torch/_depthwise.py.
constexpr Int same_padding = -1;

void read_regions(OperatorCall& call, Depthwise& problem) {
  if (const auto labels = call.take(input_labels_slot, "input_labels")) {
    problem.regions = {*labels, call.take_required(output_labels_slot, "output_labels")};
  }
}

// Reads the window and the form, from `index` on, into a problem that has its input and weight. Returns the sizes of
// the output.
Dims read_form(const Arguments& arguments, std::size_t index, Depthwise& problem) {
  Window& window = problem.window;
  Dims output_padding;
  const std::array fields{&window.stride, &window.dilation, &window.pad_before, &window.pad_after, &output_padding};
  const std::vector<Int> numbers = arguments.list(index);
  for (std::size_t at = 0; at < numbers.size(); ++at) fields[at % fields.size()]->push_back(numbers[at]);
  if (!window.pad_before.empty() && window.pad_before[0] == same_padding) {
    window = with_same_padding(problem.input.sizes, problem.weight.sizes, {window.stride, window.dilation, {}, {}});
  }
  const Word form{"form", arguments.string(index + 1)};
  problem.transposed = form.value == "transposed";
  if (!problem.transposed) problem.padding_mode = form.one_of<PaddingMode>(padding_mode_names);
  const Dims &input = problem.input.sizes, &filters = problem.weight.sizes;
  return problem.transposed ? depthwise_transposed_output_sizes(input, filters, window, output_padding)
                            : depthwise_output_sizes(input, filters, window);
}

void forward(Boxed* stack, std::uint64_t /*arguments*/, std::uint64_t /*results*/) {
  // x, w, bias, residual, two label maps, window, form, activation, alpha, beta, gamma, derivative
  static constexpr std::array types{tensor,          tensor, optional_tensor, optional_tensor, optional_tensor,
                                    optional_tensor, list,   string,          string,          number,
                                    number,          number, number};
  OperatorCall call(stack, types);
  const Arguments& arguments = call.arguments();
  Depthwise problem{
      .input = call.take_required(input_slot, "input"),
      .weight = call.take_required(weight_slot, "weight"),
      .bias = call.take(bias_slot, "bias"),
      .residual = call.take(residual_slot, "residual"),
      .epilogue = {.activation = Word{"activation", arguments.string(8)}.one_of<Activation>(activation_names),
                   .alpha = arguments.real(9),
                   .beta = arguments.real(10),
                   .gamma = arguments.real(11),
                   .derivative = arguments.number(12) != 0}};
  if (problem.input.dtype == DType::int8)
    throw InvalidArgument("input must have a floating-point dtype; for int8 there is quantized_depthwise");
  read_regions(call, problem);
  problem.output = dense_in_layout_of(problem.input, read_form(arguments, 6, problem));
  OwnedTensor y = call.make(output_slot, problem.output);
  call.run(problem);
  stack[0] = box(std::move(y));
}

void quantized(Boxed* stack, std::uint64_t /*arguments*/, std::uint64_t /*results*/) {
  // x, w, bias, residual, w_scales, window, form, activation, four scales, gives_sums
  static constexpr std::array types{tensor, tensor, optional_tensor, optional_tensor, optional_tensor, list,  string,
                                    string, number, number,          number,          number,          number};
  OperatorCall call(stack, types);
  const Arguments& arguments = call.arguments();
  Depthwise problem{
      .input = call.take_required(input_slot, "x"),
      .weight = call.take_required(weight_slot, "w"),
      .bias = call.take(bias_slot, "bias"),
      .residual = call.take(residual_slot, "residual"),
      .epilogue = {.activation = Word{"activation", arguments.string(7)}.one_of<Activation>(activation_names)},
      .quantization = {arguments.real(8), arguments.real(9), arguments.real(10), arguments.real(11),
                       call.take(weight_scales_slot, "w_scale")}};
  const Dims sizes = read_form(arguments, 5, problem);
  problem.output =
      View::dense(arguments.number(12) != 0 ? DType::int32 : DType::int8, sizes, layout_like(problem.input));
  OwnedTensor y = call.make(output_slot, problem.output);
  call.run(problem);
  stack[0] = box(std::move(y));
}

void grad_input(Boxed* stack, std::uint64_t /*arguments*/, std::uint64_t /*results*/) {
  // dy, w, x, two label maps, window, form
  static constexpr std::array types{tensor, tensor, tensor, optional_tensor, optional_tensor, list, string};
  OperatorCall call(stack, types);
  Depthwise problem{.pass = Pass::grad_input};
  problem.output = call.take_required(output_slot, "output");
  problem.weight = call.take_required(weight_slot, "weight");
  const View x = call.take_required(input_slot, "input");
  problem.input = dense_in_layout_of(x, x.sizes);
  read_regions(call, problem);
  read_form(call.arguments(), 5, problem);
  OwnedTensor dx = call.make(input_slot, problem.input);
  call.run(problem);
  stack[0] = box(std::move(dx));
}

void grad_weight(Boxed* stack, std::uint64_t /*arguments*/, std::uint64_t /*results*/) {
  // x, dy, w, two label maps, window, form, with_bias
  static constexpr std::array types{tensor, tensor, tensor, optional_tensor, optional_tensor, list, string, number};
  OperatorCall call(stack, types);
  const Arguments& arguments = call.arguments();
  Depthwise problem{.pass = Pass::grad_weight};
  problem.input = call.take_required(input_slot, "input");
  problem.output = call.take_required(output_slot, "output");
  call.take(weight_slot, "weight");
  OwnedTensor dw = call.put(weight_slot, allocate_like(arguments.tensor(2)));
  const Device device = device_of(arguments.tensor(0));
  problem.weight = view_of(dw.get(), device);
  read_regions(call, problem);
  read_form(call.arguments(), 5, problem);
  if (arguments.number(7) != 0) problem.bias = View::dense(problem.weight.dtype, {problem.weight.sizes[0]});
  OwnedTensor dbias =
      problem.bias ? call.make(bias_slot, *problem.bias) : allocate(View::dense(problem.weight.dtype, {0}), device);
  call.run(problem);
  stack[0] = box(std::move(dw));
  stack[1] = box(std::move(dbias));
}

}  // namespace

void install_depthwise_kernels() {
  install_kernels({{"_depthwise_conv", noted<forward>},
                   {"_quantized_depthwise", noted<quantized>},
                   {"_depthwise_conv_grad_input", noted<grad_input>},
                   {"_depthwise_conv_grad_weight", noted<grad_weight>}});
}

}  // namespace chanwise::torch
