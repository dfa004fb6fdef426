#include "torch/layout.h"

#include <algorithm>

#include "core/view.h"

namespace chanwise::torch {
namespace {

using enum Layout;

// Whether PyTorch would suggest a channels-last format for a non-empty tensor: taken in the order channels, spatial
// axes from the last, batch, each axis steps past the one before. Where only the batch axis extends, it would not.
bool looks_last(const View& view) {
  if (view.strides[1] == 0) return false;
  std::int64_t reach = view.strides[1] * view.sizes[1];
  for (std::size_t axis = view.sizes.size() - 1; axis > 1; --axis) {
    if (view.strides[axis] < reach) return false;
    reach = view.strides[axis] * view.sizes[axis];
  }
  return view.strides[0] >= reach && reach != view.strides[1];
}

Layout last_if(bool condition) { return condition ? channels_last : channels_first; }

// As `Tensor::contiguous`, which leaves a tensor as it is if only the strides of its axes of size 1 would change.
View contiguous(const View& view, Layout layout) {
  const View copy = View::dense(view.dtype, view.sizes, layout);
  for (std::size_t axis = 0; axis < view.sizes.size(); ++axis) {
    if (view.sizes[axis] > 1 && view.strides[axis] != copy.strides[axis]) return copy;
  }
  return view;
}

// As `Tensor::unsqueeze(2)`, by which PyTorch makes a signal an image.
View as_image(View view) {
  const auto& [sizes, strides] = std::pair(view.sizes, view.strides);
  view.sizes = {sizes[0], sizes[1], 1, sizes[2]};
  view.strides = {strides[0], strides[1], sizes[2] * strides[2], strides[2]};
  return view;
}

bool is_one_pixel(const View& view) { return element_count(view.sizes) == view.sizes[0] * view.sizes[1]; }

// A tensor of this shape, of which nothing will be read.
OwnedTensor stand_in(TensorHandle tensor, const View& view) {
  TensorHandle other = nullptr;
  check(abi().reinterpret_tensor(tensor, std::ssize(view.sizes), view.sizes.begin(), view.strides.begin(), 0, &other));
  return OwnedTensor(other);
}

// cuDNN and MIOpen look at the operands again after each copy, and go channels-last if one of a pass's two looks so.
// The output's gradient is first given the layout of the input: by `contiguous` if transposed, and otherwise by `to`.
Layouts of_cudnn(const View& input, const View& weight, const View& output, bool transposed, bool wants_grad_weight) {
  const bool x = looks_last(contiguous(input, channels_last));
  const bool w = looks_last(weight);
  const Layout given = last_if(wants_grad_weight ? x : looks_last(input));
  const bool dy = looks_last(transposed                             ? contiguous(output, given)
                             : last_if(looks_last(output)) == given ? output
                                                                    : View::dense(output.dtype, output.sizes, given));
  return {.output = last_if(x || w), .grad_input = last_if(dy || w), .grad_weight = last_if(dy || x)};
}

// PyTorch's own CPU kernels take one channel at a time, and what a single pixel of one looks like is a matter of
// chance. The weight's gradient goes by the weight alone, except in the kernel for dilation.
Layouts of_channel_loop(const Convolution& call, const View& input, const View& weight, const View& output) {
  if (input.sizes[1] == 1 || is_one_pixel(input) || is_one_pixel(output)) return {};
  const bool is_dilated = !call.transposed && std::ranges::max(call.dilation) > 1;
  return {.output = channels_last,
          .grad_input = channels_last,
          .grad_weight = last_if(is_dilated || looks_last(contiguous(weight, channels_last)))};
}

}  // namespace

Layouts predicted_layouts(const Convolution& call, View input, View weight, View output, bool wants_grad_weight) {
  const bool is_signal = input.sizes.size() == 3;
  if (is_signal) {
    input = as_image(contiguous(input, channels_first));
    weight = as_image(weight);
    output = as_image(output);
  }
  constexpr Layouts all_first{channels_first, channels_first, channels_first};
  if (!looks_last(input) && !looks_last(weight)) {
    // The gradient of a single pixel or channel can still turn cuDNN.
    const bool may_turn = call.device.is_gpu() && call.transposed && looks_last(contiguous(output, channels_first));
    return may_turn ? Layouts{} : all_first;
  }

  const Backend backend =
      is_signal ? native::backend_of(call, stand_in(call.input, input).get(), stand_in(call.weight, weight).get())
                : native::backend_of(call, call.input, call.weight);
  if (backend.is_onednn) return {backend.layout, backend.layout, backend.layout};
  if (backend.layout == channels_last) {
    return call.device.is_gpu() ? of_cudnn(input, weight, output, call.transposed, wants_grad_weight)
                                : of_channel_loop(call, input, weight, output);
  }
  // NNPACK knows no channels-last, but leaves its gradients to the loop over channels, which does.
  return call.device.is_gpu() || input.sizes.size() == 5 ? all_first : Layouts{.output = channels_first};
}

}  // namespace chanwise::torch
