// What the kernels of chanwise's own operators share.
#pragma once

#include <initializer_list>
#include <optional>
#include <span>
#include <string>
#include <utility>

#include "runtime/launch.h"
#include "torch/arguments.h"

namespace chanwise::torch {

/// Turns an operator's tensors into views, and collects their addresses. The first one settles the device.
class OperatorCall {
 public:
  OperatorCall(const Boxed* stack, std::span<const Type> types)
      : arguments_(stack, types), device_(device_of(arguments_.tensor(0))) {}

  [[nodiscard]] const Arguments& arguments() const { return arguments_; }

  /// The next argument, which is an optional tensor.
  std::optional<View> take(Slot slot, const char* name, bool written = false);
  /// The same for one that the schema does not let be absent.
  View take_required(Slot slot, const char* name, bool written = false) {
    return take(slot, name, written).value_or(View{});
  }

  /// A new tensor, which becomes the operand in this slot.
  OwnedTensor make(Slot slot, const View& view) { return put(slot, allocate(view, device_)); }
  OwnedTensor put(Slot slot, OwnedTensor tensor);

  void run(const Problem& problem) const { torch::run(problem, device_, operands_); }

 private:
  Arguments arguments_;
  Device device_;
  std::size_t taken_ = 0;
  Operands operands_{};
};

/// The layout of `image`. Compiled code relies on this being the rule of the fake kernels: `is_channels_last`, in
/// python/chanwise/_call.py.
Layout layout_like(const View& image);
inline View dense_in_layout_of(const View& image, const Dims& sizes) {
  return View::dense(image.dtype, sizes, layout_like(image));
}

/// The message of the last InvalidArgument from a `noted` kernel on this thread. Newer releases of PyTorch turn any
/// exception into a RuntimeError, and by this our Python tells which ones were ValueErrors.
inline thread_local std::string last_refusal;

template <BoxedKernel kernel>
void noted(Boxed* stack, std::uint64_t arguments, std::uint64_t results) try {
  kernel(stack, arguments, results);
} catch (const InvalidArgument& error) {
  last_refusal = error.what();
  throw;
}

/// Registers kernels by their operators' names, on the CPU and for CUDA, for the rest of the process.
void install_kernels(std::initializer_list<std::pair<const char*, BoxedKernel>> kernels,
                     const char* space = "chanwise");

}  // namespace chanwise::torch
