#include <array>
#include <utility>
#include <vector>

#include "ops/remap/problem.h"
#include "torch/kernels.h"
#include "torch/operator_call.h"

namespace chanwise::torch {
namespace {

using namespace remap;
using enum Type;

// Makes the operand that the problem writes.
void finish(OperatorCall& call, const auto& problem, Boxed* stack) {
  OwnedTensor result = problem.backward ? call.make(input_slot, problem.input) : call.make(output_slot, problem.output);
  call.run(problem);
  stack[0] = box(std::move(result));
}

template <bool Backward>
void sliding_window(Boxed* stack, std::uint64_t /*arguments*/, std::uint64_t /*results*/) {
  // x, the window's size or the image's, stride, dilation, padding, by_position
  static constexpr std::array types{tensor, list, list, list, list, number};
  OperatorCall call(stack, types);
  const auto pair = [&](std::size_t index) { return Dims(call.arguments().list(index)); };
  SlidingWindow problem{.backward = Backward, .window = {pair(2), pair(3), pair(4), pair(4)}};
  if constexpr (Backward) {
    const View& output = problem.output = call.take_required(output_slot, "input");
    problem.input = dense_in_layout_of(output, {output.sizes[0], output.sizes[1], pair(1)[0], pair(1)[1]});
  } else {
    const View& input = problem.input = call.take_required(input_slot, "input");
    const Dims sizes = sliding_window_output_sizes(input.sizes, pair(1), problem.window);
    const bool by_position = call.arguments().number(5) != 0;
    problem.output = by_position ? dense_windows(input.dtype, sizes, Layout::channels_first, Innermost::positions)
                                 : dense_in_layout_of(input, sizes);
  }
  finish(call, problem, stack);
}

template <bool Backward>
void pad(Boxed* stack, std::uint64_t /*arguments*/, std::uint64_t /*results*/) {
  static constexpr std::array types{tensor, list, list, string, number};  // x, before, after, mode, value
  OperatorCall call(stack, types);
  const Arguments& arguments = call.arguments();
  Pad problem{.backward = Backward,
              .before = Dims(arguments.list(1)),
              .after = Dims(arguments.list(2)),
              .mode = Word{"mode", arguments.string(3)}.one_of<PaddingMode>(mode_names),
              .value = arguments.real(4)};
  const View given = call.take_required(Backward ? output_slot : input_slot, "input");
  Dims sizes = given.sizes;
  for (std::size_t axis = 0; Backward && axis < sizes.size(); ++axis)
    sizes[axis] -= problem.before[axis] + problem.after[axis];
  if (!Backward) sizes = pad_output_sizes(sizes, problem.before, problem.after);
  // As in PyTorch, only images and volumes can have their channels last.
  const View made =
      sizes.size() == 4 || sizes.size() == 5 ? dense_in_layout_of(given, sizes) : View::dense(given.dtype, sizes);
  problem.input = Backward ? made : given;
  problem.output = Backward ? given : made;
  finish(call, problem, stack);
}

}  // namespace

void install_remap_kernels() {
  install_kernels({{"_sliding_window", noted<sliding_window<false>>},
                   {"_sliding_window_transpose", noted<sliding_window<true>>},
                   {"_pad", noted<pad<false>>},
                   {"_pad_grad", noted<pad<true>>}});
}

}  // namespace chanwise::torch
