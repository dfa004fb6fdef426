#include "torch/convolution.h"

#include <algorithm>
#include <array>
#include <optional>
#include <stdexcept>
#include <utility>
#include <vector>

#include "core/view.h"
#include "plan/choice.h"
#include "plan/counters.h"
#include "plan/forecast.h"
#include "torch/arguments.h"
#include "torch/layout.h"

namespace chanwise::torch {
namespace {

// The arguments that the two operators share.
struct Call {
  TensorHandle input;
  TensorHandle weight;
  std::vector<Int> stride;
  std::vector<Int> padding;
  std::vector<Int> dilation;
  bool transposed;
  std::vector<Int> output_padding;
  Int groups;
  Device device;
};

// `first` is the index of the input. In both schemas the weight and something about the bias follow, then the options.
Call call_of(const Arguments& arguments, std::size_t first) {
  return {.input = arguments.tensor(first),
          .weight = arguments.tensor(first + 1),
          .stride = arguments.list(first + 3),
          .padding = arguments.list(first + 4),
          .dilation = arguments.list(first + 5),
          .transposed = arguments.number(first + 6) != 0,
          .output_padding = arguments.list(first + 7),
          .groups = arguments.number(first + 8),
          .device = device_of(arguments.tensor(first))};
}

const StockKernels& stock_kernels(const Call& call) { return call.device.is_gpu() ? abi().cuda : abi().cpu; }

// Where an output padding is as large as the stride, PyTorch leaves cuDNN, and with it the layout that we predict.
bool has_usual_output_padding(const Call& call) {
  const std::vector<Int>& extras = call.output_padding;
  if (call.transposed && extras.empty()) return false;
  for (std::size_t axis = 0; axis < extras.size(); ++axis) {
    const Int limit = call.transposed ? call.stride[std::min(axis, call.stride.size() - 1)] : 1;
    if (extras[axis] < 0 || extras[axis] >= limit) return false;
  }
  return true;
}

// Empty tensors and empty lists are left to PyTorch, which rejects some that chanwise would accept.
bool is_depthwise(const Call& call) {
  const std::span<const Int> sizes = sizes_of(call.input);
  return sizes.size() >= 3 && sizes[1] == call.groups && std::ranges::count(sizes, 0) == 0 && !call.stride.empty() &&
         !call.padding.empty() && !call.dilation.empty() && has_usual_output_padding(call);
}

// A transposed convolution's weight is (C, M, K...) in PyTorch, and (C*M, 1, K...) here.
View filters_of(const Call& call, View weight) {
  if (!call.transposed) return weight;
  const Int multiplier = weight.sizes[1];
  if (weight.sizes.size() < 3 || weight.sizes[0] != call.groups ||
      (multiplier > 1 && call.groups > 1 && weight.strides[0] != multiplier * weight.strides[1])) {
    throw InvalidArgument("the filters are not evenly spaced");
  }
  if (multiplier > 1) weight.strides[0] = weight.strides[1];
  weight.sizes[0] *= multiplier;
  weight.sizes[1] = 1;
  return weight;
}

struct Taken {
  Depthwise problem;
  View result;  // the output or the gradient, as PyTorch would shape it and lay it out
  double estimate_us = 0;
};

// One pass, if we should run it. `other` is the bias of the forward pass, which may be null, or the output's gradient.
std::optional<Taken> pass_to_take(const Call& call, Pass pass, TensorHandle other, bool grad_bias = false) try {
  if (!is_depthwise(call)) return std::nullopt;
  const View weight = view_of(call.weight, call.device);
  Taken taken{.problem = {.pass = pass,
                          .input = view_of(call.input, call.device),
                          .weight = filters_of(call, weight),
                          .window = {Dims(call.stride), Dims(call.dilation), Dims(call.padding), Dims(call.padding)},
                          .transposed = call.transposed}};
  auto& [problem, result, estimate_us] = taken;
  if (weight.dtype != problem.input.dtype || !is_floating(weight.dtype)) return std::nullopt;
  const Layout layout = predicted_layout(problem.input, weight, call.device);
  const auto dense = [&](const Dims& sizes) { return View::dense(weight.dtype, sizes, layout); };

  if (pass == Pass::forward) {
    const Dims& input = problem.input.sizes;
    const Dims& filters = problem.weight.sizes;
    problem.output = result = dense(
        call.transposed ? depthwise_transposed_output_sizes(input, filters, problem.window, Dims(call.output_padding))
                        : depthwise_output_sizes(input, filters, problem.window));
    if (other != nullptr) problem.bias = view_of(other, call.device);
    if (problem.bias && problem.bias->sizes.size() != 1) return std::nullopt;  // an error in PyTorch
  } else if (pass == Pass::grad_input) {
    problem.output = view_of(other, call.device);
    problem.input = result = dense(problem.input.sizes);
  } else {
    problem.output = view_of(other, call.device);
    result = dense(weight.sizes);
    problem.weight = filters_of(call, result);
    if (grad_bias) problem.bias = dense({problem.weight.sizes[0]});
  }
  const Options options = current_options();
  const Forecast expected = forecast(problem, call.device, options);
  estimate_us = expected.estimate_us;
  if (expected.fast || keeps_invariance(problem, options) || take_slow_problems) return taken;
  return std::nullopt;
} catch (const InvalidArgument&) {
  return std::nullopt;  // PyTorch may know what to do with it, and if not, the user gets the error that they know
}

struct Gradients {
  OwnedTensor input;
  OwnedTensor weight;
  OwnedTensor bias;
};

// Whether each of the three gradients is still to be computed.
using Mask = std::array<std::int32_t, 3>;

// The two passes as one, if each gradient will lie like its operand and that is faster.
std::optional<Depthwise> joined(const Taken& input, const Taken& weight, Device device) {
  Depthwise both = weight.problem;
  if (!lie_alike(both.input, input.problem.input) || !lie_alike(both.weight, input.problem.weight)) return std::nullopt;
  both.pass = Pass::backward;
  both.weight = input.problem.weight;  // whose alignment holds for the new gradient too
  const Forecast expected = forecast(both, device, current_options());
  if (expected.fast && expected.estimate_us < input.estimate_us + weight.estimate_us) return both;
  return std::nullopt;
}

// Computes the gradients that we have a fast kernel for, and takes them off the mask.
Gradients take_gradients(const Call& call, TensorHandle grad_output, Mask& mask) {
  auto& [wants_input, wants_weight, wants_bias] = mask;
  const auto input = wants_input ? pass_to_take(call, Pass::grad_input, grad_output) : std::nullopt;
  const auto weight = wants_weight ? pass_to_take(call, Pass::grad_weight, grad_output, wants_bias != 0) : std::nullopt;
  Gradients gradients;
  if (!input && !weight) return gradients;
  if (input) {
    gradients.input = allocate(input->result, call.device);
    wants_input = 0;
  }
  if (weight) {
    gradients.weight = allocate(weight->result, call.device);
    if (weight->problem.bias) gradients.bias = allocate(*weight->problem.bias, call.device);
    wants_weight = wants_bias = 0;
  }

  const auto address = [](const OwnedTensor& tensor) { return tensor ? data_of(tensor.get()) : nullptr; };
  void* const x = data_of(call.input);
  void* const w = data_of(call.weight);
  void* const dy = data_of(grad_output);
  if (const auto both = input && weight ? joined(*input, *weight, call.device) : std::nullopt) {
    run(*both, call.device,
        {x, w, dy, address(gradients.bias), nullptr, address(gradients.input), address(gradients.weight)});
    return gradients;
  }
  if (input) run(input->problem, call.device, {address(gradients.input), w, dy});
  if (weight) run(weight->problem, call.device, {x, address(gradients.weight), dy, address(gradients.bias)});
  return gradients;
}

// The C interface reduces an exception to a status. So we have the call repeated by an operator that
// python/chanwise/torch/_override.py defines, which catches the exception and returns its text.
void raise_if_failed(Status status, Arguments& arguments, const char* repeater) {
  if (status != 0) throw std::runtime_error(arguments.give_to(repeater));
}

}  // namespace

void count_hand_back() {
  static auto& tally = counter("torch");
  tally.fetch_add(1, std::memory_order_relaxed);
}

void convolution(Boxed* stack, std::uint64_t /*arguments*/, std::uint64_t /*results*/) {
  using enum Type;
  // input, weight, bias, stride, padding, dilation, transposed, output_padding, groups
  static constexpr std::array types{tensor, tensor, optional_tensor, list, list, list, number, list, number};
  Arguments arguments(stack, types);
  const Call call = call_of(arguments, 0);
  TensorHandle bias = arguments.tensor(2);

  if (const auto taken = pass_to_take(call, Pass::forward, bias)) {
    OwnedTensor output = allocate(taken->result, call.device);
    run(taken->problem, call.device,
        {data_of(call.input), data_of(call.weight), data_of(output.get()), bias != nullptr ? data_of(bias) : nullptr});
    stack[0] = box(std::move(output));
    return;
  }

  count_hand_back();
  TensorHandle output = nullptr;
  const Status status = stock_kernels(call).convolution(
      call.input, call.weight, bias != nullptr ? &bias : nullptr, call.stride.data(), std::ssize(call.stride),
      call.padding.data(), std::ssize(call.padding), call.dilation.data(), std::ssize(call.dilation), call.transposed,
      call.output_padding.data(), std::ssize(call.output_padding), call.groups, &output);
  raise_if_failed(status, arguments, "chanwise::_error_of_convolution");
  stack[0] = box(OwnedTensor(output));
}

void convolution_backward(Boxed* stack, std::uint64_t /*arguments*/, std::uint64_t /*results*/) {
  using enum Type;
  // grad_output, input, weight, bias_sizes, stride, padding, dilation, transposed, output_padding, groups, output_mask
  static constexpr std::array types{tensor, tensor, tensor, optional_list, list, list,
                                    list,   number, list,   number,        list};
  Arguments arguments(stack, types);
  const TensorHandle grad_output = arguments.tensor(0);
  const Call call = call_of(arguments, 1);
  const std::vector<Int> wanted = arguments.list(10);
  Mask mask{wanted.at(0) != 0, wanted.at(1) != 0, wanted.at(2) != 0};

  Gradients gradients = take_gradients(call, grad_output, mask);
  const std::array slots{&gradients.input, &gradients.weight, &gradients.bias};

  if (mask != Mask{}) {
    count_hand_back();
    const std::vector<Int> bias_sizes = arguments.list(3);
    const Int* bias_sizes_data = bias_sizes.data();
    std::array<TensorHandle, 3> rest{};
    const Status status = stock_kernels(call).convolution_backward(
        grad_output, call.input, call.weight, bias_sizes.empty() ? nullptr : &bias_sizes_data, std::ssize(bias_sizes),
        call.stride.data(), std::ssize(call.stride), call.padding.data(), std::ssize(call.padding),
        call.dilation.data(), std::ssize(call.dilation), call.transposed, call.output_padding.data(),
        std::ssize(call.output_padding), call.groups, mask.data(), std::ssize(mask), &rest[0], &rest[1], &rest[2]);
    raise_if_failed(status, arguments, "chanwise::_error_of_convolution_backward");
    for (std::size_t index = 0; index < rest.size(); ++index) {
      OwnedTensor gradient(rest[index]);
      if (!*slots[index]) *slots[index] = std::move(gradient);
    }
  }
  for (std::size_t index = 0; index < slots.size(); ++index) stack[index] = box(std::move(*slots[index]));
}

}  // namespace chanwise::torch
