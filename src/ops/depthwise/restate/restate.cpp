// When a restatement is tried, and how it keeps to the workspace.
#include "ops/depthwise/restate/restate.h"

#include <algorithm>
#include <array>
#include <limits>
#include <utility>

#include "ops/depthwise/algorithms.h"
#include "ops/depthwise/epilogue.h"
#include "ops/depthwise/quantization.h"
#include "ops/depthwise/restate/restatements.h"

namespace chanwise::depthwise {
namespace restate {
namespace {

constexpr Restatement padded{"padded", pad_by_copy};
constexpr Restatement moved{"channels_first", move_channels_first};
constexpr std::array of_whole_filters{padded, Restatement{"broadcast", broadcast_channels}, moved};
constexpr std::array with_parts{padded,
                                moved,
                                Restatement{"phases", split_phases<Layout::channels_first>},
                                Restatement{"phases_last", split_phases<Layout::channels_last>},
                                Restatement{"groups", group_summands},
                                Restatement{"widened", widen_operands},
                                Restatement{"pieces", cut_filter}};

// To cuDNN a bank of so many filters is a matrix product, for which it copies nothing.
constexpr i64 least_bank = 16;

constexpr double any_us = std::numeric_limits<double>::infinity();

Convolution images_of(Convolution pass, i64 first, i64 count) {
  for (Located* image : {&pass.input, &pass.output, pass.bias && pass.has_full_bias() ? &*pass.bias : nullptr,
                         pass.residual ? &*pass.residual : nullptr}) {
    if (image != nullptr) *image = narrowed(*image, 0, first, count);
  }
  return pass;
}

// The images or the channels in about so many slices, which use the same scratch memory in turn.
std::optional<Schedule> in_slices(const Composer& composer, const Convolution& pass, i64 slices) {
  constexpr i64 most_slices = 256;
  const i64 channels = std::min(pass.input.view.sizes[1], pass.output.view.sizes[1]);
  const i64 images = pass.pass == Pass::grad_weight ? 1 : pass.input.view.sizes[0];
  slices = std::min({slices, std::max(images, channels), most_slices});
  const i64 all = images >= slices ? images : channels;
  // Channels that lie innermost stay whole vectors.
  const i64 each = all / slices > 8 && images < slices ? all / slices / 8 * 8 : all / slices;
  std::vector<std::optional<Schedule>> steps;
  for (i64 first = 0; first < all; first += each) {
    const Convolution slice = (images >= slices ? images_of : channels_of)(pass, first, std::min(each, all - first));
    if (!steps.emplace_back(composer.restated(slice, any_us))) break;
  }
  return in_turn(steps);
}

std::optional<Schedule> best_restatement(Planner plan, Forms forms, std::span<const Restatement> restatements,
                                         const Depthwise& problem, const Request& request, double rival_us) {
  // Slices this large are no slower than the whole, and leave the memory to the program.
  constexpr double ample_bytes = 1 << 29;
  constexpr double most_terms = 0x1p50;  // so that the size of no copy overflows
  const Convolution pass = Convolution::of(problem);
  double terms = static_cast<double>(element_count(problem.weight.sizes) * problem.input.sizes[0]);
  for (std::size_t axis = 0; axis < pass.rank(); ++axis) {
    terms *= static_cast<double>(std::max(problem.input.sizes[axis + 2], problem.output.sizes[axis + 2]) +
                                 pass.window.stride[axis] + pass.window.pad_before[axis] + pass.window.pad_after[axis]);
  }
  const double room = std::min(
      {static_cast<double>(request.workspace_limit), work_of(problem).bytes + workspace_allowance, most_terms});
  const Composer composer(plan, forms, restatements,
                          {.gpu = request.gpu, .workspace_limit = static_cast<std::size_t>(room)});
  std::optional<Schedule> whole = terms < most_terms ? composer.restated(pass, rival_us) : std::nullopt;
  if (!whole) return whole;
  const auto bytes = static_cast<double>(whole->workspace_bytes);
  if (bytes <= std::min(room, ample_bytes)) return whole;
  const auto slices = static_cast<i64>(bytes / std::max(std::min(room, ample_bytes), 1.0)) + 1;
  for (const i64 count : {slices, 2 * slices}) {
    std::optional<Schedule> sliced = in_slices(composer, pass, count);
    if (sliced && static_cast<double>(sliced->workspace_bytes) <= room) return sliced;
  }
  return bytes <= room ? whole : std::nullopt;
}

// Such a request would have to choose alike for every batch.
bool can_restate(const Depthwise& problem, const Request& request) {
  return !request.batch_invariant && !problem.regions && !is_quantized(problem) &&
         element_count(problem.input.sizes) > 0 && element_count(problem.output.sizes) > 0;
}

template <Precision Products>
Verdict plan_product(const Depthwise& problem, const Request& request) {
  // Windows that lie far apart are cheap to copy.
  const bool is_sparse = std::ranges::any_of(problem.window.stride, [](i64 stride) { return stride > 8; });
  if (problem.weight.sizes[0] < (is_sparse ? 2 : least_bank) * problem.input.sizes[1] ||
      !can_restate(problem, request)) {
    return Refusal{Reason::multiplier,
                   "needs multiplier >= 16 (2 if stride > 8), and a non-empty floating-point input"};
  }
  if (problem.input.sizes.size() > 4 || is_fused(problem) || (problem.pass == Pass::grad_input && problem.bias)) {
    return Refusal{Reason::form, "needs at most two spatial axes, and no epilogue but a bias"};
  }
  static constexpr std::array product{padded, Restatement{"windows", multiply_windows<Products>}};
  const Planner none = [](const Depthwise&, const Request&) -> Verdict {
    return Refusal{Reason::form, "has no kernel"};
  };
  std::optional<Schedule> schedule = best_restatement(none, {}, product, problem, request, any_us);
  if (!schedule) return Refusal{Reason::workspace, "needs more workspace, to copy the windows"};
  return std::vector{std::move(*schedule)};
}

}  // namespace
}  // namespace restate

Verdict with_restatement(Verdict own, Planner plan, Forms forms, const Depthwise& problem, const Request& request) {
  using namespace restate;
  auto* schedules = std::get_if<std::vector<Schedule>>(&own);
  const double own_us = schedules != nullptr ? schedules->front().estimate_us : any_us;
  const bool may_help = schedules != nullptr
                            ? problem.padding_mode != PaddingMode::zeros || is_poor(problem, own_us, *request.gpu)
                            : std::get<Refusal>(own).reason > Reason::dtype;
  if (!may_help || !can_restate(problem, request)) return own;

  const auto restatements = forms.takes_parts ? std::span<const Restatement>(with_parts) : of_whole_filters;
  std::optional<Schedule> restated =
      best_restatement(plan, forms, restatements, problem, request, request.schedules > 1 ? any_us : own_us);
  if (!restated) return own;
  restated->fast = problem.weight.sizes[0] < least_bank * problem.input.sizes[1];
  std::vector<Schedule> all = schedules != nullptr ? std::move(*schedules) : std::vector<Schedule>{};
  all.push_back(std::move(*restated));
  return best_of(std::move(all), request);
}

Verdict plan_gemm(const Depthwise& problem, const Request& request) {
  if (problem.weight.dtype == DType::float64) return Refusal{Reason::dtype, "needs float16, bfloat16 or float32"};
  return restate::plan_product<Precision::standard>(problem, request);
}

Verdict plan_gemm_split(const Depthwise& problem, const Request& request) {
  if (problem.weight.dtype != DType::float32) return Refusal{Reason::dtype, "needs float32"};
  return restate::plan_product<Precision::split>(problem, request);
}

}  // namespace chanwise::depthwise
