// How the gates are checked. An activation of v may be off by a share of |v| + 1, and its slope by a share of 1.
#include "ops/checking.h"

#include "ops/gate/problem.h"

namespace chanwise {
namespace {

template <class Kind, Slot GateSlot>
Expected expect_gated(const Kind& problem, Data data, const std::vector<Values>& given) {
  if (problem.activation == Activation::identity) return expect_linear(problem, data, given);
  Kind linear = problem;
  linear.activation = Activation::identity;
  std::vector<Values> bounds = absolute(operands_of(problem), given);
  for (double& value : bounds[GateSlot]) value += 1;
  return {reference_of(problem, given), reference_of(linear, bounds)};
}

// A gate lacks the axes along which it is broadcast.
void share_gate(const Gate& problem, SharedAxes& axes) {
  for (SharedAxis* shared : {&axes.batch, &axes.channel}) {
    std::erase_if(*shared, [&](const OperandAxis& one) {
      const bool is_gate = one.slot == gate::gate_slot || one.slot == gate::gate_gradient_slot;
      return one.axis >= problem.input.sizes.size() ||
             (is_gate && problem.gate.sizes[one.axis] != problem.input.sizes[one.axis]);
    });
  }
}

}  // namespace

template <>
Checking<Gate> checking_of() {
  return {.expect = expect_gated<Gate, gate::gate_slot>, .share = share_gate};
}

template <>
Checking<Glu> checking_of() {
  return {.expect = expect_gated<Glu, slot_of(gate::glu_roles, "input")>};
}

}  // namespace chanwise
