// With its statistics known, a batch norm is a scale and a bias for each channel. Those and a ReLU are a causal
// convolution of one tap, whose backward pass gives the two sums that the norm's gradient needs.
#include <array>
#include <utility>

#include "core/view.h"
#include "ops/depthwise/causal/problem.h"
#include "ops/depthwise/problem.h"
#include "ops/norm/steps.h"
#include "runtime/gpu/runtime.h"
#include "torch/kernels.h"
#include "torch/operator_call.h"

namespace chanwise::torch {
namespace {

namespace causal = depthwise::causal;
using enum Type;

// The first argument is the input, which settles what all others must be.
class NormCall {
 public:
  NormCall(const Boxed* stack, std::span<const Type> types)
      : arguments(stack, types),
        device_(device_of(arguments.tensor(0))),
        input_(view_of(arguments.tensor(0), device_)) {
    if (input_.sizes.size() != 4 || element_count(input_.sizes) == 0 || !is_floating(input_.dtype)) {
      throw InvalidArgument("input must be batch x channels x height x width, not empty, of a floating-point dtype");
    }
    image = dense_in_layout_of(input_, input_.sizes);
    sums = View::dense(input_.dtype == DType::float64 ? input_.dtype : DType::float32, {input_.sizes[1]});
    moments = View::dense(sums.dtype, {2, input_.sizes[1]});
  }

  /// The address of an argument, which must be laid out as the dense view.
  [[nodiscard]] void* take(std::size_t index, const char* name, const View& dense) const {
    const View given = view_of(arguments.tensor(index), device_);
    expect({.name = name, .view = &given}, dense.dtype, dense.sizes);
    if (!lie_alike(given, dense)) throw InvalidArgument(std::string(name) + " must be dense");
    return data_of(arguments.tensor(index));
  }

  [[nodiscard]] OwnedTensor make(const View& view) const { return allocate(view, device_); }

  [[nodiscard]] norm::Channels channels(double epsilon) const {
    const Dims& sizes = image.sizes;
    return {.count = sizes[1], .epsilon = epsilon, .values = static_cast<double>(sizes[0] * sizes[2] * sizes[3])};
  }

  [[nodiscard]] norm::Matrix matrix() const {
    const Dims& sizes = image.sizes;
    const Int pixels = sizes[2] * sizes[3];
    if (layout_like(image) == Layout::channels_last) return {.rows = sizes[0] * pixels, .columns = sizes[1]};
    return {.rows = sizes[0], .columns = sizes[1] * pixels, .run = pixels};
  }

  /// An image's pixels in a row or, with the channels last, those of the whole batch.
  [[nodiscard]] View signal_at(const void* data) const {
    const Dims& sizes = image.sizes;
    const Layout layout = layout_like(image);
    const Int images = layout == Layout::channels_last ? sizes[0] : 1;
    return at(
        View::dense(image.dtype,
                    {layout == Layout::channels_last ? 1 : sizes[0], sizes[1], images * sizes[2] * sizes[3]}, layout),
        data);
  }

  [[nodiscard]] Causal rectifier(const Operands& operands) const {
    return {.input = signal_at(operands[depthwise::input_slot]),
            .weight = at(View::dense(sums.dtype, {sums.sizes[0], 1}), operands[depthwise::weight_slot]),
            .output = signal_at(operands[depthwise::output_slot]),
            .bias = at(sums, operands[depthwise::bias_slot]),
            .activation = Activation::relu};
  }

  void run(const Problem& problem, const Operands& operands) const { torch::run(problem, device_, operands); }
  void run(const Schedule& schedule, const Operands& operands) const {
    if (device_.kind == Device::Kind::cpu) return schedule.on_host(operands);
    gpu::Program(device_, schedule.launches).run(operands, nullptr, current_stream(device_));
  }

  const Arguments arguments;
  View image;
  View sums;  // one for each channel
  View moments;

 private:
  static View at(View view, const void* data) {
    view.alignment = alignment_of(data);
    return view;
  }

  Device device_;
  View input_;
};

void* address_of(const OwnedTensor& tensor) { return data_of(tensor.get()); }

void forward(Boxed* stack, std::uint64_t /*arguments*/, std::uint64_t /*results*/) {
  static constexpr std::array types{tensor, tensor, tensor, tensor, tensor, number};
  const NormCall call(stack, types);
  void* const x = call.take(0, "input", call.image);
  std::array results{call.make(call.image), call.make(call.moments), call.make(call.sums), call.make(call.sums)};
  const auto& [t, moments, scale, bias] = results;
  call.run(norm::plan_affine(call.channels(call.arguments.real(5)), call.image.dtype),
           {address_of(moments), address_of(scale), address_of(bias), call.take(1, "mean", call.sums),
            call.take(2, "variance", call.sums), call.take(3, "weight", call.sums), call.take(4, "bias", call.sums)});
  const Operands operands{x, address_of(scale), address_of(t), address_of(bias)};
  call.run(call.rectifier(operands), operands);
  for (OwnedTensor& result : results) *stack++ = box(std::move(result));
}

void backward(Boxed* stack, std::uint64_t /*arguments*/, std::uint64_t /*results*/) {
  static constexpr std::array types{tensor, tensor, tensor, tensor, tensor, number};
  const NormCall call(stack, types);
  void* const x = call.take(0, "input", call.image);
  void* const moments = call.take(2, "moments", call.moments);
  void* const scale = call.take(3, "scale", call.sums);
  std::array results{call.make(call.image), call.make(call.sums), call.make(call.sums)};
  auto& [dx, dgain, dshift] = results;

  Operands operands{x, scale, call.take(1, "gradient", call.image), call.take(4, "bias", call.sums)};
  operands[causal::grad_input_slot] = address_of(dx);
  operands[causal::grad_weight_slot] = address_of(dgain);
  operands[causal::grad_bias_slot] = address_of(dshift);
  Causal problem = call.rectifier(operands);
  problem.gradients = {.input = call.signal_at(address_of(dx)),
                       .weight = View::dense(call.sums.dtype, problem.weight.sizes),
                       .bias = call.sums};
  call.run(problem, operands);

  const OwnedTensor slopes = call.make(call.sums);
  const OwnedTensor offsets = call.make(call.sums);
  call.run(norm::plan_gradients(call.channels(0), call.image.dtype),
           {moments, scale, address_of(dgain), address_of(dshift), address_of(slopes), address_of(offsets)});
  if (call.arguments.number(5) != 0) {
    call.run(norm::plan_correction(call.matrix(), call.image.dtype, alignment_of(x)),
             {address_of(dx), x, address_of(slopes), address_of(offsets)});
  }
  for (OwnedTensor& result : results) *stack++ = box(std::move(result));
}

}  // namespace

void install_norm_relu_kernels() {
  install_kernels({{"_norm_relu", noted<forward>}, {"_norm_relu_grad", noted<backward>}});
}

}  // namespace chanwise::torch
