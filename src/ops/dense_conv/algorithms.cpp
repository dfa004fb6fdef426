#include "ops/dense_conv/algorithms.h"

#include <algorithm>
#include <array>

namespace chanwise {
namespace {

using namespace dense_conv;
using gemm::Engine;

using Planner = Verdict (*)(const DenseConv&, const Request&);

template <const Target& On>
Verdict plan_on(const DenseConv& problem, const Request& /*request*/) {
  return plan_vector(On, problem);
}

template <Engine With, int ElementBytes>
Verdict plan_with(const DenseConv& problem, const Request& request) {
  if (size_of(problem.input.dtype) == ElementBytes) return plan_gemm(problem, request, With);
  return Refusal{Reason::dtype, ElementBytes == 2 ? "needs float16 or bfloat16" : "needs float32"};
}

Verdict plan_direct(const DenseConv& problem, const Request& request) {
  if (problem.input.dtype == DType::float64) return Refusal{Reason::dtype, "needs float16, bfloat16 or float32"};
  return plan_gemm(problem, request, Engine::scalar);
}

// Planners add to the weight in place, so previous values go there first.
template <Planner Plan, class Operator>
Verdict restated(const Operator& problem, const Request& request) {
  Verdict verdict = Plan(dense_conv_of(problem), request);
  if constexpr (std::is_same_v<Operator, FusedWgrad>) {
    auto* schedules = std::get_if<std::vector<Schedule>>(&verdict);
    if (schedules == nullptr || !problem.previous || problem.beta == 0) return verdict;
    const Schedule copy = plan_copy({*problem.previous, previous_slot}, {problem.weight, weight_slot}, request);
    for (Schedule& schedule : *schedules) run_before(copy, schedule);
  }
  return verdict;
}

constexpr Device::Kind on_cpu = Device::Kind::cpu;
constexpr Device::Kind on_gpu = Device::Kind::cuda;

template <class Operator>
constexpr auto list = std::to_array<Algorithm<Operator>>({
#ifdef __x86_64__
    {"vector_avx512", on_cpu, {.batch_invariant = true}, restated<plan_on<avx512>>},
    {"vector_avx2", on_cpu, {.batch_invariant = true}, restated<plan_on<avx2>>},
#endif
    {"vector_baseline", on_cpu, {.batch_invariant = true}, restated<plan_on<baseline>>},
    {"reference", on_cpu, {.batch_invariant = true}, restated<plan_reference>},
    {"narrow", on_gpu, {.batch_invariant = true}, restated<plan_narrow>},
    {"general", on_gpu, {.batch_invariant = true}, restated<plan_general>},
    {"gemm_sm90", on_gpu, {}, restated<plan_with<Engine::warpgroup, 2>>},
    {"gemm_sm90_split", on_gpu, {.precision = Precision::split}, restated<plan_with<Engine::warpgroup, 4>>},
    {"gemm", on_gpu, {}, restated<plan_with<Engine::warp, 2>>},
    {"gemm_split", on_gpu, {.precision = Precision::split}, restated<plan_with<Engine::warp, 4>>},
    {"direct", on_gpu, {}, restated<plan_direct>},
});

}  // namespace

std::span<const Algorithm<LocalShare>> algorithms_for(const LocalShare& /*problem*/) { return list<LocalShare>; }

std::span<const Algorithm<FusedWgrad>> algorithms_for(const FusedWgrad& /*problem*/) {
  static constexpr auto own = [] {
    std::array<Algorithm<FusedWgrad>, list<FusedWgrad>.size() - 1> others{};
    std::ranges::remove_copy(list<FusedWgrad>, others.begin(), "narrow", &Algorithm<FusedWgrad>::name);
    return others;
  }();
  return own;
}

}  // namespace chanwise
