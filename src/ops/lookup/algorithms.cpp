#include <array>

#include "ops/lookup/problem.h"

namespace chanwise {
namespace lookup {
namespace {

using enum Device::Kind;

// No result depends on another image, nor on the tile that its pixel falls in.
constexpr Attributes invariant{.batch_invariant = true};

template <const Target& Set, class Kind>
Verdict plan_on(const Kind& problem, const Request& /*request*/) {
  if (!is_supported(Set.rows.set)) return lacks_instructions;
  return plan_vector(Set, problem);
}

template <class Kind>
Verdict plan_reference(const Kind& problem, const Request& /*request*/) {
  constexpr double multiply_adds_per_us = 50;
  const Work work = work_of(problem);
  Schedule schedule = reference_for(problem);
  schedule.estimate_us = (work.multiply_adds + work.bytes) / multiply_adds_per_us;
  return std::vector{schedule};
}

// The widest vectors are listed first, and so win the tie.
template <class Kind>
constexpr auto with_cpu(auto... on_gpu) {
  return std::to_array<Algorithm<Kind>>({
#ifdef __x86_64__
      {"vector_avx512", cpu, invariant, plan_on<avx512, Kind>},
      {"vector_avx2", cpu, invariant, plan_on<avx2, Kind>},
#endif
      {"vector_baseline", cpu, invariant, plan_on<baseline, Kind>},
      {"reference", cpu, invariant, plan_reference<Kind>},
      on_gpu...});
}

constexpr auto of_pyramid = with_cpu<Pyramid>(Algorithm<Pyramid>{"pyramid", cuda, invariant, plan_general});
constexpr auto of_volume =
    with_cpu<VolumeLookup>(Algorithm<VolumeLookup>{"volume_lookup", cuda, invariant, plan_general});
constexpr auto of_lookup = with_cpu<Lookup>(
    Algorithm<Lookup>{"lookup", cuda, invariant, plan_tiled},
    Algorithm<Lookup>{"lookup_split", cuda, {.batch_invariant = true, .precision = Precision::split}, plan_tiled_split},
    Algorithm<Lookup>{"lookup_direct", cuda, invariant, plan_direct});

}  // namespace
}  // namespace lookup

std::span<const Algorithm<Pyramid>> algorithms_for(const Pyramid& /*problem*/) { return lookup::of_pyramid; }
std::span<const Algorithm<Lookup>> algorithms_for(const Lookup& /*problem*/) { return lookup::of_lookup; }
std::span<const Algorithm<VolumeLookup>> algorithms_for(const VolumeLookup& /*problem*/) { return lookup::of_volume; }

}  // namespace chanwise
