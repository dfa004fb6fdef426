// How a batch norm's steps are checked.
#include "ops/checking.h"

#include "chanwise/norm.h"

namespace chanwise {

template <>
Checking<Norm> checking_of() {
  // Some results are read too, and a variance is positive.
  return {.fill = [](const Norm& /*problem*/, Filling& operand) {
    for (double& value : operand.values) value = operand.real(0.5, 2);
  }};
}

}  // namespace chanwise
