#include "ops/correlation/algorithms.h"

#include <array>

namespace chanwise {
namespace {

template <const correlation::Target& Target>
Verdict plan_on(const Correlation& problem, const Request& /*request*/) {
  return plan_vector(Target, problem);
}

}  // namespace

std::span<const Algorithm<Correlation>> algorithms_for(const Correlation& /*problem*/) {
  using namespace correlation;
  using enum Device::Kind;
  static constexpr auto list = std::to_array<Algorithm<Correlation>>({
#ifdef __x86_64__
      {"vector_avx512", cpu, {.batch_invariant = true}, plan_on<avx512>},
      {"vector_avx2", cpu, {.batch_invariant = true}, plan_on<avx2>},
#endif
      {"vector_baseline", cpu, {.batch_invariant = true}, plan_on<baseline>},
      {"reference", cpu, {.batch_invariant = true}, plan_reference},
      {"general", cuda, {.batch_invariant = true}, plan_general},
      {"banded", cuda, {}, plan_banded},
      {"banded_split", cuda, {.precision = Precision::split}, plan_banded_split},
      {"direct", cuda, {}, plan_direct},
      {"streaming", cuda, {.batch_invariant = true}, plan_streaming},
  });
  return list;
}

}  // namespace chanwise
