#include <array>

#include "ops/causal/problem.h"
#include "ops/causal/vector/vector.h"

namespace chanwise {

std::span<const Algorithm<Causal>> algorithms_for(const Causal& /*problem*/) {
  using namespace causal;
  using enum Device::Kind;
  static constexpr auto list = std::to_array<Algorithm<Causal>>({
#ifdef __x86_64__
      {"vector_avx512", cpu, {.batch_invariant = true}, plan_vector<vector::avx512, Causal>},
      {"vector_avx2", cpu, {.batch_invariant = true}, plan_vector<vector::avx2, Causal>},
#endif
      {"vector_baseline", cpu, {.batch_invariant = true}, plan_vector<vector::baseline, Causal>},
      {"reference", cpu, {.batch_invariant = true}, plan_reference},
      {"streaming", cuda, {.batch_invariant = true}, plan_streaming},
      {"tiled", cuda, {.batch_invariant = true}, plan_tiled},
      {"depthwise", cuda, {}, plan_depthwise},
      {"general", cuda, {.batch_invariant = true}, plan_general},
  });
  return list;
}

std::span<const Algorithm<CausalUpdate>> algorithms_for(const CausalUpdate& /*problem*/) {
  using namespace causal;
  using enum Device::Kind;
  static constexpr auto list = std::to_array<Algorithm<CausalUpdate>>({
#ifdef __x86_64__
      {"vector_avx512", cpu, {.batch_invariant = true}, plan_vector<vector::avx512, CausalUpdate>},
      {"vector_avx2", cpu, {.batch_invariant = true}, plan_vector<vector::avx2, CausalUpdate>},
#endif
      {"vector_baseline", cpu, {.batch_invariant = true}, plan_vector<vector::baseline, CausalUpdate>},
      {"reference", cpu, {.batch_invariant = true}, plan_reference},
      {"update", cuda, {.batch_invariant = true}, plan_update},
  });
  return list;
}

}  // namespace chanwise
