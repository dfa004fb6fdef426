#include <algorithm>

#include "device/arithmetic.h"
#include "ops/correlation/algorithms.h"
#include "ops/shared/cost.h"

namespace chanwise::correlation {

Verdict plan_general(const Correlation& problem, const Request& request) {
  constexpr int threads = 256;
  constexpr double instructions_per_term = 40;
  const Sides sides = sides_of(problem);
  const bool backward = is_backward(problem);
  const i64 results = sides.count * element_count((backward ? problem.first : problem.output).sizes);
  const Launch launch{.kernel = {.file = "ops/correlation/general.cu",
                                 .entry = "general_correlation",
                                 .constants = {{"Element", problem.first.dtype},
                                               {"DIFFERENCE", problem.comparison.measure == Measure::difference},
                                               {"BACKWARD", backward}}},
                      .blocks = static_cast<u32>(std::min<i64>(ceil_div(results, threads), most_looping_blocks)),
                      .threads = threads,
                      .parameters = bytes_of(sides),
                      .pointers = {first_slot, second_slot, output_slot, first_gradient_slot, second_gradient_slot}};
  // However few the results, each waits for its own terms one after another.
  const double busy = std::max(static_cast<double>(results), 2048.0 * request.gpu->multiprocessors);
  const double instructions =
      instructions_per_term * terms_of(problem) / static_cast<double>(std::max<i64>(results, 1)) * busy;
  return std::vector{Schedule{.launches = {launch}, .estimate_us = issue_us(instructions, *request.gpu)}};
}

}  // namespace chanwise::correlation
