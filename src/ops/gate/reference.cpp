// The definition, in float64 on the CPU: what every other algorithm is tested against.
#include <vector>

#include "core/activation.h"
#include "core/element.h"
#include "ops/gate/problem.h"
#include "ops/shared/epilogue.h"

namespace chanwise::gate {
namespace {

// A tensor's elements in row-major order.
class Elements {
 public:
  Elements(const Task& task, const Operands& operands, int slot, const Dims& sizes) {
    const auto& tensor = task.arrangement.tensors[slot];
    if (!tensor) return;
    View view = tensor.view;
    view.sizes = sizes;
    dtype_ = view.dtype;
    data_ = static_cast<std::byte*>(operands[tensor.slot]) + tensor.shift;
    offsets_ = offsets_of(view);
  }

  double operator[](std::size_t index) const { return read_element(dtype_, data_, offsets_[index]); }
  void write(std::size_t index, double value) const { write_element(dtype_, data_, offsets_[index], value); }

 private:
  DType dtype_ = DType::float64;
  std::byte* data_ = nullptr;
  std::vector<std::int64_t> offsets_;
};

void compute(const Task& task, const Operands& operands) {
  const Dims& sizes = task.arrangement.tensors[input_slot].view.sizes;
  const Elements input(task, operands, input_slot, sizes), residual(task, operands, residual_slot, sizes),
      output(task, operands, output_slot, sizes), input_gradient(task, operands, input_gradient_slot, sizes),
      gate(task, operands, gate_slot, task.gate_sizes),
      gate_gradient(task, operands, gate_gradient_slot, task.gate_sizes);
  const std::vector<std::int64_t> gate_of =
      offsets_of(broadcast_to(View::dense(DType::float64, task.gate_sizes), sizes));
  std::vector<double> sums(task.is_backward() ? element_count(task.gate_sizes) : 0);
  for (std::size_t i = 0; i < gate_of.size(); ++i) {
    const double factor = activate(task.activation, gate[gate_of[i]]);
    if (task.is_backward()) {
      input_gradient.write(i, factor * output[i]);
      sums[gate_of[i]] += input[i] * output[i];
    } else {
      output.write(i, task.has(residual_slot) ? factor * input[i] + residual[i] : factor * input[i]);
    }
  }
  for (std::size_t i = 0; i < sums.size(); ++i) {
    const double slope = derivative_of(task.activation, gate[i]);
    gate_gradient.write(i, slope == 0 && traits_of(task.activation).is_clamp ? 0 : slope * sums[i]);
  }
}

}  // namespace

Verdict plan_reference(const Task& task, const Request& /*request*/) {
  constexpr double bytes_per_us = 100;
  return std::vector{Schedule{.on_host = [task](const Operands& operands) { compute(task, operands); },
                              .estimate_us = task.arrangement.bytes() / bytes_per_us}};
}

}  // namespace chanwise::gate
