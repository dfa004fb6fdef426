#include "ops/shared/partial_sums.h"

#include <algorithm>

#include "device/arithmetic.h"
#include "ops/shared/cost.h"

namespace chanwise::depthwise {
namespace {

std::size_t bytes_per_part(const PartialSums& sums, DType dtype) {
  return sums.filters * sums.results * std::max(size_of(dtype), 4);
}

}  // namespace

PartialSums partial_sums_of(const Depthwise& problem, const Geometry& geometry) {
  PartialSums sums{.geometry = geometry, .filters = problem.weight.sizes[0], .taps = 1, .dense = true};
  for (int axis = 2; axis >= 0; --axis) {
    sums.dense &= geometry.axes[axis].taps == 1 || geometry.weight.spatial[axis] == sums.taps;
    sums.taps *= geometry.axes[axis].taps;
  }
  sums.dense &= sums.filters == 1 || geometry.weight.channel == sums.taps;
  sums.results = sums.taps + (problem.bias ? 1 : 0);
  return sums;
}

int most_parts(const PartialSums& sums, DType dtype, const Request& request) {
  const std::size_t room = std::min(request.workspace_limit, workspace_allowance);
  return static_cast<int>(std::max<std::size_t>(room / std::max<std::size_t>(bytes_per_part(sums, dtype), 1), 1));
}

double adding_us(i64 parts, i64 results, const Gpu& gpu) {
  const auto bytes = static_cast<double>(4 * parts * results);
  return parts == 1 ? 0 : 2 * (launch_us + bytes / gpu.bytes_per_us);  // the sums are written, then read
}

void add_up_parts(const PartialSums& sums, DType dtype, Schedule& schedule, Slot weight) {
  if (sums.parts == 1) return;
  const int run = adding_threads / adding_teams(sums.parts);
  schedule.workspace_bytes = sums.parts * bytes_per_part(sums, dtype);
  schedule.launches.push_back(
      {.kernel = {.file = "ops/shared/partial_sums.cu", .entry = "add_partial_sums", .constants = {{"Element", dtype}}},
       .blocks = static_cast<u32>(ceil_div(sums.filters * sums.results, run)),
       .threads = adding_threads,
       .shared_bytes = adding_threads * int{sizeof(double)},
       .parameters = bytes_of(sums),
       .pointers = {weight, bias_slot, workspace_slot}});
}

}  // namespace chanwise::depthwise
