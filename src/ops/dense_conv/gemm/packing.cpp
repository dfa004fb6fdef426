#include <numeric>

#include "ops/dense_conv/gemm/task.h"

namespace chanwise::dense_conv::gemm {
namespace {

bool is_contiguous(const View& view, std::size_t axis) {
  return grain_of(view, axis) * size_of(view.dtype) == piece_bytes;
}

// Leaves the view with its first piece, and returns the bytes to the next.
i64 cut(View& view, int pieces) {
  if (pieces == 1) return 0;
  view.sizes[0] /= pieces;
  const i64 step = view.sizes[0] * view.strides[0] * size_of(view.dtype);
  view.alignment = static_cast<int>(std::gcd(view.alignment, step));
  return step;
}

}  // namespace

Packing packing_of(const DenseConv& problem, int pieces, const Request& request) {
  Packing packing{.problem = problem,
                  .pieces = pieces,
                  .feature_columns = problem.pass == Pass::grad_weight && step_of(problem.weight, inputs_axis) == 1};
  packing.input_step = cut(packing.problem.input, pieces);
  packing.output_step = cut(packing.problem.output, pieces);
  const auto pack = [&](View& view, Slot& slot, const Dims& channel_axes, const Dims& order) {
    Dims sizes = view.sizes;
    for (const i64 axis : channel_axes) sizes[axis] = round_up(sizes[axis], channel_grain);
    if (sizes == view.sizes && is_contiguous(view, order[order.size() - 1])) return;
    const Located given{view, slot};
    view = dense_in_order(view.dtype, sizes, order);
    slot = workspace_slot_at(packing.bytes);
    packing.bytes += round_up<i64>(element_count(sizes) * size_of(view.dtype), workspace_grain);
    const bool is_result = &view == &packing.problem.result();
    if (is_result) packing.after = plan_copy({view, slot}, given, request);
    if (!is_result || problem.beta != 0) run_before(plan_copy(given, {view, slot}, request), packing.before);
  };
  const Dims image_order{0, 3, 4, 1, channel_axis};
  pack(packing.problem.input, packing.input, {channel_axis}, image_order);
  pack(packing.problem.output, packing.output, {channel_axis}, image_order);
  pack(packing.problem.weight, packing.weight, {inputs_axis, outputs_axis},
       packing.feature_columns ? Dims{0, 1, 2, outputs_axis, 4, 5, inputs_axis}
                               : Dims{0, 1, 2, inputs_axis, 4, 5, outputs_axis});
  return packing;
}

}  // namespace chanwise::dense_conv::gemm
