#include "ops/depthwise/algorithms.h"

#include <array>

#include "ops/depthwise/favourite.h"
#include "ops/depthwise/forms.h"
#include "ops/depthwise/vector/vector.h"

namespace chanwise {

std::span<const Algorithm<Depthwise>> algorithms_for(const Depthwise& /*problem*/) {
  using namespace depthwise;
  using enum Device::Kind;
  static constexpr auto list = std::to_array<Algorithm<Depthwise>>({
#ifdef __x86_64__
      {"vector_avx512", cpu, {.batch_invariant = true}, plan_forms<plan_vector<vector::avx512>, all_forms>},
      {"vector_avx2", cpu, {.batch_invariant = true}, plan_forms<plan_vector<vector::avx2>, all_forms>},
#endif
      {"vector_baseline", cpu, {.batch_invariant = true}, plan_forms<plan_vector<vector::baseline>, all_forms>},
      {"reference", cpu, {.batch_invariant = true}, plan_forms<plan_reference, all_forms>},
      {"streaming", cuda, {}, plan_forms<plan_streaming>},
      {"banded", cuda, {}, plan_forms<plan_banded, Forms{.restates = true}>},
      {"banded_split", cuda, {.precision = Precision::split}, plan_forms<plan_banded_split, Forms{.restates = true}>},
      {"banded_last", cuda, {}, plan_forms<plan_banded_last, Forms{.backward = true}>},
      {"direct",
       cuda,
       {.batch_invariant = true},
       plan_forms<plan_direct, Forms{.padding_modes = true,
                                     .transposed_multiplier = true,
                                     .backward = true,
                                     .regions = true,
                                     .restates = true,
                                     .takes_parts = true}>},
      {"gemm", cuda, {}, plan_forms<plan_gemm, Forms{.padding_modes = true}>},
      {"gemm_split", cuda, {.precision = Precision::split}, plan_forms<plan_gemm_split, Forms{.padding_modes = true}>},
      {"general", cuda, {.batch_invariant = true}, plan_forms<plan_general, all_forms>},
  });
  return list;
}

// Memory bounds a 3x3 filter, so tensor cores gain nothing on it, except on images too narrow to fill a warp.
std::string_view depthwise::favourite_for(const Depthwise& problem) {
  const View& input = problem.input;
  if (input.sizes.size() != 4 || problem.transposed || problem.padding_mode != PaddingMode::zeros) return {};
  const auto is_small = [&](std::size_t axis) {
    const Axis along = geometry_of(problem).axes[1 + axis];
    return along.taps <= 3 && along.stride <= 2 && along.dilation == 1 && along.output >= 32;
  };
  const auto has_innermost = [&](int axis) { return input.strides[axis] == 1 && problem.output.strides[axis] == 1; };
  const bool is_plain = is_floating(input.dtype) && input.sizes[1] == problem.output.sizes[1];
  return is_plain && (has_innermost(1) || has_innermost(3)) && is_small(0) && is_small(1) ? "direct" : "";
}

}  // namespace chanwise
