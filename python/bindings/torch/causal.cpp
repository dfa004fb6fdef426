#include "torch/causal.h"

#include <array>
#include <optional>
#include <string>
#include <utility>

#include "ops/depthwise/causal/problem.h"
#include "torch/arguments.h"

namespace chanwise::torch {
namespace {

using namespace depthwise;
using namespace depthwise::causal;
using enum Type;

// Turns an operator's tensors into views, and collects their addresses.
class Call {
 public:
  Call(const Boxed* stack, std::span<const Type> types)
      : arguments_(stack, types),
        device_(device_of(arguments_.tensor(0))),
        activation_(arguments_.number(types.size() - 1) != 0 ? Activation::silu : Activation::identity) {}

  [[nodiscard]] Activation activation() const { return activation_; }

  /// The next argument.
  std::optional<View> take(Slot slot, const char* name, bool written = false) try {
    const TensorHandle tensor = arguments_.tensor(taken_++);
    if (tensor == nullptr) return std::nullopt;
    operands_[slot] = written ? mutable_data_of(tensor) : data_of(tensor);
    return view_of(tensor, device_);
  } catch (const InvalidArgument& error) {
    throw InvalidArgument(std::string(name) + ": " + error.what());
  }

  OwnedTensor make(Slot slot, const View& view) {
    OwnedTensor tensor = allocate(view, device_);
    operands_[slot] = data_of(tensor.get());
    return tensor;
  }

  void run(const Problem& problem) const { torch::run(problem, device_, operands_); }

 private:
  Arguments arguments_;
  Device device_;
  Activation activation_;
  std::size_t taken_ = 0;
  Operands operands_{};
};

// For an argument that the schema does not let be absent.
View required(const std::optional<View>& view) { return view.value_or(View{}); }

Causal convolution_of(Call& call, bool forward) {
  return {.input = required(call.take(input_slot, "input")),
          .weight = required(call.take(weight_slot, "weight")),
          .output = required(call.take(output_slot, "output", forward)),
          .bias = call.take(bias_slot, "bias"),
          .initial_states = call.take(initial_states_slot, "initial_states"),
          .final_states = call.take(final_states_slot, "final_states", forward),
          .seq_idx = call.take(seq_idx_slot, "seq_idx"),
          .cu_seqlens = call.take(cu_seqlens_slot, "cu_seqlens"),
          .activation = call.activation()};
}

void forward(Boxed* stack, std::uint64_t /*arguments*/, std::uint64_t /*results*/) {
  static constexpr std::array types{tensor,          tensor,          tensor,          optional_tensor, optional_tensor,
                                    optional_tensor, optional_tensor, optional_tensor, number};
  Call call(stack, types);
  call.run(convolution_of(call, true));
}

void backward(Boxed* stack, std::uint64_t /*arguments*/, std::uint64_t /*results*/) {
  static constexpr std::array types{tensor,          tensor,          tensor,          optional_tensor, optional_tensor,
                                    optional_tensor, optional_tensor, optional_tensor, tensor,          tensor,
                                    optional_tensor, optional_tensor, number};
  Call call(stack, types);
  Causal problem = convolution_of(call, false);
  problem.gradients = {.input = required(call.take(grad_input_slot, "grad_input", true)),
                       .weight = required(call.take(grad_weight_slot, "grad_weight", true)),
                       .bias = call.take(grad_bias_slot, "grad_bias", true),
                       .initial_states = call.take(grad_initial_states_slot, "grad_initial_states", true)};
  call.run(problem);
}

// A tensor without a step axis holds one step.
View with_step_axis(View view) {
  if (view.sizes.size() == 2) {
    view.sizes.push_back(1);
    view.strides.push_back(1);
  }
  return view;
}

void update(Boxed* stack, std::uint64_t /*arguments*/, std::uint64_t /*results*/) {
  static constexpr std::array types{tensor, tensor, optional_tensor, tensor, optional_tensor, optional_tensor, number};
  Call call(stack, types);
  const View input = required(call.take(input_slot, "input"));
  const bool channels_last = input.sizes.size() == 3 && input.strides[1] < input.strides[2];
  const View output =
      View::dense(input.dtype, input.sizes, channels_last ? Layout::channels_last : Layout::channels_first);
  OwnedTensor result = call.make(output_slot, output);
  call.run(CausalUpdate{.input = with_step_axis(input),
                        .weight = required(call.take(weight_slot, "weight")),
                        .output = with_step_axis(output),
                        .bias = call.take(bias_slot, "bias"),
                        .state = required(call.take(state_slot, "state", true)),
                        .cache_seqlens = call.take(cache_seqlens_slot, "cache_seqlens"),
                        .state_indices = call.take(state_indices_slot, "state_indices"),
                        .activation = call.activation()});
  stack[0] = box(std::move(result));
}

}  // namespace

void install_causal_kernels() {
  for (const char* key : {"CPU", "CUDA"}) {
    LibraryHandle library = nullptr;  // never deleted, which keeps its registrations
    check(abi().new_library("chanwise", key, "chanwise", 0, &library));
    check(abi().library_impl(library, "_causal_conv", forward, abi_version));
    check(abi().library_impl(library, "_causal_conv_backward", backward, abi_version));
    check(abi().library_impl(library, "_causal_conv_update", update, abi_version));
  }
}

}  // namespace chanwise::torch
