#include <algorithm>

#include "ops/dense_conv/algorithms.h"
#include "ops/shared/cost.h"

namespace chanwise::dense_conv {

Verdict plan_general(const DenseConv& problem, const Request& request) {
  constexpr int threads = 128;
  const double instructions_per_term = problem.pass == Pass::grad_weight ? 60 : 25;
  const i64 results = element_count(problem.result().sizes);
  const Launch launch{
      .kernel = {.file = "ops/dense_conv/general.cu",
                 .entry = "general_dense_conv",
                 .constants = {{"Element", problem.input.dtype},
                               {"Weight", problem.weight.dtype},
                               {"Factor", (problem.affine ? problem.affine->scale : problem.input).dtype},
                               {"GRAD_INPUT", problem.pass == Pass::grad_input},
                               {"GRAD_WEIGHT", problem.pass == Pass::grad_weight},
                               {"TRANSFORMS", problem.affine.has_value()}}},
      .blocks = static_cast<u32>(std::min<i64>(ceil_div(results, threads), most_looping_blocks)),
      .threads = threads,
      .parameters = bytes_of(problem.geometry()),
      .pointers = {input_slot, weight_slot, output_slot, scale_slot, bias_slot}};
  // However few the results, each waits for its own terms one after another.
  const double busy = std::max(static_cast<double>(results), 2048.0 * request.gpu->multiprocessors);
  const double terms = problem.work().multiply_adds / static_cast<double>(std::max<i64>(results, 1));
  return std::vector{Schedule{.launches = {launch},
                              .estimate_us = issue_us((400 + instructions_per_term * terms) * busy, *request.gpu)}};
}

}  // namespace chanwise::dense_conv
