#include "ops/depthwise/algorithms.h"

#include <array>

namespace chanwise {

std::span<const Algorithm<Depthwise>> algorithms_for(const Depthwise& /*problem*/) {
  using enum Device::Kind;
  static constexpr auto list = std::to_array<Algorithm<Depthwise>>({
      {"reference", cpu, {.batch_invariant = true, .precision = Precision::float64}, depthwise::plan_reference},
      {"general", cuda, {.batch_invariant = true}, depthwise::plan_general},
      {"banded", cuda, {}, depthwise::plan_banded},
  });
  return list;
}

}  // namespace chanwise
