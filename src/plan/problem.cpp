// Questions about a Problem, each passed on to its operator.
#include "ops/depthwise/problem.h"

#include "chanwise/plan.h"
#include "plan/floor.h"

namespace chanwise {

std::string to_string(const Problem& problem) {
  return std::visit([](const auto& operation) { return validate(operation), line_of(operation); }, problem);
}

Problem parse_problem(std::string_view line) {
  Line words(line);
  if (words.operator_name() != "depthwise") {
    throw InvalidArgument("'" + words.operator_name() + "': a problem line starts with its operator: depthwise");
  }
  const Depthwise problem = depthwise::parse(words);
  words.finish();
  validate(problem);
  return problem;
}

Work least_work(const Problem& problem) {
  return std::visit([](const auto& operation) { return validate(operation), work_of(operation); }, problem);
}

}  // namespace chanwise
