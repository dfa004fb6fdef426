#include "plan/problem.h"

#include "plan/operators.h"

namespace chanwise {

std::string to_string(const Problem& problem) {
  return std::visit([](const auto& operation) { return validate(operation), line_of(operation); }, problem);
}

Problem parse_problem(std::string_view line) {
  Line words(line);
  const Problem problem = [&, &name = words.operator_name()]() -> Problem {
    const auto& [convolution, causal, update, volume, windows, pad, local_share, fused_wgrad] = operator_names;
    if (name == convolution) return depthwise::parse(words);
    if (name == causal) return depthwise::causal::parse_convolution(words);
    if (name == update) return depthwise::causal::parse_update(words);
    if (name == volume) return correlation::parse(words);
    if (name == windows) return remap::parse_sliding_window(words);
    if (name == pad) return remap::parse_pad(words);
    if (name == local_share) return mixing::parse_local_share(words);
    if (name == fused_wgrad) return mixing::parse_fused_wgrad(words);
    std::string message = "'" + name + "': a problem line starts with its operator:";
    for (const std::string_view known : operator_names) message.append(known == convolution ? " " : ", ").append(known);
    throw InvalidArgument(message);
  }();
  words.finish();
  std::visit([](const auto& operation) { validate(operation); }, problem);
  return problem;
}

std::vector<Operand> operands_in(const Problem& problem) {
  return std::visit([](const auto& operation) { return operands_of(operation); }, problem);
}

Work least_work(const Problem& problem) {
  return std::visit([](const auto& operation) { return validate(operation), work_of(operation); }, problem);
}

}  // namespace chanwise
