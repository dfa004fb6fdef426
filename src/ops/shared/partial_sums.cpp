#include "ops/shared/partial_sums.h"

#include <algorithm>

#include "device/arithmetic.h"
#include "ops/shared/cost.h"

namespace chanwise {
namespace {

std::size_t bytes_per_part(const FilterSums& sums, DType dtype) {
  return sums.filters * sums.results * std::max(size_of(dtype), 4);
}

}  // namespace

int most_parts(const FilterSums& sums, DType dtype, const Request& request) {
  const std::size_t room = std::min(request.workspace_limit, workspace_allowance);
  return static_cast<int>(std::max<std::size_t>(room / std::max<std::size_t>(bytes_per_part(sums, dtype), 1), 1));
}

double adding_us(i64 parts, i64 results, const Gpu& gpu) {
  const auto bytes = static_cast<double>(4 * parts * results);
  return parts == 1 ? 0 : 2 * (launch_us + bytes / gpu.bytes_per_us);  // the sums are written, then read
}

void add_up_parts(const FilterSums& sums, DType dtype, Schedule& schedule, Slot weight, Slot bias) {
  if (sums.parts == 1) return;
  const int run = adding_threads / adding_teams(sums.parts);
  schedule.workspace_bytes = sums.parts * bytes_per_part(sums, dtype);
  schedule.launches.push_back(
      {.kernel = {.file = "ops/shared/partial_sums.cu", .entry = "add_partial_sums", .constants = {{"Element", dtype}}},
       .blocks = static_cast<u32>(ceil_div(sums.filters * sums.results, run)),
       .threads = adding_threads,
       .shared_bytes = adding_threads * int{sizeof(double)},
       .parameters = bytes_of(sums),
       .pointers = {weight, bias, workspace_slot}});
}

}  // namespace chanwise
