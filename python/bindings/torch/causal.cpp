#include <array>
#include <utility>

#include "ops/depthwise/causal/problem.h"
#include "torch/kernels.h"
#include "torch/operator_call.h"

namespace chanwise::torch {
namespace {

using namespace depthwise;
using namespace depthwise::causal;
using enum Type;

// Every schema ends with the activation.
Activation activation_of(const OperatorCall& call) {
  const Arguments& arguments = call.arguments();
  return Word{"activation", arguments.string(arguments.size() - 1)}.one_of<Activation>(activation_names);
}

Causal convolution_of(OperatorCall& call, bool forward) {
  return {.input = call.take_required(input_slot, "input"),
          .weight = call.take_required(weight_slot, "weight"),
          .output = call.take_required(output_slot, "output", forward),
          .bias = call.take(bias_slot, "bias"),
          .initial_states = call.take(initial_states_slot, "initial_states"),
          .final_states = call.take(final_states_slot, "final_states", forward),
          .seq_idx = call.take(seq_idx_slot, "seq_idx"),
          .cu_seqlens = call.take(cu_seqlens_slot, "cu_seqlens"),
          .activation = activation_of(call)};
}

void forward(Boxed* stack, std::uint64_t /*arguments*/, std::uint64_t /*results*/) {
  static constexpr std::array types{tensor,          tensor,          tensor,          optional_tensor, optional_tensor,
                                    optional_tensor, optional_tensor, optional_tensor, string};
  OperatorCall call(stack, types);
  call.run(convolution_of(call, true));
}

void backward(Boxed* stack, std::uint64_t /*arguments*/, std::uint64_t /*results*/) {
  static constexpr std::array types{tensor,          tensor,          tensor,          optional_tensor, optional_tensor,
                                    optional_tensor, optional_tensor, optional_tensor, tensor,          tensor,
                                    optional_tensor, optional_tensor, string};
  OperatorCall call(stack, types);
  Causal problem = convolution_of(call, false);
  problem.gradients = {.input = call.take_required(grad_input_slot, "grad_input", true),
                       .weight = call.take_required(grad_weight_slot, "grad_weight", true),
                       .bias = call.take(grad_bias_slot, "grad_bias", true),
                       .initial_states = call.take(grad_initial_states_slot, "grad_initial_states", true)};
  call.run(problem);
}

// A tensor without a step axis holds one step.
View with_step_axis(const View& view) { return view.sizes.size() == 2 ? with_axis(view, 2) : view; }

void update(Boxed* stack, std::uint64_t /*arguments*/, std::uint64_t /*results*/) {
  static constexpr std::array types{tensor, tensor, optional_tensor, tensor, optional_tensor, optional_tensor, string};
  OperatorCall call(stack, types);
  const View input = call.take_required(input_slot, "input");
  const bool channels_last = input.sizes.size() == 3 && input.strides[1] < input.strides[2];
  const View output =
      View::dense(input.dtype, input.sizes, channels_last ? Layout::channels_last : Layout::channels_first);
  OwnedTensor result = call.make(output_slot, output);
  call.run(CausalUpdate{.input = with_step_axis(input),
                        .weight = call.take_required(weight_slot, "weight"),
                        .output = with_step_axis(output),
                        .bias = call.take(bias_slot, "bias"),
                        .state = call.take_required(state_slot, "state", true),
                        .cache_seqlens = call.take(cache_seqlens_slot, "cache_seqlens"),
                        .state_indices = call.take(state_indices_slot, "state_indices"),
                        .activation = activation_of(call)});
  stack[0] = box(std::move(result));
}

}  // namespace

void install_causal_kernels() {
  install_kernels({{"_causal_conv_into", noted<forward>},
                   {"_causal_conv_grad_into", noted<backward>},
                   {"_causal_conv_update", noted<update>}});
}

}  // namespace chanwise::torch
