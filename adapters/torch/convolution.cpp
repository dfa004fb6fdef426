#include "torch/convolution.h"

#include <algorithm>
#include <array>
#include <new>
#include <optional>
#include <utility>
#include <vector>

#include "core/view.h"
#include "plan/counters.h"
#include "plan/forecast.h"
#include "python/options.h"
#include "torch/arguments.h"
#include "torch/kernel.h"
#include "torch/layout.h"
#include "torch/native.h"

namespace chanwise::torch {
namespace {

// `first` is the index of the input. In both schemas the weight and something about the bias follow, then the options.
Convolution call_of(const Arguments& arguments, std::size_t first) {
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

// Empty tensors and odd lists are left to PyTorch, which rejects some that chanwise would accept. Where an output
// padding is as large as the stride, it leaves its usual backends.
bool is_depthwise(const Convolution& call) {
  const std::span<const Int> sizes = sizes_of(call.input);
  if (sizes.size() < 3 || sizes[1] != call.groups || std::ranges::count(sizes, 0) > 0) return false;
  for (const auto* list : {&call.stride, &call.padding, &call.dilation, &call.output_padding}) {
    if (list->size() != 1 && list->size() != sizes.size() - 2) return false;
  }
  for (std::size_t axis = 0; axis < sizes.size() - 2; ++axis) {
    const Int extra = call.output_padding[axis % call.output_padding.size()];
    if (extra < 0 || extra >= (call.transposed ? call.stride[axis % call.stride.size()] : 1)) return false;
  }
  return true;
}

// A transposed convolution's weight is (C, M, K...) in PyTorch, and (C*M, 1, K...) here, if its filters are evenly
// spaced.
std::optional<View> filters_of(const Convolution& call, View weight) {
  if (!call.transposed) return weight;
  const Int multiplier = weight.sizes[1];
  if (weight.sizes.size() < 3 || weight.sizes[0] != call.groups ||
      (multiplier > 1 && call.groups > 1 && weight.strides[0] != multiplier * weight.strides[1])) {
    return std::nullopt;
  }
  if (multiplier > 1) weight.strides[0] = weight.strides[1];
  weight.sizes[0] *= multiplier;
  weight.sizes[1] = 1;
  return weight;
}

// The forward pass of a depthwise call, with a contiguous output and no bias.
std::optional<Depthwise> forward_of(const Convolution& call, const View& weight) {
  const std::optional<View> filters = filters_of(call, weight);
  if (!filters) return std::nullopt;
  Depthwise problem{.input = view_of(call.input, call.device),
                    .weight = *filters,
                    .window = {Dims(call.stride), Dims(call.dilation), Dims(call.padding), Dims(call.padding)},
                    .transposed = call.transposed};
  if (weight.dtype != problem.input.dtype || !is_floating(weight.dtype)) return std::nullopt;
  const Dims& input = problem.input.sizes;
  const Dims sizes = call.transposed ? depthwise_transposed_output_sizes(input, filters->sizes, problem.window,
                                                                         Dims(call.output_padding))
                                     : depthwise_output_sizes(input, filters->sizes, problem.window);
  if (element_count(sizes) == 0) return std::nullopt;
  problem.output = View::dense(weight.dtype, sizes);
  return problem;
}

View laid_out(const View& view, Layout layout) { return View::dense(view.dtype, view.sizes, layout); }

// The pass, if we should run it.
std::optional<Depthwise> if_fast(const Depthwise& problem, Device device, const Options& options = current_options()) {
  return is_fast(problem, device, options) == true ? std::optional(problem) : std::nullopt;
}

// Null unless we have computed it.
OwnedTensor take_output(const Convolution& call, TensorHandle bias, const Switches& switches) {
  if (call.device.is_gpu() && switches.cudnn_enabled != native::cudnn_enabled()) return nullptr;
  const View weight = view_of(call.weight, call.device);
  std::optional<Depthwise> problem = forward_of(call, weight);
  if (!problem) return nullptr;
  if (bias != nullptr) problem->bias = view_of(bias, call.device);
  if (problem->bias && (problem->bias->sizes.size() != 1 || problem->bias->dtype != weight.dtype)) return nullptr;
  const auto layout = predicted_layouts(call, problem->input, weight, problem->output, false).output;
  if (!layout) return nullptr;
  problem->output = laid_out(problem->output, *layout);
  const Options options = python::options_with(switches.allow_tf32);
  if (!if_fast(*problem, call.device, options)) return nullptr;
  if (call.device.is_gpu()) {
    const Wanted wanted{.input = native::needs_gradient(call.input),
                        .weight = native::needs_gradient(call.weight),
                        .only_if_fast = true};
    if (wanted.input || wanted.weight) compile_gradients_ahead(*problem, call.device, options, wanted);
  }
  const std::optional<Plan> plan = plan_if_possible(*problem, call.device, options);
  if (!plan) return nullptr;

  OwnedTensor output = allocate(problem->output, call.device);
  run(*plan, call.device,
      {data_of(call.input), data_of(call.weight), data_of(output.get()), bias != nullptr ? data_of(bias) : nullptr});
  return output;
}

// The two passes as one, if each gradient will lie like its operand and that is faster.
std::optional<Depthwise> joined(const Depthwise& to_input, Depthwise both, Device device) {
  if (!lie_alike(both.input, to_input.input) || !lie_alike(both.weight, to_input.weight)) return std::nullopt;
  both.pass = Pass::backward;
  both.weight = to_input.weight;  // whose alignment holds for the new gradient too
  return joins_gradients(both, device, current_options()) ? std::optional(both) : std::nullopt;
}

// Those of the wanted gradients that we have a fast kernel for.
Gradients take_gradients(const Convolution& call, TensorHandle grad_output, const Mask& mask) {
  const auto [wants_input, wants_weight, wants_bias] = mask;
  const Device device = call.device;
  const View weight = view_of(call.weight, device);
  std::optional<Depthwise> forward = forward_of(call, weight);
  const View output = view_of(grad_output, device);
  if (!forward || output.sizes != forward->output.sizes) return {};
  forward->output = output;
  const Layouts layouts = predicted_layouts(call, forward->input, weight, output, wants_weight);

  std::optional<Depthwise> to_input;
  if (wants_input && layouts.grad_input) {
    Depthwise problem = *forward;
    problem.pass = Pass::grad_input;
    problem.input = laid_out(problem.input, *layouts.grad_input);
    to_input = if_fast(problem, device);
  }
  std::optional<Depthwise> to_weight;
  const View grad_weight = laid_out(weight, layouts.grad_weight.value_or(Layout::channels_first));
  if (const auto filters = filters_of(call, grad_weight); wants_weight && layouts.grad_weight && filters) {
    Depthwise problem = *forward;
    problem.pass = Pass::grad_weight;
    problem.weight = *filters;
    if (wants_bias) problem.bias = View::dense(weight.dtype, {filters->sizes[0]});
    to_weight = if_fast(problem, device);
  }

  const auto both = to_input && to_weight ? joined(*to_input, *to_weight, device) : std::nullopt;
  const auto plan = [&](const Depthwise& problem) { return plan_if_possible(problem, device, current_options()); };
  const auto joint_plan = both ? plan(*both) : std::nullopt;
  const auto input_plan = to_input && !joint_plan ? plan(*to_input) : std::nullopt;
  const auto weight_plan = to_weight && !joint_plan ? plan(*to_weight) : std::nullopt;

  Gradients gradients;
  const auto make = [&](std::size_t index, const View& view) {
    gradients[index] = allocate(view, device);
    return data_of(gradients[index].get());
  };
  const bool takes_weight = to_weight && (joint_plan || weight_plan);
  void* const dx = to_input && (joint_plan || input_plan) ? make(0, to_input->input) : nullptr;
  void* const dw = takes_weight ? make(1, grad_weight) : nullptr;
  void* const dbias = takes_weight && to_weight->bias ? make(2, *to_weight->bias) : nullptr;
  void* const x = data_of(call.input);
  void* const w = data_of(call.weight);
  void* const dy = data_of(grad_output);
  if (joint_plan) run(*joint_plan, device, {x, w, dy, dbias, nullptr, dx, dw});
  if (input_plan) run(*input_plan, device, {dx, w, dy});
  if (weight_plan) run(*weight_plan, device, {x, dw, dy, dbias});
  return gradients;
}

// What `take` computes of a depthwise call. Where it fails, PyTorch may know what to do, and if not, the user gets the
// error that they know.
template <class Take>
auto attempt(const Convolution& call, const Take& take) -> decltype(take()) try {
  if (!override_is_on || !is_depthwise(call)) return {};
  return take();
} catch (const InvalidArgument&) {
  return {};
} catch (const DeviceError&) {
  return {};
} catch (const std::bad_alloc&) {
  return {};
}

}  // namespace

void count_hand_back() {
  static auto& tally = counter("torch");
  tally.fetch_add(1, std::memory_order_relaxed);
}

void convolution(Boxed* stack, std::uint64_t /*arguments*/, std::uint64_t /*results*/) {
  using enum Type;
  // input, weight, bias, stride, padding, dilation, transposed, output_padding, groups, and the switches
  static constexpr std::array types{tensor, tensor, optional_tensor, list,   list,   list,  number,
                                    list,   number, number,          number, number, number};
  const Arguments arguments(stack, types);
  const Convolution call = call_of(arguments, 0);
  TensorHandle bias = arguments.tensor(2);
  const Switches switches{arguments.number(9) != 0, arguments.number(10) != 0, arguments.number(11) != 0,
                          arguments.number(12) != 0};

  OwnedTensor output = attempt(call, [&] { return take_output(call, bias, switches); });
  if (!output) {
    if (override_is_on) count_hand_back();
    output = native::convolution(call, bias, switches);
  }
  stack[0] = box(std::move(output));
}

void convolution_backward(Boxed* stack, std::uint64_t /*arguments*/, std::uint64_t /*results*/) {
  using enum Type;
  // grad_output, input, weight, bias_sizes, stride, padding, dilation, transposed, output_padding, groups, output_mask
  static constexpr std::array types{tensor, tensor, tensor, optional_list, list, list,
                                    list,   number, list,   number,        list};
  const Arguments arguments(stack, types);
  const TensorHandle grad_output = arguments.tensor(0);
  const Convolution call = call_of(arguments, 1);
  const std::vector<Int> wanted = arguments.list(10);
  Mask mask{wanted.at(0) != 0, wanted.at(1) != 0, wanted.at(2) != 0};

  Gradients gradients = attempt(call, [&] { return take_gradients(call, grad_output, mask); });
  for (std::size_t index = 0; index < mask.size(); ++index) mask[index] = mask[index] && !gradients[index];
  if (mask != Mask{}) {
    if (override_is_on) count_hand_back();
    Gradients rest = native::convolution_backward(
        call, grad_output, arguments.has(3) ? std::optional(arguments.list(3)) : std::nullopt, mask);
    for (std::size_t index = 0; index < rest.size(); ++index) {
      if (!gradients[index]) gradients[index] = std::move(rest[index]);
    }
  }
  for (std::size_t index = 0; index < gradients.size(); ++index) stack[index] = box(std::move(gradients[index]));
}

bool install_override() {
  if (!native::has_convolution()) return false;
  install_kernels({{"_convolution", convolution}, {"convolution_backward", convolution_backward}}, "aten");
  return true;
}

}  // namespace chanwise::torch
