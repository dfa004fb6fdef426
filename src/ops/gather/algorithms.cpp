#include "ops/gather/algorithms.h"

#include <array>
#include <utility>

#include "ops/shared/copy.h"

namespace chanwise {
namespace {

using namespace gather;

template <const simd::Rows& Target>
Verdict plan_on(const Gather& gather, const Request& request) {
  return plan_vector(Target, gather, request);
}

template <Verdict (*Plan)(const Gather&, const Request&)>
constexpr auto restated = [](const auto& problem, const Request& request) { return Plan(gather_of(problem), request); };

template <class Operator>
constexpr auto list = std::to_array<Algorithm<Operator>>({
#ifdef __x86_64__
    {"vector_avx512", Device::Kind::cpu, {.batch_invariant = true}, restated<plan_on<simd::avx512>>},
    {"vector_avx2", Device::Kind::cpu, {.batch_invariant = true}, restated<plan_on<simd::avx2>>},
#endif
    {"vector_baseline", Device::Kind::cpu, {.batch_invariant = true}, restated<plan_on<simd::baseline>>},
    {"reference", Device::Kind::cpu, {.batch_invariant = true}, restated<plan_reference>},
    {"gather", Device::Kind::cuda, {.batch_invariant = true}, restated<plan_gather>},
});

}  // namespace

Schedule plan_copy(const Located& from, const Located& to, const Request& request) {
  // Only sums are converted, so such a copy is the gradient of the opposite one.
  const bool converts = from.view.dtype != to.view.dtype;
  const Located& input = converts ? to : from;
  const Located& output = converts ? from : to;
  Pad pad{.backward = converts, .input = input.view, .output = output.view};
  for (std::size_t axis = 0; axis < to.view.sizes.size(); ++axis) {
    pad.after.push_back(output.view.sizes[axis] - input.view.sizes[axis]);
  }
  Gather copy = gather_of(pad);
  copy.input = input.slot;
  copy.output = output.slot;
  Verdict verdict =
      request.gpu != nullptr ? plan_gather(copy, {.gpu = request.gpu}) : plan_vector(simd::baseline, copy, {});
  Schedule schedule = std::move(std::get<std::vector<Schedule>>(verdict).front());
  for (Launch& launch : schedule.launches) launch.shifts = {input.offset, output.offset};
  return schedule;
}

std::span<const Algorithm<Pad>> algorithms_for(const Pad& /*problem*/) { return list<Pad>; }
std::span<const Algorithm<SlidingWindow>> algorithms_for(const SlidingWindow& /*problem*/) {
  return list<SlidingWindow>;
}

}  // namespace chanwise
