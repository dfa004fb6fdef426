#include "ops/norm/algorithms.h"

#include <array>

namespace chanwise {
namespace {

template <const norm::Target& Target>
Verdict plan_on(const Norm& problem, const Request& /*request*/) {
  return plan_vector(Target, problem);
}

}  // namespace

// They are batch-invariant as far as the definition is: given the moments.
std::span<const Algorithm<Norm>> algorithms_for(const Norm& /*problem*/) {
  using namespace norm;
  using enum Device::Kind;
  static constexpr auto list = std::to_array<Algorithm<Norm>>({
#ifdef __x86_64__
      {"norm_avx512", cpu, {.batch_invariant = true}, plan_on<avx512>},
      {"norm_avx2", cpu, {.batch_invariant = true}, plan_on<avx2>},
#endif
      {"norm_baseline", cpu, {.batch_invariant = true}, plan_on<baseline>},
      {"reference", cpu, {.batch_invariant = true}, plan_reference},
      {"norm", cuda, {.batch_invariant = true}, plan_streaming},
  });
  return list;
}

}  // namespace chanwise
